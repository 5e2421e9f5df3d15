"""When a server counts as started, and as hung. Time is simulated, and its answers are given."""

from concurrent.futures import Future

import pytest

from k3train.config.engine import EngineConfig
from k3train.launch.engines.health import HealthWatch, Unhealthy
from k3train.posttrain.engines.client import EngineError


class Client:
    """Answers each route with a value, or with an error. A route that is missing times out at once."""

    def __init__(self, answers):
        self.answers = answers

    def call(self, url, method, path):
        future = Future()
        answer = self.answers.get(path, EngineError("no reply"))
        (future.set_exception if isinstance(answer, Exception) else future.set_result)(answer)
        return future


class Watched:
    def __init__(self):
        self.now = 0
        self.open = {"/health": "", "/is_paused": EngineError("refused", 401)}
        self.keyed = {"/is_paused": {"is_paused": False}}
        settings = EngineConfig(timeout_seconds=10, wait_seconds=100)
        self.watch = HealthWatch(settings, "url", Client(self.keyed), Client(self.open), lambda: self.now)

    def run(self, seconds, *, requests=0, tokens_per_second=0):
        for _ in range(seconds):
            self.now += 1
            tokens = tokens_per_second * self.now
            self.keyed["/metrics"] = f"vllm:num_requests_running {requests}\nvllm:generation_tokens_total {tokens}\n"
            self.watch.check()


@pytest.fixture
def server():
    watched = Watched()
    watched.run(3)
    assert watched.watch.is_up
    return watched


def test_a_server_that_obeys_a_stranger_is_never_used():
    watched = Watched()
    watched.open["/is_paused"] = {"is_paused": False}
    with pytest.raises(Unhealthy, match="without its key"):
        watched.run(3)
    assert not watched.watch.is_up


def test_a_start_may_take_longer_than_the_timeout_and_not_for_ever():
    watched = Watched()
    watched.open.clear()
    watched.run(99)
    with pytest.raises(Unhealthy, match="has not started"):
        watched.run(3)


def test_an_idle_or_busy_server_is_healthy_and_one_without_progress_is_not(server):
    server.run(200)
    server.run(200, requests=5, tokens_per_second=1)
    with pytest.raises(Unhealthy, match="made no token"):
        server.run(15, requests=5)


@pytest.mark.parametrize("answer", [{"is_paused": True}, EngineError("no reply")])
def test_a_long_update_is_no_hang_but_an_endless_one_is(server, answer):
    server.keyed["/is_paused"] = answer
    server.run(90, requests=5)
    server.keyed["/is_paused"] = {"is_paused": False}
    server.run(8, requests=5)
    server.keyed["/is_paused"] = answer
    with pytest.raises(Unhealthy, match="paused or stuck"):
        server.run(105, requests=5)


def test_a_dead_core_is_noticed_at_once(server):
    server.open["/health"] = EngineError("dead", 503)
    with pytest.raises(Unhealthy, match="lost its core"):
        server.run(2)
