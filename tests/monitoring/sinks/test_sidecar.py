"""Sinks under a supervisor, beside other sinks that fail."""

import time

import psutil
import pytest

import k3train
from k3train.launch.supervisor import sidecars
from k3train.launch.supervisor.sidecars import Sidecars
from k3train.oncall import ui
from k3train.rundir.events import SinkFailed
from tests.support.commands import events, k3, submission, training
from tests.support.faults import all_gone
from tests.support.services import wait_for
from tests.support.sinks import RECORDING, REPOSITORY, recorded, sinks_setting, tensorboard_chart
from tests.support.written_runs import FakeRun


def assert_tensorboard_has_the_losses(run, steps):
    (folder,) = (run / "tensorboard").iterdir()
    losses = [(record["step"], pytest.approx(record["loss"])) for record in k3train.Run(run).metrics()]
    assert tensorboard_chart(folder, "loss/train") == losses and len(losses) == steps


def test_a_hung_sink_holds_up_neither_another_sink_nor_the_exit(tmp_path, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    hung = tmp_path / "hung.jsonl"
    healthy = tmp_path / "healthy.jsonl"
    sinks = (RECORDING, {"file": hung, "fault": "hang", "fault_step": 2}), (RECORDING, {"file": healthy})
    fake = FakeRun(tmp_path / "run", "mlflow.enabled=false", sinks_setting(*sinks)).start().steps(1, 3)
    supervised = Sidecars(fake.config, submitted=False)
    supervised.start(1)
    marker = hung.with_suffix(".failed")
    worker = psutil.Process(int(wait_for(lambda: marker.exists() and marker.read_text(), "the hang")))
    wait_for(lambda: len(recorded(healthy)) == 3, "the other sink")
    fake.steps(4, 4).end("requeued")
    reports = []
    began = time.monotonic()
    assert supervised.end(1, "requeued", reports.append)
    assert time.monotonic() - began < 2 * sidecars._SINK_TIMEOUTS["requeued"]
    assert [(type(event), event.sink) for event in reports] == [(SinkFailed, "tests.support.sinks.RecordingSink")]
    all_gone([worker])

    fake.start().steps(4, 5).end("finished")
    assert Sidecars(fake.config, submitted=False).end(2, "finished", reports.append)
    assert [[row["step"] for row in recorded(file)] for file in (hung, healthy)] == [[1, 2, 3, 4, 5]] * 2


def test_k3_train_and_resume_feed_a_sink_beside_one_that_crashes(text_data, tmp_path):
    run = tmp_path / "run"
    options = {"file": tmp_path / "sink.jsonl", "fault": "crash", "fault_step": 2, "always": True, "token": "s3cr3t"}
    sinks = sinks_setting("tensorboard", (RECORDING, options))
    output = k3(*training(run, text_data, "train.steps=3", sinks), cwd=REPOSITORY).stdout
    assert "warning: the metric sink tests.support.sinks.RecordingSink is behind" in output
    assert len(events(run, "sink_failed")) == 1
    output += k3("resume", run, "train.steps=5", cwd=REPOSITORY).stdout
    assert_tensorboard_has_the_losses(run, 5)
    public = [file for file in run.rglob("*") if file.is_file() and not file.name.startswith("private-")]
    assert "s3cr3t" not in output and not [file for file in public if b"s3cr3t" in file.read_bytes()]


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
def test_a_submitted_job_feeds_its_sinks(cluster, text_data, tmp_path):
    run = tmp_path / "run"
    k3(*submission(run, text_data, "train.steps=3", "mlflow.enabled=false", "monitoring.sinks=tensorboard"))
    wait_for(cluster.is_empty, "the job's end", seconds=300)
    assert_tensorboard_has_the_losses(run, 3)


def test_k3_sync_fills_the_sink_of_a_finished_run_for_its_owner_only(tmp_path, monkeypatch):
    file = tmp_path / "sink.jsonl"
    fake = FakeRun(tmp_path / "run", sinks_setting((RECORDING, {"file": file})))
    fake.start().steps(1, 3).end("finished")
    with monkeypatch.context() as patch:
        patch.setattr("os.getuid", lambda: 54321)
        ui.fill_sinks(fake.run)
    assert not file.exists()
    k3("sync", fake.run, cwd=REPOSITORY)
    assert [row["step"] for row in recorded(file)] == [1, 2, 3]
