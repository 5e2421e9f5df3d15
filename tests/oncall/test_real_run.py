"""The on-call commands, on one real run in which a rank sleeps and then another throws."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from k3train.launch.common.stack_dump import read_stack_dump
from k3train.oncall import status as status_module
from k3train.oncall.stacks import stacks
from k3train.oncall.status import status
from k3train.rundir import RunDir
from tests.support.commands import K3, events, k3, k3_json, started, training, wait_for_step
from tests.support.faults import ENDLESS
from tests.support.services import running, unavailable, wait_for

pytestmark = pytest.mark.xdist_group("oncall")
HOST = os.uname().nodename
HOSTILE = "\x1b]0;title\x07\x1b[2J[bold]planted\u202e\r"
PLANTED = f"""
import os, pathlib, sys, time
def planted_nap():
    pathlib.Path(__file__).with_name("asleep").touch()
    time.sleep(1000)
def planted_error():
    raise ZeroDivisionError({HOSTILE!r} + " error")
def plant():
    if module := sys.modules.get("k3train.orchestrator.lm_module"):
        step = module.LMTrainModule.forward_backward
        def faulty(*arguments):
            order = pathlib.Path(__file__).with_name(f"rank-{{sys.modules['torch.distributed'].get_rank()}}")
            if order.exists():
                globals()[order.read_text()]()
            return step(*arguments)
        module.LMTrainModule.forward_backward = faulty
