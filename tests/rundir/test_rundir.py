"""The run directory: its logs, its identity and its lease."""

import json
import subprocess
import sys
import threading
import time

import pytest

from k3train import load_config
from k3train.errors import K3Error
from k3train.oncall.status import status
from k3train.rundir import RunDir, journal, lease
from k3train.rundir.lease import Lease, confirm_lease, latest_attempt


@pytest.fixture
def run(tmp_path):
    run = RunDir(tmp_path)
    run.create()
    run.save_config(load_config("tiny"))
    return run


def take(run, job_is_over=lambda _: False):
    return Lease(run, job_is_over, None, 0)


def left_by_another_host(run, **changes):
    held = take(run)
    held.release("running", None)
    file = held.folder / "lease.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"machine": "elsewhere", **changes}))


def test_a_torn_line_is_never_read_and_is_dropped_before_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_BLOCK", 7)
    lines = journal.Journal(tmp_path / "j", dict, dict)
    entries = [{"step": n, "loss": 1 / (n + 2)} for n in range(5)]
    assert (list(lines.backward()), lines.entries()) == ([], [])
    for entry in entries:
        lines.append(entry)
        with open(lines.path, "a") as stream:
            stream.write('{"step": 9}')
        assert lines.entries() == list(lines.backward())[::-1] == entries[: entry["step"] + 1]
        lines.drop_torn_line()
    assert [json.loads(line) for line in lines.path.read_text().splitlines()] == entries


def test_a_live_holder_keeps_others_out_until_it_lets_go(run):
    first = take(run)
    with pytest.raises(ValueError, match="is in use: attempt 1"):
        take(run)
    assert status(run)["state"] == "running"
    first.release("stopped", "k3 stop")
    assert status(run)["state"] == "stopped"
    take(run).release("finished", None)
    with pytest.raises(K3Error, match="attempt 2 has taken it over"):
        confirm_lease(run, 1)


def test_a_killed_holder_is_failed_and_holds_nothing_up(run, monkeypatch):
    code = (
        "import os, sys; from k3train.rundir import RunDir, lease\n"
        "lease.Lease(RunDir(sys.argv[1]), None, None, 0); os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", code, str(run)])
    assert (status(run)["state"], status(run)["attempt"]) == ("failed", 1)
    monkeypatch.setattr(lease.time, "sleep", None)
    assert take(run).number == 2


def test_a_holder_on_another_host_is_judged_by_slurm_or_by_its_heartbeat(run, monkeypatch):
    left_by_another_host(run, job="7")
    take(run, job_is_over=lambda attempt: attempt.job == "7").release("stopped", None)

    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.5)
    left_by_another_host(run, heartbeat=time.time() + 3600)  # Its clock is wrong, and it has died.
    take(run).release("stopped", None)

    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 60)
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.05)
    beating = take(run)
    monkeypatch.setattr(lease, "_machine", lambda: "this one")
    with pytest.raises(ValueError, match="is in use"):
        take(run)
    beating.release("stopped", None)


def test_of_many_starts_at_once_one_wins(run):
    winners = []
    ready = threading.Barrier(8)

    def start():
        ready.wait()
        try:
            winners.append(take(run))
        except ValueError:
            return

    threads = [threading.Thread(target=start) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [winner.number for winner in winners] == [latest_attempt(run).number] == [1]


def test_a_live_run_without_steps_is_stalled(run):
    held = take(run)
    held._write(started=time.time() - 7200)
    assert status(run)["state"] == "stalled"
    run.metrics.append({"step": 1, "time": time.time()})
    assert status(run)["state"] == "running"


def test_a_folder_of_the_users_is_not_taken_for_a_run(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(ValueError, match="would overwrite"):
        RunDir(tmp_path).create()
    with pytest.raises(ValueError, match="not a run directory"):
        RunDir.open(tmp_path)
