"""Rank 0's dealing of rollouts to replicas, with a clock and polls that the test controls."""

from collections import Counter
from concurrent.futures import Future

import pytest

from k3train.config.engine import EngineConfig
from k3train.posttrain.engines.client import EngineError
from k3train.posttrain.engines.dispatcher import Demand, Dispatcher
from k3train.posttrain.engines.protocol import ReplicaStatus

IDLE = ReplicaStatus("new", 0.0, 0, 0.0)


class Fleet:
    """Replicas whose `statuses` a dispatcher polls. None is one that refuses connections."""

    def __init__(self, count, **settings):
        self.statuses = {f"http://replica{index:02}": IDLE for index in range(count)}
        self.urls = list(self.statuses)
        self.now = 0.0
        self.changes = []
        self.dispatcher = Dispatcher(
            EngineConfig(**settings), self, lambda: self.urls, lambda *change: self.changes.append(change), self.clock
        )
        self.after(0)

    def clock(self):
        return self.now

    def status(self, url):
        future = Future()
        if self.statuses[url]:
            future.set_result(self.statuses[url])
        else:
            future.set_exception(EngineError("refused"))
        return future

    def after(self, seconds):
        """Lets time pass and a poll end, and returns the replicas that serve."""
        self.now += seconds
        self.dispatcher.watch()
        self.dispatcher.watch()
        return self.dispatcher.serving("new")

    def deal(self, demands, loads=None, seconds=1):
        return self.dispatcher.deal(self.after(seconds), loads or {}, demands)


def by_replica(grants):
    return Counter(url for _, url, count in grants for _ in range(count))


def test_a_thousand_ranks_fill_the_replicas_evenly_and_no_further():
    fleet = Fleet(30, max_rollouts=100)
    waiting = dict.fromkeys(range(1000), 4)
    loads = Counter()
    for expected in (64, 100, 100):  # The cache use is read again after 64.
        grants = fleet.deal([Demand(rank, count, -rank) for rank, count in waiting.items() if count], loads)
        loads += by_replica(grants)
        for rank, _, count in grants:
            waiting[rank] -= count
        assert list(loads.values()) == [expected] * 30
    assert [rank for rank, count in waiting.items() if count] == list(range(250))  # The ranks with the newest prompts.


def test_the_answers_to_a_prompt_share_a_replica():
    grants = Fleet(4).deal([Demand(rank, 4, rank // 2) for rank in range(16)])
    assert len({(rank // 2, url) for rank, url, _ in grants}) == 8
    assert set(by_replica(grants).values()) == {16}


def test_a_full_cache_holds_rollouts_back_but_not_for_ever():
    fleet = Fleet(2)
    first, second = fleet.urls
    fleet.statuses[first] = IDLE._replace(cache_use=0.95)
    assert by_replica(fleet.deal([Demand(0, 8, 0)])) == {second: 8}
    fleet.statuses[second] = IDLE._replace(cache_use=0.95)
    assert fleet.deal([Demand(0, 8, 0)], {second: 8}) == []
    assert by_replica(fleet.deal([Demand(0, 8, 0)])) == {first: 1, second: 1}


def test_a_replica_whose_requests_fail_draws_no_more_for_a_while():
    fleet = Fleet(2)
    first, second = fleet.urls
    fleet.dispatcher.note_failures(first)
    assert by_replica(fleet.deal([Demand(0, 4, 0)], {second: 9}, seconds=0.5)) == {second: 4}
    assert by_replica(fleet.deal([Demand(0, 4, 0)], {second: 9})) == {first: 4}


@pytest.mark.parametrize("moves", [False, True])
def test_a_restarted_replica_serves_only_once_it_has_the_weights(moves):
    fleet = Fleet(2)
    first, second = fleet.urls
    fleet.statuses[first] = None
    assert fleet.after(1) == [second]
    back = "http://elsewhere" if moves else first
    fleet.urls = [back, second]
    fleet.statuses[back] = IDLE._replace(version="default")
    assert fleet.after(1) == [second] and fleet.dispatcher.outdated("new") == [back]
    fleet.dispatcher.note_update([back], "new", {back: "out of memory"})
    assert fleet.after(1) == [second] and fleet.dispatcher.outdated("new") == []
    assert fleet.after(2) == [second] and fleet.dispatcher.outdated("new") == [back]
    fleet.dispatcher.note_update([back], "new", {})
    assert fleet.dispatcher.serving("new") == [back, second]
    assert fleet.changes[0] == (first, "refused") and fleet.changes[-1] == (back, None)


def test_a_replica_that_answers_but_makes_no_tokens_is_down():
    fleet = Fleet(1, timeout_seconds=10, wait_seconds=60)
    (url,) = fleet.urls
    fleet.statuses[url] = IDLE._replace(requests=3)
    assert fleet.after(100) == fleet.after(9) == [url]
    assert fleet.after(2) == [] and fleet.dispatcher.outage() is None
    fleet.statuses[url] = IDLE  # Its requests were dropped, which shows nothing.
    assert fleet.after(60) == []
    assert f"wait_seconds=60 ({url}: it has requests, and made no token in 10 s)" in fleet.dispatcher.outage()
    fleet.statuses[url] = IDLE._replace(progress=5.0)
    assert fleet.after(1) == [url] and fleet.dispatcher.outage() is None
