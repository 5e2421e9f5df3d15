"""The on-call commands on run directories that the tests write: at 4,096 ranks, and in states that are rare."""

import json
import shlex
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.commands import hang_of
from k3train import load_config
from k3train.checkpoint.store.pretrained import load_run_config
from k3train.checkpoint.store.tiers import Tier
from k3train.cli.render.oncall import list_lines, stacks_lines, status_lines, why_lines
from k3train.config.serialize import as_dict
from k3train.launch.common.faults import FailureKind
from k3train.launch.common.stack_dump import STALL, StackDump
from k3train.launch.common.stacks import Stack
from k3train.launch.slurm.client import JobState
from k3train.oncall.exclude import exclude_nodes, readmit_nodes
from k3train.oncall.list_runs import list_runs
from k3train.oncall.next_steps import advice_for_failure
from k3train.oncall.rank_coordinates import coordinates_of
from k3train.oncall.stacks import stacks
from k3train.oncall.status import status
from k3train.oncall.why import why
from k3train.parallel.mesh import _ORDER, RankGenerator
from k3train.rundir import RunDir, journal
from k3train.rundir.events import Divergence, RolledBack, Saved, SaveFailed, SlowHostFound, Spike, Start, Synced
from k3train.rundir.jobs import record_job
from k3train.rundir.lease import Lease

FROZEN = Path(__file__).parents[1] / "frozen/v1"


def new_run(folder, *settings):
    run = RunDir(folder)
    run.create()
    run.save_config(load_config("tiny", ["train.steps=1000", *settings]))
    return run


def lease_elsewhere(run, job=None, **changes):
    """Gives the run's lease to a supervisor on another machine, whose last heartbeat was just now."""
    lease = Lease(run, None, job, 0)
    lease.release("running", None)
    file = lease.folder / "lease.json"
    record = json.loads(file.read_text()) | {"machine": "elsewhere", "started": time.time() - 900}
    file.write_text(json.dumps(record | changes))


def write_steps(run, last, seconds, ago):
    """Logs the four steps up to `last`, each of `seconds`. The last of them ended `ago` seconds ago."""
    for step in range(last - 3, last + 1):
        moment = time.time() - ago - (last - step) * seconds
        run.metrics.append({"attempt": 1, "step": step, "loss": 2.0, "seconds": seconds, "time": moment})


def write_checkpoints(run, *steps):
    for step in steps:
        Tier.shared(run).at(step).commit({}, 1)


def test_rank_coordinates_follow_megatrons_order():
    degrees = {"pp": 2, "dp": 3, "cp": 2, "tp": 4, "ep": 6}
    dense = RankGenerator(tp=4, ep=1, dp=3, pp=2, cp=2, order=_ORDER)
    folded = RankGenerator(tp=1, ep=6, dp=4, pp=2, cp=1, order=_ORDER)
    for axis, degree in degrees.items():
        for group in (folded if axis == "ep" else dense).get_ranks(axis):
            assert [coordinates_of(rank, degrees)[axis] for rank in group] == list(range(degree))


def test_one_rank_among_4096_is_named_on_one_screen_though_others_are_as_rare(tmp_path):
    run = new_run(tmp_path, "parallel.pp=8", "parallel.dp=256", "parallel.tp=2", "train.global_batch=4096")
    lease_elsewhere(run, state="failed")
    hang_of(4096, culprit=2077).save(run.attempt_logs(1))
    answer = stacks(run, None, 1)
    assert sum(len(group["ranks"]) == 1 for group in answer["groups"]) > 10
    lines = stacks_lines(answer, everything=False)
    assert lines[2] == "Hanging: rank 2077 on node259 (pp=4 dp=14 tp=1). The other 4095 wait."
    assert len(lines) < 65 and max(map(len, lines[:-4])) < 200


@pytest.mark.parametrize(
    ("begun", "open_in", "expected"),
    [
        ([{"a": 5}, {"a": 5}, {"a": 4}], ["a", "a", None], [2]),
        ([{"a": 5}, {"a": 4, "b": 9}, {"b": 8, "c": 1}], ["a", "b", "c"], [2]),
        ([{"a": 5}, {"a": 5}, {"a": 5}], ["a", "a", "a"], []),
    ],
    ids=["absent", "stuck in an earlier one, and a chain waits", "all have joined"],
)
def test_on_gpus_the_flight_recorders_tell_what_the_stacks_cannot(begun, open_in, expected):
    alike = [Stack([0, 1, 2], "node", ", in step 3", '  File "loop.py", line 1 in item\n')]
    progress = {
        rank: {"begun": own, "open": group and {"group": group, "number": own[group], "name": "nccl:all_reduce"}}
        for rank, (own, group) in enumerate(zip(begun, open_in, strict=True))
    }
    assert StackDump.of(0, 1, True, alike, progress).suspects == expected


