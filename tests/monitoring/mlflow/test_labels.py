"""Tags, notes and groups, from the config to a real MLflow server."""

import pytest

from k3train import load_config
from k3train.config.loader import load_saved
from k3train.monitoring.mlflow import artifacts
from k3train.monitoring.mlflow.client import connect
from k3train.monitoring.mlflow.sync import MlflowSync
from tests.support.mlflow_servers import older_server_is_slow, runs_of
from tests.support.written_runs import FakeRun

pytestmark = pytest.mark.xdist_group("slurm")  # That worker has the MLflow server.
NOTE = "mlflow.note.content"


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr(artifacts, "upload_report", lambda *_: None)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("mlflow.tags.k3.id=1", "reserved"),
        ("mlflow.tags.a%b=1", "cannot have the name 'a%b'"),
        ("mlflow.tags={a: x, 2024: y}", "cannot be a number"),
        ("mlflow.tags=[a,b]", "as in mlflow.tags.team=pretraining"),
        (f"mlflow.tags.a={'x' * 4001}", "4,001 characters in a"),
        ("mlflow.notes=a\x1bb", "printable"),
    ],
    ids=["reserved", "name", "number", "list", "long", "control"],
)
def test_what_mlflow_would_refuse_is_refused_at_once(override, message):
    with pytest.raises(ValueError, match=message):
        load_config("tiny", [override])


@older_server_is_slow
def test_tags_and_notes_follow_the_config_and_leave_what_people_added(any_mlflow_server, tmp_path):
    settings = ["mlflow.tags={team: core, data.mix: '007', old: yes}", r'mlflow.notes="First\n\n*try*"']
    fake = FakeRun(tmp_path / "run", *settings).start().steps(1, 12).rollback(10).steps(11, 12)
    mlflow_sync = MlflowSync(fake.run, any_mlflow_server)
    mlflow_sync.sync()
    runs, _ = runs_of(any_mlflow_server, fake)
    for run in runs:
        assert run.data.tags.items() >= {"team": "core", "data.mix": "007", "old": "yes"}.items()
        assert run.data.tags[NOTE].startswith("First\n\n*try*\n\n")

    client = connect(any_mlflow_server)
    client.set_tag(runs[1].info.run_id, NOTE, f"{runs[1].data.tags[NOTE]}\n\nLooks good.")
    client.set_tag(runs[1].info.run_id, "seen", "yes")
    fake.run.save_config(load_saved(fake.run.config_file, ["mlflow.tags.old=null", "mlflow.notes=Second"]))
    mlflow_sync.sync()
    tags = runs_of(any_mlflow_server, fake)[0][1].data.tags
    assert "old" not in tags and tags["seen"] == "yes" and tags["team"] == "core"
    assert tags[NOTE].startswith("Second\n\nA rollback to step 10") and tags[NOTE].endswith("Looks good.")


def test_the_runs_of_a_group_are_nested_under_one(mlflow_server, tmp_path):
    fakes = [FakeRun(tmp_path / name, "mlflow.group=it's a sweep") for name in "ab"]
    for fake in fakes:
        MlflowSync(fake.run, mlflow_server).sync()
    (a, b, group), _ = runs_of(mlflow_server, fakes[0])
    assert (group.info.run_name, group.info.status) == ("it's a sweep", "FINISHED")
    assert a.data.tags["mlflow.parentRunId"] == b.data.tags["mlflow.parentRunId"] == group.info.run_id

    fakes[0].run.save_config(load_saved(fakes[0].run.config_file, ["mlflow.group=null"]))
    MlflowSync(fakes[0].run, mlflow_server).sync()
    assert "mlflow.parentRunId" not in runs_of(mlflow_server, fakes[0])[0][0].data.tags
