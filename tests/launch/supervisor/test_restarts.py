"""Restarts under k3 train, with real processes."""

import json
import os
import signal
import socket
import time

import psutil
import pytest

from k3train.launch.common.messages import Disconnected, Hello
from k3train.launch.common.rpc import Connection
from k3train.launch.supervisor.rpc_server import RpcServer
from k3train.rundir import RunDir
from tests.support.commands import events, k3_json, last_step, refusal, started, training, wait_for_step
from tests.support.faults import agents_of, all_gone, assert_as_if_unbroken, ranks_of
from tests.support.services import wait_for


def go_further(run, attempt):
    """Waits until `attempt` has gone beyond every step so far."""
    wait_for_step(run, max((line["step"] for line in RunDir(run).metrics.entries()), default=0) + 4, attempt)


def test_a_killed_rank_a_frozen_rank_and_a_killed_agent_change_nothing(text_data, tmp_path):
    run = tmp_path / "run"
    settings = ["parallel.dp=2", "train.steps=70", "checkpoint.every_steps=3"]
    bounds = ["resilience.hang_timeout_seconds=4", "resilience.max_restarts_without_progress=1"]
    with started(*training(run, text_data, *settings, *bounds)) as launcher:
        go_further(run, 1)
        (agent,) = agents_of(launcher.pid)
        seen = ranks_of(launcher.pid)
        os.killpg(launcher.pid, signal.SIGSTOP)  # As Ctrl-Z or scontrol suspend does, which is no hang.
        time.sleep(5)
        os.killpg(launcher.pid, signal.SIGCONT)
        go_further(run, 1)
        seen[1].kill()

        go_further(run, 2)
        assert agents_of(launcher.pid) == [agent] and agent.num_threads() == 1
        seen += ranks_of(launcher.pid)
        seen[-1].suspend()

        go_further(run, 3)
        seen += ranks_of(launcher.pid)
        agent.kill()
        assert launcher.wait(120) == 0, launcher.stdout.read()
        assert "fault (killed): rank 1 on" in launcher.stdout.read()
    all_gone(seen)
    faults = events(run, "fault")
    assert [(e["class"], e["rank"], e["action"]) for e in faults] == [
        ("killed", 1, "restart"),
        ("hang", 1, "restart"),
        ("node", None, "restart"),
    ]
    first, second = (run / events(run, "stacks")[0]["file"]).read_text().split("\nrank ")
    assert (
        first.startswith("rank 0 on")
        and "was stopped by a signal" in second
        and "trainer.py" in first
        and "trainer.py" in second
    )
    assert all(fault["step"] - resume["step"] <= 6 for fault, resume in zip(faults, events(run, "resume"), strict=True))
    assert k3_json("status", run)["attempt"] == 4
    assert_as_if_unbroken(run, text_data, *settings)


SITE = """
import os, sys, time
def fault(event, arguments):
    if event == "open" and str(arguments[0]).endswith("metrics.jsonl") and "a" in str(arguments[1]):
        {}
sys.addaudithook(fault)
"""


def in_each_step(statement, folder, monkeypatch):
    """Rank 0 runs `statement` as it is about to write a step's metrics record."""
    (folder / "sitecustomize.py").write_text(SITE.format(statement))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]))


@pytest.mark.slow
def test_a_rank_that_lives_and_makes_no_progress_is_restarted_a_bounded_number_of_times(
    text_data, tmp_path, monkeypatch
):
    # Both attempts hang. The second makes a file once it has hung for twice the hang timeout.
    hang = f"(time.sleep(8), open({str(tmp_path / 'outlasted')!r}, 'w').close(), time.sleep(1000))"
    is_second = "os.path.exists(os.path.join(os.path.dirname(arguments[0]), 'attempts/0002'))"
    statement = f"{hang} if {is_second} else time.sleep(1000) if os.path.exists(arguments[0]) else None"
    in_each_step(statement, tmp_path, monkeypatch)
    run = tmp_path / "run"
    bounds = ["hang_timeout_seconds=4", "max_restarts_without_progress=1"]
    with started(*training(run, text_data, *(f"resilience.{bound}" for bound in bounds))) as launcher:
        wait_for((tmp_path / "outlasted").exists, "the second attempt to outlast the hang timeout")
        # This time it is in its first step, which has the timeout of a start. A stopped rank has not.
        assert len(events(run, "fault")) == 1
        ranks_of(launcher.pid)[0].suspend()
        assert launcher.wait(60) == 1 and "max_restarts_without_progress" in launcher.stdout.read()
    assert "made no progress for 4 s, in step 2" in events(run, "fault")[0]["reason"] and last_step(run, 1) == 1
    assert "sitecustomize.py" in (run / "logs/attempt-0001/stacks.txt").read_text()


@pytest.mark.slow
def test_out_of_memory_is_tried_once_more_and_no_further(text_data, tmp_path, monkeypatch):
    in_each_step("sys.modules['torch'].empty(1 << 60)", tmp_path, monkeypatch)
    with started(*training(tmp_path / "run", text_data, "parallel.dp=2")) as launcher:
        assert launcher.wait(120) == 1
    now = k3_json("status", tmp_path / "run")
    assert (now["state"], now["attempt"]) == ("failed", 2) and "train.micro_batch" in now["reason"]
    assert [event["class"] for event in events(tmp_path / "run", "fault")] == ["out_of_memory"] * 2
    assert "k3 resume" in k3_json("why", tmp_path / "run")["next"][0]["command"]


@pytest.mark.slow
def test_a_machine_that_fails_its_preflight_trains_nothing(text_data, tmp_path):
    (tmp_path / "file").touch()
    before = psutil.Process().children(recursive=True)
    message = refusal(*training(tmp_path / "run", text_data, f"checkpoint.local_dir={tmp_path}/file"))
    assert "cannot use checkpoint.local_dir" in message and not events(tmp_path / "run", "ready")
    assert [child for child in psutil.Process().children(recursive=True) if child not in before] == []


def test_the_supervisor_hears_only_callers_with_its_token():
    server = RpcServer(private=True)
    hello = json.dumps({"type": "Hello", "name": "a", "token": "guess"}).encode() + b"\n"
    strangers = [socket.create_connection(("127.0.0.1", server.address.port)) for _ in range(4)]
    for stranger, words in zip(strangers, [hello, b"GET / HTTP/1.1\r\n\r\n", b"[1]\n", bytes(9000)], strict=True):
        stranger.sendall(words)
    agent = Connection.to_supervisor("a", server.address)
    assert [(name, type(message)) for _ in range(3) for name, message in server.poll(0.1)] == [("a", Hello)]
    assert [stranger.recv(1) for stranger in strangers] == [b""] * 4
    agent.close()
    assert server.poll(5) == [("a", Disconnected(is_cut=False))]
