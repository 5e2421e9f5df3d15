"""Watches the replicas, and deals the ranks' rollouts to them. Only rank 0 has a dispatcher.

So a replica is polled by one process and has one limit on its rollouts, however many ranks share it. The ranks send
their requests to it themselves.
"""

from __future__ import annotations

import heapq
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from k3train.backoff import Backoff
from k3train.config.engine import EngineConfig
from k3train.errors import some
from k3train.posttrain.engines.client import EngineClient, EngineError
from k3train.posttrain.engines.protocol import ReplicaStatus

_POLL_SECONDS = 1.0
_EAGER_POLL_SECONDS = 0.2  # While rollouts wait for a replica.
_ROLLOUTS_PER_POLL = 64  # A replica gets at most this many new rollouts before its cache use is read again.
_REQUEST_BACKOFF = Backoff(1.0, 60.0)
_UPDATE_BACKOFF = Backoff(2.0, 600.0)  # All ranks wait for an update, also for one that fails.


class Demand(NamedTuple):
    """A rank's rollouts that have no replica."""

    rank: int
    rollouts: int
    oldest: int  # The lowest serial number of their prompts.


class Grant(NamedTuple):
    """A rank may put that many more `rollouts` on the replica at `url`."""

    rank: int
    url: str
    rollouts: int


@dataclass
class _Replica:
    """What the dispatcher knows of one replica. Times are those of the monotonic clock."""

    status: ReplicaStatus | None = None  # The last, or None while it does not answer.
    fault: str | None = None  # Why it is down. It is None too until the first poll ends.
    poll: Future[ReplicaStatus] | None = None
    polled_at: float = float("-inf")
    progressed_at: float = 0.0
    is_stalled: bool = False
    allowance: int = 0  # The rollouts that it may still get before the next poll.
    is_doubtful: bool = False  # Whether a request has failed since its last poll.
    request_failures: int = 0  # Recent bursts of them.
    no_rollouts_until: float = float("-inf")
    update_failures: int = 0  # In a row.
    no_update_until: float = float("-inf")


