"""A branch's link to its parent, and an export's entry in the model registry, on real MLflow servers."""

import json
import shutil
from pathlib import Path

import pytest

from k3train.checkpoint.store.export_record import RECORD_FILE, ExportRecord, TrainedOn
from k3train.monitoring.mlflow import artifacts
from k3train.monitoring.mlflow.client import connect
from k3train.monitoring.mlflow.sync import MlflowSync
from k3train.oncall import ui
from k3train.rundir import RunDir
from k3train.rundir.parent import Parent, write_parent
from k3train.storage import locate
from k3train.workflows.register import Registration
from tests.support.commands import k3, k3_json, refusal, training
from tests.support.mlflow_servers import older_server_is_slow, runs_of
from tests.support.written_runs import FakeRun

pytestmark = pytest.mark.xdist_group("slurm")  # That worker has the MLflow server.


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr(artifacts, "upload_report", lambda *_: None)


def branch_of(parent, folder, step, rollbacks):
    fake = FakeRun(folder, f"mlflow.experiment={parent.config.mlflow.experiment}").start().steps(step + 1, step + 2)
    names = parent.run.identity().id, str(parent.run), parent.config.run.name
    write_parent(fake.run, Parent(*names, step, rollbacks, parent.config.mlflow.experiment, "optim.lr: 1 -> 2"))
    return fake


def record_of(fake, step, rollbacks):
    made_by = fake.config.run.name, str(fake.run), fake.run.identity().id
    data = [TrainedOn("/corpus/web", "ab" * 8)]
    experiment = fake.config.mlflow.experiment
    return ExportRecord(*made_by, step, 99, "c0ffee", "c0de", None, "bfloat16", data, experiment, rollbacks)


@older_server_is_slow
def test_a_branch_is_nested_under_the_run_that_made_its_step_once_that_is_there(any_mlflow_server, tmp_path):
    parent = FakeRun(tmp_path / "a[1]").start().steps(1, 12).rollback(10).steps(11, 14)
    branch = branch_of(parent, tmp_path / "b", 12, 1)
    MlflowSync(branch.run, any_mlflow_server).sync()
    (alone,), _ = runs_of(any_mlflow_server, branch)
    assert alone.data.tags["k3.parent_step"] == "12" and "mlflow.parentRunId" not in alone.data.tags

    for fake in (parent, branch, branch):
        MlflowSync(fake.run, any_mlflow_server).sync()
    (_, second_course, linked), chart = runs_of(any_mlflow_server, branch)
    tags = linked.data.tags
    assert tags["mlflow.parentRunId"] == tags["k3.parent_run"] == second_course.info.run_id
    assert (linked.info.run_name, tags["k3.changes.from_parent"]) == ("b", "optim.lr: 1 -> 2")
    assert tags["mlflow.note.content"].count(r"A branch of [a\[1\]](") == 1
    assert [step for step, _ in chart(linked, "loss/train")] == [13, 14]


@older_server_is_slow
def test_an_export_is_registered_once_by_reference(any_mlflow_server, tmp_path):
    fake = FakeRun(tmp_path / "run", f"mlflow.uri={any_mlflow_server}").start().steps(1, 12).rollback(10).steps(11, 14)
    record = record_of(fake, 14, 1)
    name = f"k3 {tmp_path.name}"
    for out in ("first", "second"):
        record.write(locate(tmp_path / out))
    entries = [Registration(record, name, None).enter(str(tmp_path / out)) for out in ("first", "first", "second")]
    assert [(entry["version"], entry["is_new"]) for entry in entries] == [(1, True), (1, False), (2, True)]

    client = connect(any_mlflow_server)
    version = client.get_model_version(name, "1")
    assert version.run_id == runs_of(any_mlflow_server, fake)[0][1].info.run_id
    wanted = {
        "export": str(tmp_path / "first"),
        "step": "14",
        "commit": "c0ffee",
        "datasets": f"/corpus/web ({'ab' * 8})",
    }
    assert {key: version.tags[f"k3.{key}"] for key in wanted} == wanted
    reference = client.download_artifacts(version.run_id, version.source.partition("/artifacts/")[2], tmp_path)
    assert json.loads(Path(reference, "reference.json").read_text())["export"] == str(tmp_path / "first")


@pytest.mark.slow
def test_an_export_in_s3_whose_run_is_gone(any_mlflow_server, tmp_path, s3):
    fake = FakeRun(tmp_path / "run")
    record = record_of(fake, 14, 0)
    record.write(locate(s3))
    shutil.rmtree(fake.run.path)
    with pytest.raises(ValueError, match="Name that in --uri"):
        Registration(record, "gone", None)
    assert Registration(record, "gone", any_mlflow_server).enter(s3)["source"] == s3
    (run,), _ = runs_of(any_mlflow_server, fake)
    assert (run.info.run_name, run.data.tags["k3.id"]) == ("run", record.run_id)


def test_a_version_1_record_without_datasets_is_read():
    record = ExportRecord.read(locate(Path(__file__).parents[2] / "frozen/v1"))
    assert record.step > 0 and record.datasets == []


@pytest.mark.slow
def test_the_default_database_gets_a_branchs_parent_and_its_export(tmp_path, text_data):
    parent = tmp_path / "runs/first"
    branch = tmp_path / "anneals/second"
    k3(*training(parent, text_data, "train.steps=4", "checkpoint.every_steps=2"))
    k3("branch", parent, "--step=2", f"run.dir={branch}")
    export = ["checkpoint", "export", branch, "--out", tmp_path / "out"]
    assert "cannot name a registered model" in refusal(*export, "--register", "a/b")
    assert RECORD_FILE in refusal("checkpoint", "register", tmp_path / "out", "--name", "small")
    assert "registered it as version 1 of small" in k3(*export, "--register", "small").stdout
    assert not k3_json("checkpoint", "register", tmp_path / "out", "--name", "small")["is_new"]

    client = connect(ui.destination(RunDir(branch), None))
    version = client.get_model_version("small", "1")
    assert (version.source, version.tags["k3.step"]) == ((tmp_path / "out").as_uri(), "4")
    assert version.tags["k3.datasets"].startswith(f"{text_data} (")
    run = client.get_run(version.run_id)
    assert (run.info.run_name, client.get_run(run.data.tags["mlflow.parentRunId"]).info.run_name) == ("second", "first")
