"""k3 branch on a real Slurm cluster."""

import shutil

import pytest

from k3train import Run
from k3train.monitoring.provenance import PACKAGE, read_origin
from k3train.rundir import RunDir
from tests.support.commands import exact, k3, k3_json, refusal, submission
from tests.support.jobs import OVER_THE_FABRIC
from tests.support.services import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]


def test_a_branch_of_a_job_is_a_job_that_runs_the_parents_code(cluster, tmp_path, text_data):
    parent = tmp_path / "parent"
    new = tmp_path / "new"
    settings = ["train.steps=4", "checkpoint.every_steps=2", "mlflow.enabled=false"]
    k3(*submission(parent, text_data, *settings), env=OVER_THE_FABRIC)
    assert Run(parent).wait(200)["state"] == "finished"
    expected = exact(Run(parent).metrics()[2:])
    code = read_origin(RunDir(parent), 1)["code"]

    command = ["branch", parent, "--step=2", f"run.dir={new}"]
    assert "Slurm refused" in refusal(*command, "slurm.options.constraint=none", f"checkpoint.remote={tmp_path}/remote")
    assert not new.exists() and not list(tmp_path.glob("remote/*"))

    shutil.copytree(PACKAGE, tmp_path / "checkout/k3train")
    (tmp_path / "checkout/k3train/edited.py").touch()
    edited = {"env": OVER_THE_FABRIC | {"PYTHONPATH": str(tmp_path / "checkout")}, "cwd": tmp_path}
    assert f"{new}/code/{code}" in k3(*command, "--dry-run", **edited).stdout and not new.exists()
    at_the_end = k3("branch", parent, f"run.dir={new}", "train.steps=6", "--dry-run", **edited)
    assert f"{new}/code/{code}" in at_the_end.stdout
    said = k3(*command, "slurm.options.hold=true", **edited)
    assert "submitted job" in said.stdout and "the run's own k3train" in said.stderr
    shutil.rmtree(parent)
    queued = k3_json("status", new)
    assert (queued["state"], queued["step"], cluster.field(queued["job_id"], "JobName")) == ("queued", 2, "new")
    cluster("scontrol", "release", queued["job_id"])
    assert Run(new).wait(200)["state"] == "finished"
    wait_for(cluster.is_empty, "the jobs to end")
    assert exact(Run(new).metrics()) == expected and read_origin(RunDir(new), 1)["code"] == code