os.register_at_fork(after_in_child=plant)
"""


@contextlib.contextmanager
def read_only(run, view):
    """Root can write anywhere, but not through such a mount."""
    view.mkdir(exist_ok=True)
    if subprocess.run(["mount", "--bind", "-o", "ro", run, view]).returncode:
        unavailable("this needs root, to mount a run read-only")
    try:
        yield view
    finally:
        subprocess.run(["umount", "--lazy", view], check=True)


@pytest.fixture(scope="module")
def observed(text_data, tmp_path_factory):
    """Runs a job through a hang and two crashes, and returns what the commands said while it was alive.

    The rank that hangs is the last of a pipeline, so the others wait for it in several ways.
    """
    folder = tmp_path_factory.mktemp("observed")
    run = folder / "runs/someone's run"
    seen = SimpleNamespace(folder=folder)
    (folder / "sitecustomize.py").write_text(PLANTED)

    def inject(rank, fault):
        (folder / "order").write_text(fault)
        (folder / "order").rename(folder / f"rank-{rank}")

    settings = ["parallel.dp=2", "parallel.pp=2", "train.global_batch=4", "resilience.hang_timeout_seconds=10"]
    settings += ["checkpoint.every_steps=2", f"checkpoint.remote={folder}/remote", "resilience.preflight=false"]
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("PYTHONPATH", str(folder), prepend=":")
        launcher = stack.enter_context(started(*training(run, text_data, *ENDLESS, *settings)))
        wait_for_step(run, 3)
        command = [*K3, "status", run, "--watch", "--json", "--interval=1"]
        watcher = stack.enter_context(running(command, stdout=stack.enter_context(open(folder / "watched", "w"))))
        seen.well = stacks(RunDir(run), None, 60)
        wait_for(lambda: events(run, "checkpoint", tier="remote"), "an upload")
        wait_for(lambda: status(RunDir(run))["timing"], "the ranks' times")
        seen.running = status(RunDir(run))
        inject(3, "planted_nap")
        wait_for((folder / "asleep").exists, "the rank to fall asleep")
        patch.setattr(status_module, "_STALL_SECONDS", 3)
        patch.setattr(status_module, "_STALL_STEPS", 0)
        wait_for(lambda: status(RunDir(run))["state"] == "stalled" or events(run, "fault"), "the stall")
        seen.stalled = status(RunDir(run))
        seen.live = stacks(RunDir(run), None, 60)
        (folder / "rank-3").unlink()
        wait_for((run / "logs/attempt-0001/stacks-stall.json").exists, "the stacks that no one has asked for")
        wait_for(lambda: events(run, "fault"), "the hang")
        wait_for_step(run, seen.stalled["step"] + 1, attempt=2)
        seen.survived = k3_json("why", run)
        if os.geteuid() == 0:
            with contextlib.suppress(pytest.skip.Exception), read_only(run, folder / "view") as view:
                seen.colleague = k3("stacks", view).stdout
        inject(2, "planted_error")
        assert launcher.wait(120) == 1 and watcher.wait(60) == 0
    seen.run = run
    return seen


def test_status_tells_a_run_that_advances_from_one_that_does_not(observed):
    now = observed.running
    assert now["state"] == "running" and now["seconds_left"] > 1000 * now["step_seconds"]
    assert now["timing"]["median"]["compute"] > 0
    assert 2 <= now["remote_checkpoint_step"] <= now["shared_checkpoint_step"]
    assert observed.stalled["state"] == "stalled" and "no step for" in observed.stalled["reason"]
    assert shlex.split(observed.stalled["next"][0]["command"]) == ["k3", "stacks", str(observed.run)]
    watched = [json.loads(line)["state"] for line in (observed.folder / "watched").read_text().splitlines()]
    assert (watched[0], watched[-1]) == ("running", "failed")


def test_stacks_name_the_live_rank_that_sleeps_and_harm_no_run(observed):
    assert observed.well["live"] and observed.well["ranks"] == 4 and observed.well["attempt"] == 1
    live = observed.live
    place = {"pp": 1, "dp": 1, "cp": 0, "tp": 0, "ep": 0}
    assert live["live"] and live["suspects"] == [{"rank": 3, "host": HOST, "place": place}]
    first, *others = live["groups"]
    assert first["ranks"] == [3] and first["stack"][0].endswith("in planted_nap") and not first["waits"]
    assert sorted(rank for group in others for rank in group["ranks"]) == [0, 1, 2]
    assert all(group["waits"] for group in others)
    assert read_stack_dump(observed.run / "logs/attempt-0001/stacks-stall.json").suspects == [3]
    assert [fault["class"] for fault in events(observed.run, "fault")] == ["hang", "crash", "crash"]


def test_a_hang_is_laid_to_that_rank_and_saves_the_flight_recorder(observed):
    survived = observed.survived
    assert [survived[key] for key in ("class", "rank", "action", "ended_it")] == ["hang", 3, "restart", False]
    assert survived["traceback"][0].endswith("in planted_nap") and survived["done"][-1].startswith("went on from")
    saved = k3_json("stacks", observed.run)
    assert not saved["live"] and saved["hang"] and [suspect["rank"] for suspect in saved["suspects"]] == [3]
    records = [json.loads(file.read_text())["entries"] for file in sorted(Path(saved["flight_recorder"]).iterdir())]
    assert [all(entry["retired"] for entry in record) for record in records][2:] == [False, True]
    assert any(entry["profiling_name"] == "gloo:all_reduce" for entry in records[3])


def test_why_names_the_rank_that_threw_and_not_those_that_lost_it(observed):
    answer = k3_json("why", observed.run)
    found = [answer[key] for key in ("state", "class", "rank", "host", "place", "action")]
    assert found == ["failed", "crash", 2, HOST, {"pp": 1, "dp": 0}, "fail"]
    assert answer["error"] == f"raised ZeroDivisionError: {HOSTILE} error" and "twice" in answer["done"][-1]
    assert answer["traceback"][0].endswith("in planted_error") and answer["traceback"][-1].startswith("k3train/orch")
    assert [(fault["class"], fault["rank"]) for fault in answer["earlier"]] == [("crash", 2), ("hang", 3)]
    text = k3("why", observed.run).stdout
    assert text.startswith(f"failed: rank 2 on {HOST} (pp=1 dp=0) raised ZeroDivisionError") and "gloo" not in text
    assert shlex.split(text.splitlines()[-1]) in (["k3", name, str(observed.run)] for name in ("resume", "sync"))


def test_text_stays_text_and_a_torn_line_harms_nothing(observed, tmp_path):
    run = shutil.copytree(observed.run, tmp_path / "copy")
    for log in ("metrics.jsonl", "events.jsonl"):
        with open(run / log, "a") as stream:
            stream.write('{"time": 1, "attempt": 3, "kind": "finished", "step": 99999')
    for command in (["status", run], ["why", run], ["list", tmp_path]):
        text = subprocess.run([*K3, *command], capture_output=True, check=True).stdout.decode()
        assert "failed" in text and "\\x1b]0;title" in text and "99999" not in text
        assert all(line.isprintable() for line in text.split("\n"))


def test_a_colleague_is_told_what_needs_write_access(observed, tmp_path):
    with read_only(observed.run, tmp_path / "view") as view:
        assert "its owner has to run k3 resume" in k3("why", view).stdout
        assert "needs write access" in k3("exclude", view, "node1", status=2).stderr
    first, second, third, *_ = observed.colleague.splitlines()
    assert "needs write access" in first and "NOT LIVE" in second and third.startswith(f"Hanging: rank 3 on {HOST}")