def test_a_stored_run_and_its_stacks_can_be_read(tmp_path):
    run = RunDir(shutil.copytree(FROZEN / "run", tmp_path / "run"))
    assert why_lines(why(run))[0] == "It has finished. No fault is on record." and not stacks(run, None, 1)["groups"]
    logs = run.attempt_logs(1)
    logs.mkdir(parents=True, exist_ok=True)
    shutil.copy(FROZEN / "hang/stacks.json", logs)
    assert [(suspect["rank"], suspect["host"]) for suspect in stacks(run, 1, 1)["suspects"]] == [(3, "node2")]


@pytest.mark.parametrize(
    ("seconds", "ago", "settings", "state"),
    [
        (0.1, 20, [], "running"),
        (0.1, 40, [], "stalled"),
        (60, 200, [], "running"),
        (60, 400, [], "stalled"),
        (60, 400, ["train.eval_every_steps=11", "train.eval_sequences=8"], "running"),
        (60, 400, ["stages=[{steps: 10}, {steps: 990, seq_len: 32, global_batch: 16}]"], "running"),
    ],
)
def test_a_stall_is_judged_by_the_usual_step(seconds, ago, settings, state, tmp_path):
    run = new_run(tmp_path, *settings)
    lease_elsewhere(run)
    write_steps(run, 10, seconds, ago)
    now = status(run)
    assert now["state"] == state and now["seconds_left"] == pytest.approx(990 * seconds, rel=0.5)


@pytest.mark.parametrize(
    ("silence", "slurm", "state"),
    [
        (0, "RUNNING", "running"),
        (60, "RUNNING", "stalled"),
        (0, "SUSPENDED", "stalled"),
        (0, "NODE_FAIL", "failed"),
        (0, "GONE", "running"),
        (60, "GONE", "failed"),
        (60, None, "failed"),
    ],
)
def test_a_dead_job_is_not_running_and_a_hidden_one_is_not_dead(silence, slurm, state, tmp_path):
    run = new_run(tmp_path)
    record_job(run, "999999", 0)
    lease_elsewhere(run, job="999999", heartbeat=time.time() - silence)
    write_steps(run, 10, 1, 0)
    assert status(run, lambda _: slurm and JobState(slurm))["state"] == state


def test_findings_come_with_their_commands_and_go_once_put_right(tmp_path):
    run = new_run(tmp_path / "run", "checkpoint.remote=s3://never/asked")
    lease_elsewhere(run)
    write_steps(run, 30, 1, 0)
    write_checkpoints(run, 10, 20, 30)
    run.record(1, Saved(tier="remote", step=10, bytes=1, seconds=1))
    run.record(1, SaveFailed(tier="remote", step=20, reason="S3 is down"))
    run.record(1, SlowHostFound(step=22, node="a; rm x", ranks=[3], ratio=1.8, swap=False))
    run.record(1, Spike(step=25, branch=0, loss=9.0, expected=2.0, grad_norm=1.0))
    now = status(run)
    assert (now["remote_checkpoint_step"], now["upload_backlog"]) == (10, [20, 30])
    assert [finding["kind"] for finding in now["findings"]] == ["spike", "slow_host", "checkpoint_failed"]
    assert [step["command"].replace(str(run), "RUN") for step in now["next"]] == [
        "k3 data show RUN --step 25",
        "k3 rollback RUN --to 20 --skip 25:25",
        "k3 exclude RUN 'a; rm x'",
    ]
    assert any("S3 is down" in line for line in status_lines(now)) and why(run)["findings"] == now["findings"]
    run.record(1, Synced(steps=[20, 30]))
    assert status(run)["upload_backlog"] == []
    run.record(1, RolledBack(branch=1, step=20, from_step=30, skip=(25, 25), automatic=False, reason="k3 rollback"))
    now = status(run)
    assert [finding["kind"] for finding in now["findings"]][:2] == ["rollback", "slow_host"]
    assert now["remote_checkpoint_step"] == 20


def test_the_way_back_leads_to_before_the_first_divergence_can_have_begun(tmp_path):
    run = new_run(tmp_path, "resilience.compare_every_steps=20")
    write_checkpoints(run, 10, 20, 30, 50)
    for step in (40, 60):
        run.record(1, Divergence(step=step, check="replicas", rank=3, node="a", reason="its copy differs"))
    now = status(run)
    (finding,) = now["findings"]
    assert (finding["step"], finding["count"]) == (40, 2)
    assert [step["command"].split()[-1] for step in now["next"] if "rollback" in step["command"]] == ["20"]


@pytest.mark.parametrize("check", ["weights", "replay"])
def test_the_checkpoint_just_before_a_divergence_may_hold_it(check, tmp_path):
    run = new_run(tmp_path)
    write_checkpoints(run, 10, 20)
    run.record(1, Divergence(step=21, check=check, reason="it differs"))
    assert status(run)["anomalies"][0]["next"][0]["command"].endswith("--to 10")


