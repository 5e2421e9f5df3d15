"""k3 change: its checks, the supervisor's part in it, and a real run on this machine."""

import os
import shutil
import signal
from pathlib import Path

import pytest

import k3train
from k3train.api import resumed_config
from k3train.launch.common.faults import FailureKind, Fault, Symptom
from k3train.launch.prepare_run import preparing_start
from k3train.launch.supervisor.live_changes import LiveChanges
from k3train.launch.supervisor.restart_policy import Decision, JobSnapshot, RestartAction
from k3train.monitoring.mlflow.client import connect
from k3train.rundir import RunDir, changes
from k3train.rundir.experiment import Intent
from k3train.rundir.lease import Lease
from tests.support.changes import assert_as_if_stopped_and_resumed
from tests.support.commands import events, k3, k3_json, started, training, wait_for_step
from tests.support.faults import ENDLESS, ranks_of
from tests.support.services import ROOT
from tests.support.training import contents, quick

pytestmark = pytest.mark.filterwarnings("ignore:.* is repeated")
FRAGILE = "train.callbacks=[{class: tests.support.changes:Fragile, options: {breaks: true, note: hunter2}}]"


@pytest.fixture
def live(text_data, tmp_path):
    """A run whose lease this process holds, at step 7 and with no checkpoint."""
    run = RunDir(tmp_path / "run")
    run.create()
    run.save_config(quick(run, text_data, *ENDLESS, "optim.lr=1e-3", "parallel.dp=2"))
    lease = Lease(run, lambda _: True, None, 0)
    run.metrics.append({"attempt": 1, "step": 7, "time": 1.0})
    run.lease = lease
    yield run
    lease.release("stopped", None)


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("optim.lrr=1", "optim.lr"),
        ("model.num_hidden_layers=3", "is at step 7, and a resume cannot change the model"),
        ("train.steps=5", "is before step 7"),
        ("train.global_batch=3", "train.global_batch=3"),
        ("data.sources=[/nowhere]", "/nowhere"),
        ("run.group=no-such-group", "not a Unix group"),
        ("slurm.nodes=4", "k3 stop RUN && k3 resume RUN slurm.nodes=4"),
        ("parallel.dp=4", "k3 stop RUN && k3 resume RUN parallel.dp=4"),
        ("slurm.setup=[echo hunter2]", "k3 resume RUN slurm.setup=VALUE"),
        ("mlflow.uri=http://me:hunter2@127.0.0.1:9", "k3 resume RUN mlflow.uri=VALUE"),
    ],
)
def test_a_refused_change_leaves_nothing(live, override, said):
    with pytest.raises(ValueError) as raised:
        k3train.Run(live.path).change([override])
    assert said in str(raised.value).replace(str(live), "RUN") and "hunter2" not in str(raised.value)
    assert live.requests() == []


def test_changes_compose_can_be_cancelled_and_keep_their_secrets(live):
    run = k3train.Run(live.path)
    saved = live.config()
    run.change(["optim.lr=2e-3", "parallel.tp=2"])
    run.change(["optim.lr=3e-3", FRAGILE, "train.steps=50"])
    assert run.change(["optim.lr=3e-3"])["id"] is None
    first, second = run.status()["pending_changes"]
    assert first["changes"] == {"optim.lr": [1e-3, 2e-3], "parallel.dp": [2, 1], "parallel.tp": [1, 2]}
    assert second["changes"]["optim.lr"] == [2e-3, 3e-3] and (first["latest_step"], second["latest_step"]) == (None, 50)
    assert changes.planned_config(live).train.callbacks[0].options["note"] == "hunter2"
    assert [name for name, data in contents(live.path).items() if b"hunter2" in data] == [f"private-{os.getuid()}.json"]
    assert len(run.cancel_changes()["cancelled"]) == 2
    assert changes.planned_config(live) == saved and live.requests() == []


def test_a_length_in_tokens_is_counted_from_the_step_that_the_run_has_reached(live):
    step_tokens = 2 * live.config().data.seq_len
    live.save_config(resumed_config(live, [f"train.tokens={11 * step_tokens}"]))
    (change,) = k3train.Run(live.path).change(["train.global_batch=4"])["pending"]
    assert change["changes"] == {"train.global_batch": [2, 4], "train.steps": [11, 9]}


def test_a_colleague_who_lacks_the_private_values_can_change_other_settings(live):
    live.save_config(resumed_config(live, [FRAGILE]))
    (live.path / f"private-{os.getuid()}.json").unlink()
    with pytest.warns(UserWarning, match="private to a colleague"):
        answer = k3train.Run(live.path).change(["optim.lr=2e-3"])
    assert answer["pending"][0]["changes"] == {"optim.lr": [1e-3, 2e-3]}
    with pytest.raises(ValueError, match="global_batch=3"):
        k3train.Run(live.path).change(["train.global_batch=3"])


