"""The on-call commands on runs that faults have left behind, and on runs whose own files are damaged."""

import json
import shutil
import time
from pathlib import Path

import pytest

import k3train
from k3train.checkpoint.store.rollback import carry_out_rollback
from k3train.launch.activity import activity
from k3train.launch.slurm.client import JobState
from k3train.monitoring.alerts import Alerts
from k3train.monitoring.console import Console
from k3train.monitoring.history import RunHistory
from k3train.oncall import control, rollback
from k3train.oncall.status import status
from k3train.rundir import RunDir, journal
from k3train.rundir.events import RollbackFailed
from k3train.rundir.jobs import record_job
from k3train.rundir.lease import Lease
from k3train.rundir.rollbacks import RollbackHistory
from tests.support.commands import events
from tests.support.oncall import ask_the_run_directory, ask_the_storage, invoke
from tests.support.outages import make_unreachable
from tests.support.training import pass_for_the_original

FAULTS = Path(__file__).parents[1] / "frozen/v1/faults"
DEEP = b"[" * 100_000
# In place of a line of the metrics log or the event log.
BAD_LINES = [
    b"",
    b"\0" * 100,
    b"\xff\xfe{",
    b"[1]",
    b"{}",
    DEEP,
    b'{"step": 9}',
    b'{"step": true, "time": 1, "attempt": 1}',
    b'{"step": "9", "time": 1, "attempt": 1}',
    b'{"step": -9, "time": 1, "attempt": 1}',
    b'{"step": 9, "time": "now", "attempt": 1}',
    b'{"step": 9, "time": NaN, "attempt": 1}',
    b'{"step": 9, "time": 1e300, "attempt": 1}',
    b'{"step": 9, "time": 1, "attempt": [1]}',
    b'{"step": 9, "time": 1, "attempt": 1, "branch": null}',
    b'{"step": 9, "time": 1, "attempt": 1, "loss": "low"}',
    b'{"step": 9, "time": 1, "attempt": 1, "seconds": 1e300}',
    b'{"step": 1%s, "time": 1, "attempt": 1}' % (b"0" * 400),
    b'{"kind": "checkpoint", "time": 1, "attempt": 1, "bytes": 1%s, "step": 2, "seconds": "x"}' % (b"0" * 400),
]


def copy_stored_run(name, tmp_path):
    """Copies a stored run so that it passes for the original, with shards of the right sizes and a broken remote."""
    run = RunDir(shutil.copytree(FAULTS / name, tmp_path / "run"))
    pass_for_the_original(run.path)
    for manifest in run.checkpoints.glob("*/manifest.json"):
        for file, entry in json.loads(manifest.read_text())["files"].items():
            with open(manifest.with_name(file), "ab") as stream:
                stream.truncate(entry["size"])
    make_unreachable(tmp_path / "remote")
    run.config_file.write_text(run.config_file.read_text().replace("s3://sample/outage", str(tmp_path / "remote")))
    return run


def make_live(run):
    """Makes the last attempt one that is alive on another machine."""
    file = max(run.path.glob("attempts/*/lease.json"))
    file.write_text(json.dumps(json.loads(file.read_text()) | {"state": "running", "heartbeat": time.time()}))


def next_start(run):
    """Does what a start of the run does about rollbacks."""
    lease = Lease(run, lambda _: True, None, 0)
    carry_out_rollback(run, run.config(), lease.number, lambda event: run.record(lease.number, event))
    lease.release("stopped", None)


@pytest.mark.parametrize(
    ("name", "state", "words"),
    [
        ("outage-ended", "finished", "checkpoint.remote is behind"),
        ("outage-rollback", "finished", "is called off"),
        ("crash", "failed", "ZeroDivisionError"),
        ("corruption", "finished", "SUSPECT"),
        ("spike-killed", "failed", "the loss spiked"),
    ],
)
def test_every_command_on_a_run_that_an_earlier_release_left(name, state, words, tmp_path):
    run = copy_stored_run(name, tmp_path)
    now = ask_the_run_directory(run.path)
    assert now["state"] == state and words in invoke("status", run)
    ask_the_storage(run.path)
    assert "nothing new to save" in invoke("save", run, may_refuse=True)
    assert "no next steps" in invoke("profile", run, may_refuse=True)
    assert invoke("stop", run).startswith(state) and not run.requested("save")
    assert "Excluded" in invoke("exclude", run, "node9")
    if now["upload_backlog"]:
        with pytest.raises(OSError, match="remote"):
            control.upload(run)
    to = min(int(folder.name[5:]) for folder in run.checkpoints.glob("step-*"))
    assert f"to {to}" in invoke("rollback", run, "--to", to, "--skip", to + 1)
    assert ask_the_run_directory(run.path)["step"] == to


