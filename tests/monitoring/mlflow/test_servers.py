"""MlflowSync on older MLflow servers, behind proxies, and on Databricks."""

import math
import os

import pytest
from mlflow import MlflowClient

from k3train import load_config
from k3train.launch.supervisor.sidecars import check_mlflow_and_webhook
from k3train.monitoring.mlflow import artifacts
from k3train.monitoring.mlflow.client import connect
from k3train.monitoring.mlflow.run import MlflowRun
from k3train.monitoring.mlflow.sync import MlflowSync
from tests.support.mlflow_servers import relay, runs_of
from tests.support.written_runs import FakeRun

pytestmark = pytest.mark.xdist_group("slurm")  # That worker has the MLflow server.


def test_a_sync_that_dies_between_each_batch_and_its_cursor_is_continued(any_mlflow_server, tmp_path, monkeypatch):
    monkeypatch.setattr(artifacts, "upload_report", lambda *_: None)
    fake = FakeRun(tmp_path / "run", f"mlflow.experiment={tmp_path.name}").start().steps(1, 300)
    fake.steps(301, 302, loss=math.nan)
    saves = [*range(200, 260), *range(100, 160)]  # An older step can be saved later.
    for step in saves:
        fake.save(step, after=1)
    fake.end("finished")
    advance = MlflowSync._advance_cursor
    interrupted = set()

    def dying(mlflow_sync, **cursor):
        name = next(iter(cursor))
        if name not in interrupted:
            interrupted.add(name)
            raise KeyboardInterrupt
        advance(mlflow_sync, **cursor)

    monkeypatch.setattr(MlflowSync, "_advance_cursor", dying)
    for _ in ("attempt", "offset", "events"):
        with pytest.raises(KeyboardInterrupt):
            MlflowSync(fake.run, any_mlflow_server).sync()
    fake.save(50, after=1)
    MlflowSync(fake.run, any_mlflow_server).sync()
    (run,), chart = runs_of(any_mlflow_server, fake)
    assert chart(run, "loss/train")[:300] == [(step, 1 / step) for step in range(1, 301)]
    assert len(chart(run, "loss/train")) == 302 and run.info.status == "FINISHED"
    assert [step for step, _ in chart(run, "checkpoints/gigabytes")] == sorted([50, *saves])


def test_the_report_reaches_every_server(any_mlflow_server, tmp_path):
    fake = FakeRun(tmp_path / "run", f"mlflow.experiment={tmp_path.name}").start().steps(1, 3).end("finished")
    mlflow_sync = MlflowSync(fake.run, any_mlflow_server)
    mlflow_sync.sync()
    assert {"config.yaml", "report.html"} <= {
        file.path for file in connect(any_mlflow_server).list_artifacts(mlflow_sync.run_id)
    }


def test_parameters_that_were_cut_short_are_completed_and_no_others_added(mlflow_server, tmp_path):
    client = connect(mlflow_server)
    experiment = client.create_experiment(tmp_path.name)
    config = {f"key{number}": number for number in range(150)}
    first = MlflowRun(client, experiment, "id", "run", 0)
    first.log_parameters_once(dict(list(config.items())[:100]))  # MLflow sends them by the hundred.
    for offered in (config, {"new": 1} | config):
        MlflowRun(client, experiment, "id", "run", 0).log_parameters_once(offered)
    assert client.get_run(first.id).data.params == {key: str(value) for key, value in config.items()}


def test_a_file_that_a_proxy_refuses_holds_up_no_other(mlflow_server, tmp_path, monkeypatch):
    monkeypatch.setattr(artifacts, "upload_report", lambda *_: None)
    fake = FakeRun(tmp_path / "run").start().steps(1, 2)
    for step, size in ((1, 1 << 20), (2, 10)):
        (fake.run.path / f"profiles/step-{step}").mkdir(parents=True)
        (fake.run.path / f"profiles/step-{step}/rank-0.json").write_bytes(bytes(size))
        fake.event("profile", step=step, steps=1, files=[f"profiles/step-{step}/rank-0.json"])
    with relay(mlflow_server, largest=1 << 19) as uri:
        mlflow_sync = MlflowSync(fake.run, uri)
        mlflow_sync.sync()
        client = connect(uri)
        assert [file.path for file in client.list_artifacts(mlflow_sync.run_id, "profiles")] == ["profiles/step-2"]
        assert client.get_run(mlflow_sync.run_id).data.tags["k3.refused_artifact"] == "profiles/step-1/rank-0.json"


@pytest.mark.parametrize(("cancelled", "status"), [(True, "KILLED"), (False, "SCHEDULED")])
def test_a_job_that_slurm_is_ending_is_no_longer_running(cancelled, status, mlflow_server, tmp_path, monkeypatch):
    monkeypatch.setattr(artifacts, "upload_report", lambda *_: None)
    fake = FakeRun(tmp_path / "run", ago=12).submit("1").start(job="1").steps(1, 1).lease("running")
    fake.event("job_ending", cancelled=cancelled)
    mlflow_sync = MlflowSync(fake.run, mlflow_server)
    mlflow_sync.sync()
    assert connect(mlflow_server).get_run(mlflow_sync.run_id).info.status == status


def test_a_new_run_that_the_search_does_not_show_yet_is_used(mlflow_server, tmp_path, monkeypatch):
    client = connect(mlflow_server)
    monkeypatch.setattr(MlflowClient, "search_runs", lambda *_: [])
    mlflow_run = MlflowRun(client, client.create_experiment(tmp_path.name), "id", "run", 0)
    assert client.get_run(mlflow_run.id).data.tags["k3.id"] == "id"


def test_databricks_needs_a_path_for_a_name_and_has_pages_of_its_own(mlflow_server, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"mlflow.experiment=/Users/"):
        check_mlflow_and_webhook(load_config("tiny", ["mlflow.uri=databricks"]))
    check_mlflow_and_webhook(load_config("tiny", ["mlflow.uri=databricks", "mlflow.experiment=/Shared/k3"]))
    monkeypatch.setenv("DATABRICKS_HOST", "http://127.0.0.1:9/")
    monkeypatch.setenv("DATABRICKS_TOKEN", "test")
    monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")  # It would call the host.
    mlflow_sync = MlflowSync(FakeRun(tmp_path / "run").run, mlflow_server)
    assert (
        mlflow_sync.page("databricks")
        == f"http://127.0.0.1:9/ml/experiments/{mlflow_sync.experiment_id}/runs/{mlflow_sync.run_id}"
    )


def test_the_database_is_made_without_a_link_across_folders(tmp_path, monkeypatch):
    link = os.link

    def within_a_folder(source, target):
        assert os.path.dirname(source) == os.path.dirname(target)
        link(source, target)

    monkeypatch.setattr(os, "link", within_a_folder)
    connect(f"sqlite:///{tmp_path}/mlflow.db").create_experiment("first")
    assert [name for name in os.listdir(tmp_path) if "mlflow" in name] == ["mlflow.db"]
