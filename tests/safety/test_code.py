"""A run on Slurm keeps the code that it began with, whoever resumes it."""

import shutil

import pytest

import k3train
from k3train import load_config
from k3train.checkpoint.store.pretrained import load_run_config
from k3train.launch.slurm.code_snapshot import _overrides
from k3train.monitoring.mlflow.client import connect
from k3train.monitoring.provenance import PACKAGE, code_digest, read_origin
from k3train.rundir import RunDir
from tests.support.commands import events, k3, submission
from tests.support.services import wait_for


@pytest.mark.slow
@pytest.mark.promise
@pytest.mark.xdist_group("slurm")
def test_a_colleagues_checkout_runs_only_when_it_is_asked_for(cluster, text_data, tmp_path):
    run = tmp_path / "run"
    checkout = tmp_path / "checkout"
    shutil.copytree(PACKAGE, checkout / "k3train")
    with open(checkout / "k3train/config/run.py", "r+") as schema:  # It has a setting that the run's code lacks.
        text = schema.read().replace("    seed: Count = 0\n", "    seed: Count = 0\n    colour: Count = 0\n")
        schema.seek(0)
        schema.write(text)
    colleague = {"env": {"PYTHONPATH": str(checkout)}, "cwd": tmp_path}

    def finish():
        assert k3train.Run(run).wait(200)["state"] == "finished"
        wait_for(cluster.is_empty, "the job to end")

    k3(
        *submission(
            run, text_data, "slurm.nodes=1", "train.steps=1", "resilience.preflight=false", "mlflow.enabled=false"
        )
    )
    finish()
    refused = k3("resume", run, "train.steps=2", "run.colour=1", status=2, **colleague).stderr
    assert "run.colour" in refused and "--new-code" in refused
    said = k3("resume", run, "train.steps=2", **colleague)
    assert "the run's own k3train" in said.stderr and "submitted job" in said.stdout
    finish()
    assert read_origin(RunDir(run), 2)["code"] == code_digest() and not events(run, "code_changed")

    k3("resume", run, "train.steps=3", "--new-code", **colleague)
    wait_for(lambda: events(run, "finished", step=3), "the third step")
    (change,) = events(run, "code_changed")
    assert (change["attempt"], change["earlier_code"]) == (3, code_digest()) and change["code"] != code_digest()
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    k3("sync", run, "--uri", uri, **colleague)
    client = connect(uri)
    (tracked,) = client.search_runs([client.get_experiment_by_name("k3train").experiment_id])
    tags = tracked.data.tags
    assert tags["k3.code"] == change["code"] and code_digest() in tags["k3.code_changes.attempt_3"]


@pytest.mark.parametrize(
    "changes",
    [
        ["optim.lr=1e-5", "checkpoint.every_minutes=null", "run.name=null or not: é \\${x}"],
        ["stages=[{steps: 4}, {steps: 2, seq_len: 8}]", "train.steps=5"],
        ["slurm.setup=['export A=${B}', \"echo 'c'\"]", "slurm.options.constraint=a&b", "slurm.time=12:00:00"],
    ],
)
def test_the_runs_own_code_is_handed_exactly_the_changes(changes, tmp_path):
    run = RunDir(tmp_path)
    run.create()
    run.save_config(load_config("tiny", [f"run.dir={run}"]))
    wanted = load_run_config(run, changes)
    assert load_run_config(run, _overrides(run.config(), wanted)) == wanted and _overrides(wanted, wanted) == []