class Dispatcher:
    """Decides which replicas are up, which need new weights, and which get the next rollouts.

    `find_urls` returns the replicas' present addresses. `on_change` is told of a replica that has gone down, with the
    reason, and of one that is back, with None.
    """

    def __init__(
        self,
        settings: EngineConfig,
        client: EngineClient,
        find_urls: Callable[[], Sequence[str | None]],
        on_change: Callable[[str, str | None], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings = settings
        self._client = client
        self._find_urls = find_urls
        self._on_change = on_change
        self._clock = clock
        self._replicas: dict[str, _Replica] = {}
        self._listed_at = float("-inf")
        self._last_up = clock()

    @property
    def urls(self) -> list[str]:
        """The addresses of all replicas, up or down."""
        return list(self._replicas)

    @property
    def cache_use(self) -> float:
        """The highest share of its KV cache that a replica uses."""
        return max((replica.status.cache_use for replica in self._replicas.values() if replica.status), default=0.0)

    def begin(self) -> None:
        """Starts the wait for a replica anew. It is called when sampling begins, since nothing is polled in between."""
        self._last_up = self._clock()

    def watch(self, *, eagerly: bool = False) -> None:
        """Reads the polls that have ended, and starts those that are due. It does not wait."""
        now = self._clock()
        if now - self._listed_at >= _POLL_SECONDS:
            self._listed_at = now
            self._list_replicas()
        interval = _EAGER_POLL_SECONDS if eagerly else _POLL_SECONDS
        for url, replica in self._replicas.items():
            if replica.poll and replica.poll.done():
                self._read_poll(url, replica, replica.poll)
            if not replica.poll and now - replica.polled_at >= interval:
                replica.polled_at = now
                replica.poll = self._client.status(url)

    def _list_replicas(self) -> None:
        known = self._replicas
        self._replicas = {url: known.get(url) or _Replica() for url in self._find_urls() if url}
        for url in known.keys() - self._replicas.keys():
            self._mark_down(url, known[url], "its server has ended")

    def _read_poll(self, url: str, replica: _Replica, poll: Future[ReplicaStatus]) -> None:
        replica.poll = None
        replica.is_doubtful = False
        try:
            status = poll.result()
        except EngineError as error:
            replica.status = None
            replica.is_stalled = False
            replica.no_update_until = float("-inf")  # What answers next is likely a new process.
            self._mark_down(url, replica, str(error))
            return
        before = replica.status
        replica.status = status
        replica.allowance = _ROLLOUTS_PER_POLL
        has_moved = before is None or status.progress is None or status.progress != before.progress
        if has_moved:
            replica.is_stalled = False
        if has_moved or not (before and before.requests and status.requests):
            replica.progressed_at = self._clock()
        elif self._clock() - replica.progressed_at > self._settings.timeout_seconds:
            replica.is_stalled = True
            self._mark_down(url, replica, f"it has requests, and made no token in {self._settings.timeout_seconds:g} s")

    def _mark_down(self, url: str, replica: _Replica, reason: str) -> None:
        if replica.fault is None:
            self._on_change(url, reason)
        replica.fault = reason

    def serving(self, version: str) -> list[str]:
        """Returns the replicas that are up and have the weights `version`."""
        urls = []
        for url, replica in self._replicas.items():
            if replica.status and replica.status.version == version and not replica.is_stalled:
                if replica.fault:
                    replica.fault = None
                    self._on_change(url, None)
                urls.append(url)
                self._last_up = self._clock()
        return urls

    def outdated(self, version: str) -> list[str]:
        """Returns the replicas that should now be sent the weights `version`."""
        now = self._clock()
        replicas = self._replicas
        # An update is costly, so it waits a moment for the replicas that have not yet been heard from.
        if any(not (each.status or each.fault) and now - each.polled_at < _POLL_SECONDS for each in replicas.values()):
            return []
        return [
            url
            for url, replica in replicas.items()
            if replica.status and replica.status.version != version
            if not replica.is_doubtful and now >= replica.no_update_until
        ]

    def note_update(self, urls: Sequence[str], version: str, failures: Mapping[str, str]) -> None:
        """Records that `urls` were sent the weights `version`. `failures` has the reason for each that did not load."""
        for url in urls:
            replica = self._replicas[url]
            self._poll_again(replica)
            if url in failures:
                replica.no_update_until = self._clock() + _UPDATE_BACKOFF.delay(replica.update_failures)
                replica.update_failures += 1
                self._mark_down(url, replica, f"it did not take the new weights: {failures[url]}")
            elif replica.status:
                # An update ends a pause and empties the cache.
                replica.status = replica.status._replace(version=version, cache_use=0.0, requests=0)
                replica.allowance = _ROLLOUTS_PER_POLL
                replica.is_stalled = False
                replica.update_failures = 0

    def note_failures(self, url: str) -> None:
        """Records that requests to a replica have failed. Otherwise it would look idle, and draw ever more of them."""
        replica = self._replicas.get(url)
        now = self._clock()
        if replica is None or now < replica.no_rollouts_until:
            return
        if now - replica.no_rollouts_until > _REQUEST_BACKOFF.delay(replica.request_failures):
            replica.request_failures = 0
        replica.no_rollouts_until = now + _REQUEST_BACKOFF.delay(replica.request_failures)
        replica.request_failures += 1
        replica.is_doubtful = True
        self._poll_again(replica)

    def _poll_again(self, replica: _Replica) -> None:
        """Drops a poll under way, whose answer may be out of date, and makes the next one due."""
        if replica.poll:
            replica.poll.cancel()
        replica.poll = None
        replica.polled_at = float("-inf")

    def outage(self) -> str | None:
        """Returns the message of a fault if no replica has been serving for ``rl.engine.wait_seconds``."""
        seconds = self._settings.wait_seconds
        if self._clock() - self._last_up <= seconds:
            return None
        reasons = some((f"{url}: {replica.fault or 'no answer'}" for url, replica in self._replicas.items()), 3)
        return (
            f"no engine has been up for rl.engine.wait_seconds={seconds:g} ({reasons or 'none has started'}). "
            "Read the engines' logs, and check that this node can reach them."
        )

    def deal(
        self, serving: Sequence[str], loads: Mapping[str, int], demands: Sequence[Demand], *, at_once: bool = False
    ) -> list[Grant]:
        """Gives waiting rollouts to the `serving` replicas, so that their `loads` in rollouts become even.

        The ranks with the oldest prompts come first. Consecutive rollouts go to one replica, so that the answers to a
        prompt mostly share its prefill. `at_once` fills the replicas without waiting for further polls.
        """
        shares = self._shares(serving, loads, sum(demand.rollouts for demand in demands), at_once)
        grants = []
        for rank, wanted, _ in sorted(demands, key=lambda demand: (demand.oldest, demand.rank)):
            while wanted and shares:
                url = next(iter(shares))
                count = min(wanted, shares[url])
                grants.append(Grant(rank, url, count))
                wanted -= count
                shares[url] -= count
                if not shares[url]:
                    del shares[url]
        return grants

    def _shares(self, serving: Sequence[str], loads: Mapping[str, int], wanted: int, at_once: bool) -> Counter[str]:
        """Returns how many of `wanted` new rollouts each replica gets."""
        settings = self._settings
        now = self._clock()
        replicas = ((url, self._replicas[url]) for url in serving)
        awake = {url: each for url, each in replicas if now >= each.no_rollouts_until and not each.is_doubtful}
        room = {
            url: min(settings.max_rollouts - loads.get(url, 0), wanted if at_once else replica.allowance)
            for url, replica in awake.items()
            if replica.status and replica.status.cache_use <= settings.max_cache_use
        }
        if not room and not any(loads.values()):  # Every cache is full, and no rollout's end will free any of it.
            room = dict.fromkeys(awake, 1)
        queue = sorted((loads.get(url, 0), url) for url, count in room.items() if count > 0)
        shares = Counter[str]()
        while queue and wanted:
            load, url = heapq.heappop(queue)
            shares[url] += 1
            wanted -= 1
            if shares[url] < room[url]:
                heapq.heappush(queue, (load + 1, url))
        for url, count in shares.items():
            awake[url].allowance -= count
            if awake[url].allowance <= 0:
                self._poll_again(awake[url])
        return shares
