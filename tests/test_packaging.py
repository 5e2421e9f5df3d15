"""What pip installs runs outside the checkout. Only k3train itself is installed afresh."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from k3train.monitoring.mlflow.client import connect
from tests.support.commands import QUICK
from tests.support.services import ROOT


def call(*command, **options):
    return subprocess.run([str(word) for word in command], check=True, capture_output=True, text=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_trains(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    copy = tmp_path / "copy"
    environment = tmp_path / "environment"
    work = tmp_path / "work"
    shutil.copytree(ROOT / "k3train", copy / "k3train", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    pip = [sys.executable, "-m", "pip"]
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, copy)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", "a"],
        ):
            call("git", *arguments, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    call(sys.executable, "-m", "venv", "--without-pip", environment)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    call(
        environment / "bin/python",
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        requirement,
    )

    work.mkdir()
    assert str(packages) in call(environment / "bin/python", "-c", "import k3train; print(k3train.__file__)", cwd=work)
    tracking = "true" if source == "wheel" else "false"
    assert "finished at step 2" in call(
        environment / "bin/k3", "train", "tiny", *QUICK, "train.steps=2", f"mlflow.enabled={tracking}", cwd=work
    )
    if source == "wheel":
        client = connect(f"sqlite:///{work}/runs/mlflow.db")
        (tracked,) = client.search_runs([client.get_experiment_by_name("k3train").experiment_id])
        assert {
            "loss/train",
            "optimizer/grad_norm",
            "optimizer/lr",
            "speed/tokens_per_second",
        } < tracked.data.metrics.keys()
        assert os.listdir(work) == ["runs"]