def test_every_command_on_a_live_run_of_an_earlier_release_whose_remote_is_down(tmp_path):
    run = copy_stored_run("outage-live", tmp_path)
    make_live(run)
    now = ask_the_run_directory(run.path)
    assert now["state"] in ("running", "stalled") and now["upload_backlog"] == [4, 6, 8]
    ask_the_storage(run.path)
    for command in ("save", "stop", "profile"):
        assert "it will" in invoke(command, run, "--no-wait")
    assert "it will go back" in invoke("rollback", run, "--to", 6, "--no-wait")
    assert run.requests() == ["profile", "rollback", "save", "stop"]


def test_a_bad_line_costs_that_line_only(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_LONGEST_LINE", 1 << 12)
    run = copy_stored_run("corruption", tmp_path)
    lines = run.metrics.entries()
    recorded = run.events.entries()
    console = Console(run, 14, tmp_path / "log")
    for file in (run.metrics.path, run.events.path):
        first, second, third, *rest = file.read_bytes().splitlines()
        kept = [first, b"\0" * 100_000 + second, b'{"torn": 1, "ha' + third, *rest]
        file.write_bytes(b"\n".join([*BAD_LINES, *kept, *BAD_LINES, b"x" * 100_000]))
    console.close()
    assert run.metrics.entries() == list(run.metrics.backward())[::-1] == k3train.Run(run.path).metrics() == lines
    assert run.events.entries() == list(run.events.backward())[::-1] == recorded
    assert RunHistory(run).update().columns["loss"].tolist() == [line["loss"] for line in lines]
    assert ask_the_run_directory(run.path)["step"] == 14
    run.metrics.drop_torn_line()
    assert run.metrics.path.read_bytes().endswith(BAD_LINES[-1] + b"\n")


@pytest.mark.parametrize("value", [None, "text", [], 1e300, float("inf")])
def test_a_bad_minor_metric_costs_that_metric_only(value, tmp_path):
    run = copy_stored_run("corruption", tmp_path)
    console = Console(run, 15, tmp_path / "log")
    names = ("mfu", "expert_load", "val_loss", "failed", "rollouts", "length", "reward", "batch_hash")
    line = {"attempt": 1, "step": 15, "time": time.time(), "tokens_per_second": 1.0, **dict.fromkeys(names, value)}
    with open(run.metrics.path, "a") as stream:
        stream.write(json.dumps(line) + "\n")
    console.close()
    assert "step 15/15" in (tmp_path / "log").read_text()
    Alerts(run, run.events.size()).send(last=True)
    assert status(run)["step"] == 15 and "step 15" in invoke("report", run)


def _with_wrong_types(content):
    kept = {key: value for key, value in content.items() if key in ("format", "version")}
    return json.dumps({key: [[None]] for key in content} | kept).encode()


SPOILERS = {
    "empty": lambda content: b"",
    "deep": lambda content: DEEP,
    "wrong types": _with_wrong_types,
    "later": lambda content: json.dumps({"format": content.get("format"), "version": 2}).encode(),
}
CONTENTS = {
    "run.json": {"format": "k3train-run", "version": 1, "id": "", "time": 0, "dir": "", "copied_from": None},
    "config.yaml": {"train": None, "model": None},
    "rollbacks.json": {"format": "k3train-rollbacks", "version": 1, "rollbacks": []},
    "anomalies.json": {"format": "k3train-anomalies", "version": 1, "anomalies": []},
    "released.json": {"format": "k3train-anomalies", "version": 1, "released": []},
    "requests/rollback": {"format": "k3train-rollbacks", "version": 1, "rollback": None},
    "attempts/0001/lease.json": {"number": 1, "started": 0, "heartbeat": 0, "state": ""},
    "jobs/0001.json": {"id": "", "time": 0, "after_attempt": 0},
    "timing.json": {"version": 1, "step": 0, "ranks": None},
}
QUIET = {
    "mlflow.json": {"version": 1, "id": "", "url": ""},
    "gauges.json": {"version": 1, "step": 0, "expert_layers": [], "expert_load": [], "attn_res": []},
    "attempts/0001/origin.json": {"version": 1, "launched": 0, "left": 0},
    "bad-nodes/node9": {"time": 0, "reason": "", "by_hand": False},
    "logs/attempt-0001/stacks.json": {"format": "k3train-stacks", "version": 1, "stacks": [], "time": 0},
}


def spoil(run, how, contents):
    for name, content in contents.items():
        (run.path / name).parent.mkdir(exist_ok=True)
        (run.path / name).write_bytes(SPOILERS[how](content))


@pytest.mark.parametrize("name", CONTENTS)
def test_a_damaged_file_costs_status_only_its_part(name, tmp_path):
    run = copy_stored_run("outage-ended", tmp_path)
    for how in SPOILERS:
        spoil(run, how, {name: CONTENTS[name]})
        now = k3train.Run(run.path).status()
        assert (now["state"], now["step"], now["checkpoint_step"]) == ("finished", 8, 8)
        shown = invoke("status", run)
        assert "UNREADABLE" in shown or "SUSPECT" in shown, how
        assert Path(name).name in shown or "Upgrade" in shown, how


@pytest.mark.parametrize("how", SPOILERS)
def test_a_run_is_seen_and_stopped_with_all_its_files_damaged(how, tmp_path):
    run = copy_stored_run("outage-live", tmp_path)
    spoil(run, how, CONTENTS | QUIET)
    assert ask_the_run_directory(run.path)["state"] in ("running", "stalled")
    ask_the_storage(run.path, may_refuse=True)
    (run.path / "attempts/0001/config.json").write_text("{")
    for command in ("save", "stop"):
        assert "it will save" in invoke(command, run, "--no-wait") and run.requested(command)


def test_the_request_is_made_before_slurm_is_asked(tmp_path, monkeypatch):
    run = copy_stored_run("crash", tmp_path)
    record_job(run, "7", activity(run).attempt.number)
    asked = []
    monkeypatch.setattr("k3train.launch.activity.job_state", lambda _: asked.append(run.requested("stop")))
    assert k3train.Run(run.path).stop()["state"] == "queued"
    assert asked == [True] and run.requested("stop")


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_copy_never_cancels_its_originals_job(is_damaged, tmp_path, monkeypatch):
    run = copy_stored_run("crash", tmp_path)
    record_job(run, "7", activity(run).attempt.number)
    cancelled = []
    monkeypatch.setattr(control, "cancel", cancelled.append)
    monkeypatch.setattr("k3train.launch.activity.job_state", lambda _: JobState("GONE" if cancelled else "PENDING"))
    copy = shutil.copytree(run.path, tmp_path / "copy")
    if is_damaged:
        (copy / "run.json").write_text("")
    k3train.Run(copy).stop()
    assert cancelled == [] and not run.requests()
    assert k3train.Run(run.path).stop()["state"] == "stopped" and cancelled == ["7"]


def test_a_stop_of_a_run_that_is_over_leaves_nothing(tmp_path):
    run = copy_stored_run("crash", tmp_path)
    assert k3train.Run(run.path).stop()["state"] == "failed" and not run.requests()
    assert "does not exist" in invoke("stop", tmp_path / "mistyped", may_refuse=True)
    assert not (tmp_path / "mistyped").exists()


def test_the_request_that_an_earlier_releases_crashed_rollback_left_is_not_carried_out(tmp_path):
    run = copy_stored_run("outage-rollback", tmp_path)
    assert run.requested("rollback") and status(run)["pending_rollback_step"] is None
    next_start(run)
    assert not RollbackHistory.of(run).rollbacks and not run.requests()
    assert "Run it again" in events(run.path, "rollback_failed")[0]["reason"]


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_rollback_that_is_cut_short_before_it_begins_never_fires(is_live, is_killed, tmp_path, monkeypatch):
    run = copy_stored_run("corruption", tmp_path)
    supervisor = Lease(run, lambda _: True, None, 0) if is_live else None

    def ask_and_end(*arguments):
        request_rollback(*arguments)
        assert status(run)["pending_rollback_step"] == 10
        raise KeyboardInterrupt

    request_rollback = rollback.request_rollback
    monkeypatch.setattr(rollback, "request_rollback", ask_and_end)
    if is_killed:
        monkeypatch.setattr(rollback, "_call_off", lambda *_: None)
    with pytest.raises(KeyboardInterrupt):
        rollback.roll_back(run, 10, None, "a test", 60, print)
    assert run.requested("rollback") == is_killed
    if supervisor:
        supervisor.release("failed", "a test")
    monkeypatch.setattr("k3train.rundir.lease._process", lambda _: "another")
    next_start(run)
    assert not RollbackHistory.of(run).rollbacks and not run.requests()
    assert len(list(run.events_of(RollbackFailed))) == is_killed


def test_a_rollback_that_was_reported_as_waiting_is_done_by_a_later_start(tmp_path, monkeypatch):
    run = copy_stored_run("corruption", tmp_path)
    supervisor = Lease(run, lambda _: True, None, 0)
    assert "it will go back" in invoke("rollback", run, "--to", 10, "--no-wait")
    supervisor.release("failed", "a test")
    monkeypatch.setattr("k3train.rundir.lease._process", lambda _: "another")
    next_start(run)
    assert [made.to for made in RollbackHistory.of(run).rollbacks] == [10]
