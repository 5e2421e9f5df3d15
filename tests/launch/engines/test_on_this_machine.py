"""k3 train with engines of its own, which are the stand-in for vLLM."""

import signal

import psutil
import pytest
import requests

from tests.support.commands import events, k3, k3_json, started
from tests.support.job_engines import (
    COMMAND,
    ENVIRONMENT,
    SETTINGS,
    await_events,
    await_step_with,
    server_at,
    servers_of,
)
from tests.support.services import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def with_the_stand_in(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def training(run, *more):
    return ["train", "tiny-rl", f"run.dir={run}", *SETTINGS, *more]


def assert_guarded(run, url):
    """Checks that the run's server at `url` is on loopback, asks for its key everywhere, and shows it nowhere."""
    server = server_at(run, url)
    key = server.environ()["VLLM_API_KEY"]
    assert {each.laddr.ip for each in server.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        for path in ("/pause", "/collective_rpc", "/update_weight_version", "/inference/v1/generate"):
            assert requests.post(url + path, json={}, headers=headers, timeout=60).status_code == 401
    assert requests.get(f"{url}/metrics", headers={"Authorization": f"Bearer {key}"}, timeout=60).ok
    return key


def test_engines_and_ranks_fail_and_restart_apart_and_none_outlives_the_job(tmp_path):
    run = tmp_path / "run"
    with started(*training(run, "rl.engine.replicas=2", "rl.engine.timeout_seconds=8")) as job:
        await_step_with(run, 2)
        killed, frozen = events(run, "engine_started")
        key = assert_guarded(run, killed["url"])
        family = psutil.Process(job.pid).children(recursive=True)
        assert not any(key in " ".join(process.cmdline()) for process in family)
        assert [process for process in family if key in process.environ().values()] == [
            process for process in family if process in servers_of(run)
        ]

        server_at(run, killed["url"]).kill()
        await_step_with(run, 1)
        await_events(run, "engine_started", 3)
        server_at(run, frozen["url"]).suspend()
        await_events(run, "engine_started", 4)
        await_step_with(run, 2)
        failures = events(run, "engine_failed")
        assert [(each["replica"], each["action"]) for each in failures] == [
            (killed["replica"], "restart"),
            (frozen["replica"], "restart"),
        ]
        assert "killed by SIGKILL" in failures[0]["reason"] and "has not answered" in failures[1]["reason"]
        assert len(events(run, "start")) == 1
        assert "killed by SIGKILL" in k3("status", run).stdout and "has not answered" in k3("why", run).stdout

        servers = servers_of(run)
        for server in servers:  # As Slurm does before the time limit, and at a preemption.
            server.send_signal(signal.SIGUSR2)
            server.send_signal(signal.SIGTERM)
        (agent,) = (
            each for each in psutil.Process(job.pid).children() if "k3train.launch.agent.main" in each.cmdline()
        )
        agent.children()[0].kill()
        await_events(run, "start", 2)
        await_step_with(run, 2)
        assert servers_of(run) == servers and len(events(run, "engine_failed")) == 2

        job.kill()
        wait_for(lambda: not servers_of(run), "the engines to end", seconds=30)
    assert not any(key.encode() in file.read_bytes() for file in run.rglob("*") if file.is_file())


def test_a_crash_loop_fails_the_run_with_its_cause_and_a_mended_run_cleans_up(tmp_path):
    run = tmp_path / "run"
    broken = "rl.engine.command=sh -c 'echo ValueError: no kernel for this GPU; exit 1'"
    settings = ["rl.engine.replicas=1", "resilience.max_restarts_without_progress=1", "train.steps=2"]
    assert "no kernel for this GPU" in k3(*training(run, *settings, broken), status=1).stderr
    assert [event["action"] for event in events(run, "engine_failed")] == ["restart", "give_up"]
    answer = k3_json("why", run)
    assert answer["class"] == "engine" and "ValueError: no kernel for this GPU" in answer["error"]

    k3(*training(run, *settings))
    assert k3_json("status", run)["state"] == "finished"
    assert not servers_of(run) and not (run / "engine-weights").exists()

    assert "engine 0 has started" in k3("eval", run, "rl.engine.replicas=1", COMMAND).stderr
    assert not (run / "engine-weights").exists()


def test_a_change_restarts_the_engines_only_for_their_own_settings_and_a_bad_one_is_undone(tmp_path):
    run = tmp_path / "run"
    with started(
        *training(run, "rl.engine.replicas=1", "train.lora.rank=4", "resilience.max_restarts_without_progress=0")
    ):
        await_step_with(run, 1)
        k3("change", run, "optim.lr=1e-4", "--now")
        await_step_with(run, 1)
        assert len(events(run, "engine_started")) == 1

        k3("change", run, "rl.engine.options=--block-size=wide")
        (undone,) = await_events(run, "change_failed", 1)
        assert "invalid int value" in undone["reason"]
        await_events(run, "engine_started", 2)
        await_step_with(run, 1)
        k3("stop", run)
        wait_for(lambda: not servers_of(run), "the engines to end", seconds=30)
