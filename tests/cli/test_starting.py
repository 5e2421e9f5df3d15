"""The Python API and the commands start a run in the same way, and give the same warnings."""

import shutil
import warnings

import pytest

import k3train
from k3train import api
from k3train.config import load_config
from k3train.rundir import RunDir
from k3train.rundir.jobs import record_job
from tests.support.commands import k3
from tests.support.oncall import invoke
from tests.support.services import ROOT


def test_python_gives_the_commands_warnings_and_points_at_its_caller(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # Without sbatch, both are refused after their warnings.
    settings = [f"run.dir={tmp_path}/run", "optim.decay_fraction=0.5", "optim.warmup_steps=100"]
    stderr = k3("submit", "tiny", *settings, status=2).stderr
    with warnings.catch_warnings(record=True, action="always") as caught, pytest.raises(ValueError, match="sbatch"):
        k3train.submit(k3train.load_config("tiny", settings))
    assert len(caught) == 2 and {warning.filename for warning in caught} == {__file__}
    assert [f"warning: {warning.message}" for warning in caught] == stderr.splitlines()[:-1]


def test_neither_submits_a_finished_run_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    run = shutil.copytree(ROOT / "tests/frozen/v1/run", tmp_path / "run")
    assert k3("resume", run, "--slurm").stdout.startswith("it finished at step")
    with pytest.warns(UserWarning, match="finished at step"):
        k3train.Run(run).resume(slurm=True)


@pytest.mark.parametrize(("overrides", "checks_memory"), [([], False), (["train.steps=30"], True)])
def test_neither_checks_the_memory_of_an_unchanged_job_again(overrides, checks_memory, tmp_path, monkeypatch):
    run = RunDir(tmp_path / "run")
    run.create()
    run.save_config(load_config("tiny", [f"run.dir={run}"]))
    record_job(run, "999999", 0)
    monkeypatch.setenv("PATH", "")
    checked = []
    monkeypatch.setattr("k3train.launch.memory_check.check_fit", lambda *_: checked.append(True) or [])
    assert "sbatch is not on the PATH" in invoke("resume", run, *overrides, may_refuse=True)
    with pytest.raises(ValueError, match="sbatch is not on the PATH"):
        k3train.Run(run.path).resume(overrides)
    assert len(checked) == (2 if checks_memory else 0)


@pytest.mark.parametrize(("mlflow", "hint"), [("true", "k3 ui"), ("false", "k3 report")])
def test_training_hints_at_mlflow_only_if_it_is_on(mlflow, hint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(api, "run_locally", lambda config, *_: api.Trained(config, stopped=False, is_rank_zero=True))
    assert invoke("train", "tiny", f"mlflow.enabled={mlflow}").endswith(f": {hint} runs/tiny\n")