def test_one_who_cannot_ask_gets_the_stacks_of_this_stall_and_of_no_earlier_one(tmp_path):
    run = new_run(tmp_path)
    lease_elsewhere(run)
    run.record(1, Start(host="a", job=None, ranks=8))
    write_steps(run, 10, 1, 100)
    for ago, suspects in ((50, [5]), (150, [])):
        replace(hang_of(8, culprit=5), hang=False, time=time.time() - ago).save(run.attempt_logs(1), STALL)
        assert [suspect["rank"] for suspect in stacks(run, None, 1)["suspects"]] == suspects


@pytest.mark.parametrize("size", [1, 4])
def test_each_resume_that_is_advised_is_a_valid_one(size, tmp_path):
    run = new_run(tmp_path, f"train.micro_batch={size}")
    before = as_dict(run.config())
    for kind in set(FailureKind) - {FailureKind.ANOMALY}:
        commands = [shlex.split(step["command"]) for step in advice_for_failure(run, run.config(), kind, "a", 1, "")]
        resumes = [words[3:] for words in commands if words[:2] == ["k3", "resume"]]
        assert resumes and all(as_dict(load_run_config(run, changes)) != before for changes in resumes if changes)


def test_the_advice_changes_the_setting_that_was_at_fault(tmp_path):
    run = new_run(tmp_path, "stages=[{steps: 10}, {steps: 990, micro_batch: 4}]")
    write_steps(run, 10, 1, 0)

    def change(kind, error=""):
        return advice_for_failure(run, run.config(), kind, None, 1, error)[-1]["command"].split()[-1]

    assert change(FailureKind.OUT_OF_MEMORY) == "stages.1.micro_batch=2"
    for late, setting in {
        "600 s, in step 7": "hang_timeout_seconds=2400",
        "1800 s, in step 11": "start_timeout_seconds=7200",
        "1800 s, in its start": "start_timeout_seconds=7200",
        "1800 s, in its shared save of step 10": "save_timeout_seconds=7200",
    }.items():
        assert change(FailureKind.HANG, f"made no progress for {late}") == f"resilience.{setting}"


def test_a_later_sync_does_not_move_the_time_of_a_kill(tmp_path):
    run = new_run(tmp_path)
    lease_elsewhere(run, heartbeat=time.time() - 600)
    run.events.append(Start(time=time.time() - 900, attempt=1, host="a", job=None, ranks=1))
    write_steps(run, 10, 1, 600)
    run.record(1, Synced(steps=[10]))
    assert why(run)["class"] == "killed" and time.time() - why(run)["time"] == pytest.approx(600, abs=60)


def test_status_and_why_read_only_the_ends_of_the_journals(tmp_path, monkeypatch):
    run = new_run(tmp_path)
    parsed = []
    write_steps(run, 10, 1, 0)
    run.record(1, Saved(tier="local", step=5, bytes=1, seconds=1))
    for each in (run.metrics, run.events):
        each.path.write_text(each.path.read_text() * 100_000)
    monkeypatch.setattr(journal, "_parse", lambda line: parsed.append(1) or (json.loads(line) if line else None))
    assert why(run)["step"] == 10 and len(parsed) < 35_000


def test_a_list_puts_trouble_first_and_outlives_a_broken_run(tmp_path):
    shutil.copytree(FROZEN / "run", tmp_path / "old")
    new_run(tmp_path / "team/broken").config_file.write_text("train: [")
    code = "import sys; from k3train.rundir import RunDir, lease; lease.Lease(RunDir(sys.argv[1]), None, None, 0)"
    subprocess.run([sys.executable, "-c", code, str(new_run(tmp_path / "team/a/killed"))], check=True)
    (tmp_path / "team/loop").symlink_to(tmp_path)
    runs = list_runs(str(tmp_path), 4)
    assert [(Path(now["dir"]).name, now["state"]) for now in runs] == [
        ("killed", "failed"),
        ("broken", "unreadable"),
        ("old", "finished"),
    ]
    assert list_lines(runs)[-1] == f"  k3 why {tmp_path}/team/a/killed" and len(list_runs(str(tmp_path), 1)) == 1


def test_only_the_name_of_a_node_can_be_excluded(tmp_path):
    run = new_run(tmp_path)
    for word in ("../config.yaml", "", ".", "-w", "a b", "a,,b"):
        with pytest.raises(ValueError, match="is not the name of a node"):
            exclude_nodes(run, [word], None, now=False, timeout=1)
    assert exclude_nodes(run, ["a,b"], "ECC", now=False, timeout=1)["excluded"][0]["reason"].endswith(": ECC")
    with pytest.raises(ValueError, match=r"does not exclude c. It excludes a, b"):
        readmit_nodes(run, ["a", "c"])
    assert [row["node"] for row in readmit_nodes(run, ["a"])["excluded"]] == status(run)["bad_nodes"] == ["b"]
