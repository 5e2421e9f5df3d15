"""Goodput and the report, on runs whose times are known exactly."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from k3train.cli.render.report import as_text
from k3train.monitoring.history import RunHistory
from k3train.monitoring.report.html import as_html
from tests.support.commands import refusal
from tests.support.reports import report
from tests.support.written_runs import HOSTILE, FakeRun

FROZEN = Path(__file__).parents[2] / "frozen" / "v1"


def spent(fake):
    """Returns the seconds of each category that took any time."""
    found = report(fake.run).summary()
    others = {category: found[f"{category}_seconds"] for category in ("training", "stopped", "unexplained")}
    return {
        category: round(seconds, 2)
        for category, seconds in (found["lost_seconds"] | others).items()
        if abs(seconds) > 0.005
    }


def test_each_second_of_a_job_goes_to_its_cause(tmp_path):
    fake = FakeRun(tmp_path).submit("7").start(after=100, job="7")
    fake.steps(1, 1, seconds=32).steps(2, 10).save(10).steps(11, 14, after=3).fault("hang", after=600)
    fake.start(after=1, job="7").steps(11, 20).steps(21, 21, after=4, val_loss=1.0).steps(22, 23, after=0.25)
    fake.steps(24, 24, seconds=42).save(24, after=5).end("requeued", after=1)
    fake.start(after=200, job="7").steps(25, 30).fault("crash", after=1.5, action="fail").end("failed")
    fake.submit("8", after=1000).start(after=50, job="8").steps(25, 40).save(40, after=5).end("stopped")
    fake.submit("9", after=5000).start(after=25, job="9").steps(41, 50).save(50, after=5).end("finished")
    assert spent(fake) == {
        "training": 100,
        "queue": 375,
        "startup": 81,
        "save": 18,
        "replay": 20,
        "hang": 600,
        "crash": 1.5,
        "down": 1000,
        "slow_steps": 40,
        "validation": 4,
        "overhead": 0.25,
        "shutdown": 1,
        "stopped": 5000,
    }
    found = report(fake.run).summary()
    assert found["wall_seconds"] == pytest.approx(7240.75) and found["goodput"] == pytest.approx(100 / 2240.75)
    costs = [
        (incident["class"], round(incident["lost_seconds"], 1)) for incident in found["incidents"] if incident["class"]
    ]
    assert costs == [("hang", 600 + 11 + 8), ("crash", 1.5 + 1000 + 50 + 10 + 12)]


@pytest.mark.parametrize(("seconds", "after", "training"), [(600, 0, 12), (2, 600, 14)])
def test_a_hang_is_one_even_if_the_rank_wakes_before_its_end(seconds, after, training, tmp_path):
    fake = FakeRun(tmp_path).start().steps(1, 6).steps(7, 7, seconds, after).fault("hang", after=1)
    assert spent(fake) == {"training": training, "startup": 10, "hang": 601}


def test_a_rollback_loses_the_steps_that_it_undid(tmp_path):
    fake = FakeRun(tmp_path).start().steps(1, 20).end("stopped").rollback(15, after=60)
    fake.start(after=40).steps(16, 18).rollback(12, automatic=True).steps(13, 25, after=7).end("finished")
    assert spent(fake) == {"training": 50, "rollback": 16 + 6 + 7, "startup": 20, "stopped": 100}
    found = report(fake.run)
    assert found.curve("loss", 100).steps.tolist() == list(range(1, 26)) and found.summary()["loss"] == 2 + 1 / 25
    assert [curve.steps.tolist() for curve in found.undone_curves(100)] == [list(range(13, 21)), [16, 17, 18]]


def test_a_killed_launcher_ends_at_its_last_heartbeat(tmp_path):
    fake = FakeRun(tmp_path).start().steps(1, 5).lease("running", after=1)
    assert spent(fake) == {"training": 10, "startup": 10, "crash": 1}
    assert [incident["kind"] for incident in report(fake.run).incidents] == ["killed"]
    fake.start(after=300).steps(1, 6).end("finished")
    assert spent(fake) == {"training": 12, "startup": 20, "crash": 1, "down": 300, "replay": 10}


def test_a_run_that_waits_starts_or_hangs_is_counted_up_to_now(tmp_path):
    fake = FakeRun(tmp_path, ago=1000).submit("7")
    assert spent(fake) == {"queue": pytest.approx(time.time() - fake.now, abs=2)}
    assert "Goodput 0.0%" in as_text(report(fake.run), 80, unicode=True) and "queue" in as_html(report(fake.run))
    began = fake.start(after=100, job="7", ready=None).now
    fake.lease("running", after=time.time() - began).now = began
    assert spent(fake) == {"queue": 100, "startup": pytest.approx(time.time() - began, abs=2)}
    fake.event("ready", 10).steps(1, 5)
    hung = pytest.approx(time.time() - fake.now, abs=2)
    assert spent(fake) == {"queue": 100, "startup": 10, "training": 10, "hang": hung}


def test_records_that_disagree_are_shown_and_given_to_no_cause(tmp_path):
    fake = FakeRun(tmp_path).start().steps(1, 5).steps(6, 30, after=-9).end("finished")
    assert spent(fake) == {"training": 60, "startup": 10, "unexplained": -9}
    assert "check the nodes' clocks" in as_text(report(fake.run), 120, unicode=True)


def test_damaged_and_torn_lines_harm_nothing(tmp_path):
    fake = FakeRun(tmp_path).start().steps(1, 2)
    history = RunHistory(fake.run).update()
    for log in (fake.run.metrics, fake.run.events):
        with open(log.path, "ab") as stream:
            stream.write(b'\0\0\0\n[1]\n{"step": "x", "kind": 3}\n')
    fake.steps(3, 4, loss=None, grad_norm="big").event("from_a_later_release").event("node_excluded").end("finished")
    with open(fake.run.metrics.path, "ab") as stream:
        stream.write(b'{"attempt": 1, "step": 5, "time": 1')
    assert history.update().columns["step"].tolist() == [1, 2, 3, 4]
    assert spent(fake) == {"training": 8, "startup": 10}
    json.dumps(report(fake.run).summary(), allow_nan=False)


def test_a_spike_of_one_step_shows_in_a_long_run(tmp_path):
    fake = FakeRun(tmp_path).start().steps(1, 2000).steps(2001, 2001, loss=99.0).steps(2002, 4000).end("finished")
    curve = report(fake.run).curve("loss", 50)
    assert len(curve.steps) == 50 and curve.high.max() == 99
    assert "       99 |" in as_text(report(fake.run), 80, unicode=False)


def test_text_stays_text_in_the_terminal(tmp_path):
    fake = (
        FakeRun(tmp_path)
        .start()
        .steps(1, 5)
        .fault("crash", reason=HOSTILE, action="fail")
        .end("failed", reason=HOSTILE)
    )
    text = as_text(report(fake.run), 120, unicode=True)
    assert all(line.isprintable() for line in text.split("\n")) and r"\x1b[2J\u202e" in text and "\nend" not in text


def test_a_released_run_is_reported_without_torch_and_without_a_write(tmp_path):
    run = shutil.copytree(FROZEN / "run", tmp_path / "run")
    before = {file: file.stat().st_mtime_ns for file in (run, *run.rglob("*"))}
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "k3train",
        "report",
        run,
        "--json",
        "--html",
        tmp_path / "a/r.html",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {"torch", "mlflow"} & set(done.stderr.split())
    assert {file: file.stat().st_mtime_ns for file in (run, *run.rglob("*"))} == before
    found = json.loads(done.stdout)
    assert (found["state"], found["step"], found["incidents"]) == ("finished", 2, [])
    assert found["wall_seconds"] == pytest.approx(7.2106, abs=1e-3) and abs(found["unexplained_seconds"]) < 1e-3
    assert found["goodput"] == pytest.approx((0.37245 + 0.30271) / 7.2106, abs=1e-4)
    assert (tmp_path / "a/r.html").read_text().count("data:image/svg+xml") == 2
    assert "would overwrite" in refusal("report", run, "--html", run / "metrics.jsonl")
