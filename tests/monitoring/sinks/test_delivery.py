"""What a sink receives across restarts, rollbacks and its own failures."""

import json
import math
import shutil
from pathlib import Path

import pytest

from k3train import load_config
from k3train.monitoring.sinks import delivery, sidecar, worker
from k3train.monitoring.sinks.delivery import SinkDelivery
from k3train.monitoring.sinks.registry import configured_sinks
from k3train.monitoring.sinks.sidecar import follow, sync_sinks
from k3train.rundir import RunDir
from tests.support.sinks import RECORDING, REPOSITORY, recorded, sinks_setting, tensorboard_chart
from tests.support.training import pass_for_the_original
from tests.support.written_runs import FakeRun

FROZEN = Path(__file__).parents[2] / "frozen" / "v1"
SECRET = "s3cr3t-token"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(REPOSITORY)  # The worker imports the sink's class from there.
    monkeypatch.setattr(sidecar, "_POLL_SECONDS", 0.01)
    return tmp_path / "sink.jsonl"


def with_sink(file, name=RECORDING, **options):
    return FakeRun(file.with_name("run"), sinks_setting((name, {"file": file, **options})))


def delivery_of(fake):
    config = fake.run.config()
    return SinkDelivery(fake.run, config, configured_sinks(config)[0])


def steps_in(file):
    return [row["step"] for row in recorded(file)]


def test_each_step_arrives_once_across_restarts_and_rollbacks(file):
    fake = with_sink(file, token=SECRET).start().steps(1, 12)
    assert sync_sinks(fake.run) == {}
    fake.fault("crash").start().steps(11, 12, loss=99.0).steps(13, 14, z_loss=math.inf)
    fake.rollback(10).steps(11, 12)
    live = delivery_of(fake)
    live.deliver(close=False)
    fake.steps(13, 13).end("finished")
    live.deliver(close=True)
    assert sync_sinks(fake.run) == {}

    rows = recorded(file)
    expected = [(0, step) for step in range(1, 15)] + [(1, step) for step in range(11, 14)]
    assert [(row["branch"], row["step"]) for row in rows] == expected
    assert [row["metrics"]["loss/train"] for row in rows] == [branch + 1 / step for branch, step in expected]
    assert [row["step"] for row in rows if math.isnan(row["metrics"].get("custom/z_loss", 0))] == [13, 14]
    assert {row["step"]: row["metrics"]["goodput/share"] for row in rows if "goodput/share" in row["metrics"]} == {
        10: 0.6667
    }
    assert rows[0]["id"] == fake.run.identity().id and rows[0]["config"]["optim"]["lr"] == 0.003
    assert SECRET not in file.read_text()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("raise", "log() failed: ConnectionError: the server refused <monitoring.sinks.0.options.token>"),
        ("crash", "its process ended with status -9 in log()"),
        ("hang", "log() did not return within 8 s"),
    ],
)
def test_a_failure_is_reported_without_the_options_and_loses_no_step(fault, reason, file, monkeypatch, capfd):
    monkeypatch.setattr(worker, "CALL_TIMEOUT_SECONDS", 8 if fault == "hang" else 120)
    fake = with_sink(file, fault=fault, fault_step=4, token=SECRET).start().steps(1, 6)
    reports = []
    assert follow(delivery_of(fake), lambda _: len(steps_in(file)) >= 6, reports.append)
    assert steps_in(file) == [1, 2, 3, 4, 5, 6]
    assert len(reports) == 1 and reports[0].startswith(reason)
    output = capfd.readouterr().err
    assert "logging in with <monitoring.sinks.0.options.token>" in output and SECRET not in output + reports[0]


def test_a_sink_that_keeps_failing_backs_off_and_is_given_up_at_the_end(file):
    fake = with_sink(file, fault="raise", fault_step=3, always=True).start().steps(1, 4)
    delays = []
    reports = []
    assert not follow(delivery_of(fake), lambda delay: delays.append(delay) or len(delays) == 3, reports.append)
    assert (delays, len(reports), steps_in(file)) == ([0, 0.02, 0.04], 1, [1, 2])


def test_a_sink_that_stores_on_close_gets_everything_again_after_a_crash(file, monkeypatch):
    monkeypatch.setattr(delivery, "_FLUSH_SECONDS", 0)
    fake = with_sink(file, "tests.support.sinks:UploadingSink", fault="crash", fault_step=3).start().steps(1, 4)
    assert list(sync_sinks(fake.run)) == ["tests.support.sinks.UploadingSink"]
    assert sync_sinks(fake.run) == {}
    assert steps_in(file) == [1, 2, 3, 4]


def test_other_options_and_a_damaged_cursor_start_from_the_first_step(file):
    fake = with_sink(file).start().steps(1, 2)
    sync_sinks(fake.run)
    other = file.with_name("other.jsonl")
    fake.run.save_config(load_config("tiny", [f"run.dir={fake.run}", sinks_setting((RECORDING, {"file": other}))]))
    sync_sinks(fake.run)
    (fake.run.path / "sinks/tests.support.sinks.RecordingSink.json").write_text('{"version": 1, "off')
    sync_sinks(fake.run)
    assert (steps_in(file), steps_in(other)) == ([1, 2], [1, 2, 1, 2])


def test_a_log_that_a_power_cut_shortened_is_followed_on(file):
    fake = with_sink(file).start().steps(1, 9)
    sync_sinks(fake.run)
    fake.run.metrics.path.write_text("")
    fake.start().steps(8, 10)
    sync_sinks(fake.run)
    assert steps_in(file) == list(range(1, 11))


def test_a_cursor_of_version_1_is_continued(tmp_path):
    for sample in ("run", "monitoring"):
        shutil.copytree(FROZEN / sample, tmp_path, dirs_exist_ok=True)
    pass_for_the_original(tmp_path)
    run = RunDir(tmp_path)
    run.save_config(load_config("tiny", [f"run.dir={run}", "monitoring.sinks=tensorboard"]))
    assert sync_sinks(run) == {}

    (folder,) = (tmp_path / "tensorboard").iterdir()
    assert [step for step, _ in tensorboard_chart(folder, "loss/train")] == [2]
    frozen = json.loads((FROZEN / "monitoring/sinks/tensorboard.json").read_text())
    stored = json.loads((tmp_path / "sinks/tensorboard.json").read_text())
    assert stored == frozen | {"offset": run.metrics.size(), "step": 2}
