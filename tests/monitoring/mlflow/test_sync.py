"""MlflowSync against a real server: rollbacks, states, files, and faults of the network."""

import json

import pytest

from k3train.errors import K3Error
from k3train.monitoring.mlflow import artifacts
from k3train.monitoring.mlflow.client import connect
from k3train.monitoring.mlflow.sidecar import follow
from k3train.monitoring.mlflow.sync import MlflowSync
from k3train.monitoring.mlflow.url import mlflow_link
from k3train.oncall.ui import sync
from tests.support.commands import k3, k3_json
from tests.support.mlflow_servers import relay, runs_of
from tests.support.services import MLFLOW_PASSWORD, started_mlflow
from tests.support.written_runs import FakeRun

pytestmark = pytest.mark.xdist_group("slurm")  # That worker has the MLflow server.


@pytest.fixture
def no_report(monkeypatch):
    """Skips the report, which takes a second to draw. test_real_run.py covers it."""
    monkeypatch.setattr(artifacts, "upload_report", lambda *_: None)


@pytest.mark.parametrize("live", [True, False], ids=["as it goes", "afterwards"])
def test_a_rollback_starts_a_linked_run(mlflow_server, tmp_path, no_report, live):
    fake = FakeRun(tmp_path / "run").start().steps(1, 12).save(10).end("stopped")
    mlflow_sync = MlflowSync(fake.run, mlflow_server)
    for write_more in (
        lambda: fake.rollback(10, after=5),
        lambda: fake.start(after=5).steps(11, 14).fault("crash").start().steps(11, 15).save(15),
        lambda: fake.rollback(10, after=1, automatic=True).steps(11, 20).save(20).end("finished"),
    ):
        if live:
            mlflow_sync.sync()
        write_more()
    mlflow_sync.sync()
    MlflowSync(fake.run, mlflow_server).sync()

    runs, chart = runs_of(mlflow_server, fake)
    first, second, third = (run.info.run_id for run in runs)
    assert [run.info.status for run in runs] == ["KILLED", "KILLED", "FINISHED"]
    for branch, steps in enumerate([range(1, 13), range(11, 16), range(11, 21)]):
        assert chart(runs[branch], "loss/train") == [(step, branch + 1 / step) for step in steps]
        assert chart(runs[branch], "checkpoints/gigabytes") == [(10 + 5 * branch, 2)]
        assert runs[branch].data.params["optim.lr"] == "0.003" and runs[branch].inputs.dataset_inputs
    links = [
        [run.data.tags.get(key) for run in runs] for key in ("mlflow.parentRunId", "k3.rollback_of", "k3.continued_in")
    ]
    assert links == [[None, first, first], [None, first, second], [second, third, None]]
    assert runs[2].data.tags["k3.rollback_skip"] == "[11, 12]" and third in mlflow_link(fake.run)


def test_a_run_that_was_taken_over_on_a_later_branch_is_one_run(mlflow_server, tmp_path, no_report):
    fake = FakeRun(tmp_path / "run").start().steps(11, 12, branch=2).end("finished")
    MlflowSync(fake.run, mlflow_server).sync()
    (run,), chart = runs_of(mlflow_server, fake)
    assert len(chart(run, "loss/train")) == 2 and run.info.status == "FINISHED"


def test_the_state_follows_the_run(mlflow_server, tmp_path, no_report):
    fake = FakeRun(tmp_path / "run", ago=12)
    seen = []
    mlflow_sync = MlflowSync(fake.run, mlflow_server)
    for write_more in (
        lambda: fake.submit("1"),
        lambda: fake.start(job="1").steps(1, 1),
        lambda: fake.end("requeued"),
        lambda: fake.start(job="1", ready=0).lease("running", after=-60),  # No heartbeat for a minute.
        lambda: fake.start(job="1", ready=0).end("stopped", reason="k3 stop"),
        lambda: fake.submit("2"),
        lambda: fake.start(job="2", ready=0).end("finished"),
    ):
        write_more()
        mlflow_sync.sync()
        (run,), _ = runs_of(mlflow_server, fake)
        seen.append(run.info.status)
    assert seen == ["SCHEDULED", "RUNNING", "SCHEDULED", "FAILED", "KILLED", "SCHEDULED", "FINISHED"]
    assert run.data.tags["k3.slurm_job"] == "2" and "k3.reason" not in run.data.tags


