"""One rank's requests to a stand-in engine: turns, aborts, and replies that must not be used."""

import contextlib

import pytest

from k3train.errors import InputError
from k3train.posttrain.engines.client import EngineClient
from k3train.posttrain.environments.pool import EnvironmentPool
from k3train.posttrain.rl.engine_requests import EngineRequests, Policy
from k3train.posttrain.rl.episodes import EpisodeRunner
from k3train.posttrain.rl.prompt_sampler import PromptRef
from k3train.posttrain.rl.rollout import Rollout, RolloutPhase
from k3train.posttrain.rl.transcript import Transcript
from tests.support.engines import KEY, serving
from tests.support.policies import talking
from tests.support.services import free_ports, wait_for

FIRST = Policy("default", 1, None, 1.0)


@pytest.fixture(scope="module")
def server(terse):
    with serving(terse, environment={"STAND_IN_STEP_SECONDS": "0.005"}) as server:
        yield server


@pytest.fixture
def requests_with(tmp_path, terse):
    config = talking(tmp_path, terse, "rl.max_new_tokens=200")
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(contextlib.closing(EnvironmentPool(config.rl.tasks, 1, 60)))

        def make(key=KEY):
            client = stack.enter_context(contextlib.closing(EngineClient(key, 60)))
            return EngineRequests(config, client, EpisodeRunner(config, pool, Transcript.at_first(config)))

        yield make


def advance_until(condition, requests, rollout, url, policy):
    def tick():
        requests.place([rollout], [url])
        requests.advance([rollout], policy)
        return condition()

    wait_for(tick, "the rollout", pause=0.005)


def four_turns():
    return Rollout(PromptRef(0, 0, 3, None), 0)


def test_an_episode_keeps_its_replica_and_its_prefix(server, requests_with):
    requests = requests_with()
    rollout = four_turns()
    hits = server.metric("prefix_cache_hits_total")
    requests.place([rollout], [server.url])
    assert wait_for(lambda: requests.advance([rollout], FIRST), "the end", pause=0.005) == [server.url]
    assert rollout.phase is RolloutPhase.DONE
    assert [message["role"] for message in rollout.messages].count("assistant") == 4
    assert requests.generated == rollout.generated == sum(rollout.steps)
    assert server.metric("prefix_cache_hits_total") > hits


def test_an_aborted_rollout_keeps_its_tokens_and_goes_on(server, requests_with):
    requests = requests_with()
    rollout = four_turns()
    hot = FIRST._replace(temperature=100.0)  # So that the turn is long.
    before = server.metric("generation_tokens_total")
    advance_until(lambda: server.metric("generation_tokens_total") >= before + 2, requests, rollout, server.url, hot)
    requests.abort(lambda: None)
    kept = rollout.tokens[:]
    count = rollout.generated
    assert rollout.phase is RolloutPhase.WRITING and not rollout.messages and count >= 2 and not requests.loads()
    advance_until(lambda: rollout.messages, requests, rollout, server.url, FIRST._replace(step=2))
    assert rollout.tokens[: len(kept)] == kept
    assert [step for step in rollout.steps if step] == [1] * count + [2] * (rollout.generated - count)


@pytest.mark.parametrize("fault", ["other weights", "dead"])
def test_a_failed_request_gives_no_tokens_and_is_not_repeated_for_ever(server, requests_with, fault):
    requests = requests_with()
    rollout = four_turns()
    url = f"http://127.0.0.1:{free_ports(0)}" if fault == "dead" else server.url
    advance_until(lambda: not rollout.is_open, requests, rollout, url, FIRST._replace(version="step-3"))
    assert rollout.generated == 0 and requests.failures == {url: 5}
    assert ("connection failed" if fault == "dead" else "from the weights ['default']") in rollout.fault


def test_a_wrong_key_stops_the_run(server, requests_with):
    with pytest.raises(InputError, match="Export its key as VLLM_API_KEY"):
        advance_until(lambda: False, requests_with("wrong"), four_turns(), server.url, FIRST)