def test_a_resume_takes_the_pending_changes_before_its_own(live):
    k3train.Run(live.path).change(["optim.lr=2e-3", "checkpoint.keep=7"])
    live.lease.release("stopped", None)
    with pytest.raises(ValueError, match=r"is stopped\. To go on with other settings: k3 resume"):
        k3train.Run(live.path).change(["optim.lr=4e-3"])
    config = resumed_config(live, ["optim.lr=1e-3"])
    with pytest.raises(OSError), preparing_start(config, Intent.RESUME):
        raise OSError("sbatch has failed")
    assert len(changes.pending(live)) == 1
    with preparing_start(config, Intent.RESUME):
        assert (live.config().optim.lr, live.config().checkpoint.keep, changes.pending(live)) == (1e-3, 7, [])


def test_changes_on_trial_are_still_undone_after_a_requeue(live):
    before = live.config()
    for rate in (2e-3, 3e-3):
        k3train.Run(live.path).change([f"optim.lr={rate}"])
    recorded = []
    assert LiveChanges(live, recorded.append).next_config(before, 2).optim.lr == live.config().optim.lr == 3e-3
    assert k3train.Run(live.path).cancel_changes()["cancelled"] == []

    requeued = LiveChanges(live, recorded.append)
    config = requeued.next_config(live.config(), 3)
    failure = Decision(FailureKind.OUT_OF_MEMORY, RestartAction.FAIL, "", Fault(Symptom.RAISED, "ran out of memory"))
    assert config.optim.lr == 3e-3 and requeued.overrule(failure, JobSnapshot(5)).action == RestartAction.RESTART
    assert requeued.next_config(config, 4) == live.config() == before and live.requests() == []
    assert [event.changes for event in recorded] == [{"optim.lr": (1e-3, 3e-3)}]
    assert requeued.overrule(failure, JobSnapshot(5)) == failure


def test_a_change_that_has_become_invalid_or_damaged_is_dropped_alone(live, text_data, tmp_path):
    other = shutil.copytree(text_data, tmp_path / "other")
    k3train.Run(live.path).change([f"data.sources=[{other}]"])
    k3train.Run(live.path).change(["optim.lr=2e-3"])
    shutil.rmtree(other)
    live.request_file("change-1.json").write_bytes(b"{")
    recorded = []
    config = LiveChanges(live, recorded.append).next_config(live.config(), 2)
    assert config == live.config() and (config.optim.lr, config.data.sources[0].path) == (2e-3, text_data)
    assert len(recorded) == 2 and len(changes.pending(live)) == 1


def test_a_version_1_change(live):
    shutil.copytree(Path(ROOT, "tests/frozen/v1/change"), live.path / "requests", dirs_exist_ok=True)
    config = changes.planned_config(live)
    assert (config.optim.lr, config.train.steps, changes.pending(live)[0].latest_step) == (5e-4, 50, 50)


@pytest.mark.slow
def test_a_changed_run_is_the_stopped_and_resumed_one(text_data, tmp_path):
    run = tmp_path / "run"
    settings = [*ENDLESS, "parallel.dp=2", "checkpoint.every_steps=null"]
    first = ["optim.lr=1e-4", "train.global_batch=4"]
    second = ["parallel.tp=2", "parallel.dp=1", "checkpoint.every_steps=5"]
    with started(*training(run, text_data, *settings, "mlflow.enabled=true")) as launcher:
        wait_for_step(run, 2)
        k3("save", run)
        assert "at the next save" in k3("change", run, first[0]).stdout
        k3("change", run, first[1])
        assert "train.global_batch: 2 -> 4" in k3("status", run).stdout and not events(run, "config_changed")
        k3("save", run)
        wait_for_step(run, 1, attempt=2)

        assert "this cannot start" in k3("change", run, FRAGILE, "--now", status=1).stderr
        wait_for_step(run, 1, attempt=5)
        assert "goes on without the change" in k3("status", run).stdout

        k3("change", run, *second)
        ranks_of(launcher.pid)[-1].send_signal(signal.SIGKILL)
        wait_for_step(run, 1, attempt=6)
        last = k3_json("status", run)["step"] + 40
        k3train.Run(run).change([f"train.steps={last}", "checkpoint.every_steps=null"])
        assert launcher.wait() == 0

    applied = [event for event in events(run, "config_changed") if event["users"]]
    assert [event["attempt"] for event in applied] == [2, 3, 6, 7] and RunDir(run).requests() == []
    assert [(fault["attempt"], fault["counts"]) for fault in events(run, "fault")] == [(3, True), (4, False), (5, True)]
    steps = [line["step"] for line in RunDir(run).metrics.entries() if line["attempt"] < 6]
    assert steps == list(range(1, len(steps) + 1))
    now = k3_json("status", run)
    assert (now["state"], now["step"], now["last_change"]["step"]) == ("finished", last, applied[-1]["step"])
    history = {applied[0]["step"]: first, applied[2]["step"]: second}
    assert_as_if_stopped_and_resumed(run, text_data, settings, history)

    client = connect(f"sqlite:///{tmp_path}/mlflow.db")
    (tracked,) = client.search_runs([client.get_experiment_by_name("k3train").experiment_id])
    tags = tracked.data.tags
    assert f"after step {applied[0]['step']}" in tags["k3.live_changes.attempt_2"] and tracked.info.status == "FINISHED"
    assert "this cannot start" in tags["k3.failed_changes.attempt_4"]
    assert [Path(name).name for name, data in contents(tmp_path).items() if b"hunter2" in data] == [
        f"private-{os.getuid()}.json"
    ]