def test_lost_answers_lose_and_double_nothing(mlflow_server, tmp_path, no_report):
    fake = FakeRun(tmp_path / "run").start().steps(1, 510).save(510).end("finished")
    reports = []
    for loss_at in range(2, 100):  # Each try gets one request further, or finishes.
        with relay(mlflow_server, loses=lambda count, at=loss_at: count >= at) as uri:
            if follow(fake.run, uri, lambda _: True, reports.append):
                break
    (run,), chart = runs_of(mlflow_server, fake)
    assert len(reports) > 5 and run.info.status == "FINISHED" and len(run.inputs.dataset_inputs) == 1
    assert chart(run, "loss/train") == [(step, 1 / step) for step in range(1, 511)]
    assert [step for step, _ in chart(run, "goodput/share")] == list(range(10, 511, 10))
    assert chart(run, "checkpoints/shared_seconds") == [(510, 3)]


def test_what_the_first_release_stored_is_continued(mlflow_server, tmp_path, no_report):
    fake = FakeRun(tmp_path / "run").start().steps(1, 10).save(10).end("stopped")
    client = connect(mlflow_server)
    cursor = {"offset": fake.run.metrics.size(), "events": 0, "branch": 0, "step": 10, "attempt": 1, "datasets": 1}
    cursor = json.dumps(cursor | {"attached": 0, "sampled": 0, "sampled_on": 0})
    tags = {"k3.id": fake.run.identity().id, "k3.created": "1", "k3.cursor": cursor}
    stored = client.create_run(client.create_experiment(fake.config.mlflow.experiment), tags=tags).info.run_id
    client.log_param(stored, "optim.lr", "0.003")
    for step in range(1, 11):
        for key in ("loss/train", "at_a_glance/loss"):
            client.log_metric(stored, key, 1 / step, 0, step)  # At another time, so that a resend would show.
    fake.start().steps(9, 20).end("finished")
    MlflowSync(fake.run, mlflow_server).sync()
    (run,), chart = runs_of(mlflow_server, fake)
    assert run.info.run_id == stored and chart(run, "loss/train") == [(step, 1 / step) for step in range(1, 21)]
    assert [len(chart(run, key)) for key in ("goodput/share", "checkpoints/gigabytes", "at_a_glance/loss")] == [
        2,
        1,
        20,
    ]


def test_a_trace_is_sent_and_no_file_from_outside_the_run(mlflow_server, tmp_path, no_report):
    fake = FakeRun(tmp_path / "run").start().steps(1, 2)
    folder = tmp_path / "run/profiles/step-2"
    folder.mkdir(parents=True)
    for file in (folder / "rank-0.json", tmp_path / "private"):
        file.write_text("{}")
    (folder / "link").symlink_to(tmp_path / "private")
    fake.event("profile", step=2, steps=1, files=["profiles/step-2/rank-0.json", "profiles/step-2/link", "../private"])
    mlflow_sync = sync(fake.run, mlflow_server)
    client = connect(mlflow_server)
    assert [file.path for file in client.list_artifacts(mlflow_sync.run_id, "profiles")] == ["profiles/step-2"]
    assert len(client.list_artifacts(mlflow_sync.run_id, "profiles/step-2")) == 1


def test_a_refused_host_name_comes_with_its_fix(mlflow_server, tmp_path):
    with relay(mlflow_server, host="login01:5000") as uri, pytest.raises(K3Error, match="--allowed-hosts"):
        sync(FakeRun(tmp_path / "run").run, uri)


@pytest.mark.slow
def test_a_server_with_passwords_and_a_host_name(tmp_path):
    password = MLFLOW_PASSWORD
    with (
        started_mlflow(tmp_path, "--allowed-hosts=login01:*,localhost:*", passwords=True) as server,
        relay(server, host="login01:5000") as uri,
    ):
        inside = uri.replace("://", f"://admin:{password}@")
        fake = FakeRun(tmp_path / "run", f"mlflow.uri={inside}").start().steps(1, 3).end("finished")
        assert "MLFLOW_TRACKING_PASSWORD" in k3("sync", fake.run, status=1).stderr
        wrong = k3("sync", fake.run, "--uri", inside.replace("long", "wrong"), status=1).stderr
        assert "MLFLOW_TRACKING_PASSWORD" in wrong and "s3cr3t" not in wrong
        for given in (
            {"MLFLOW_TRACKING_URI": inside},
            {"MLFLOW_TRACKING_USERNAME": "admin", "MLFLOW_TRACKING_PASSWORD": password},
        ):
            assert k3_json("sync", fake.run, env=given)["mlflow_url"] == mlflow_link(fake.run)
    assert len(list((tmp_path / "artifacts").rglob("report.html"))) == 1
    kept = [*fake.run.path.rglob("*"), *(tmp_path / "artifacts").rglob("*"), tmp_path / "mlflow.db"]
    assert not [file for file in kept if file.is_file() and b"s3cr3t" in file.read_bytes()]
