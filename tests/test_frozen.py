"""What a release has stored must open in every later one. These samples are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

import k3train
from k3train.checkpoint.reader import find_damage
from k3train.config.loader import from_dict
from k3train.config.saving import as_dict, changes_since
from k3train.data.dataset import Dataset
from k3train.rundir import RunDir
from k3train.rundir.checkpoints import committed
from k3train.rundir.experiment import Intent
from k3train.storage import locate
from tests.support.commands import events
from tests.support.training import adopt, start

SAMPLE = Path(__file__).parent / "frozen" / "v1"


def test_a_version_1_dataset():
    dataset = Dataset(locate(SAMPLE / "dataset"))
    dataset.verify()
    assert dataset.manifest.documents == 40
    assert [item.grid for _, item in dataset.items(0, dataset.manifest.tokens)] == [(1, 2, 2)] * 4


def test_a_version_1_run_goes_on_as_it_did_then(tmp_path):
    """Two ranks saved it, after two stages. Its next steps cross the end of an epoch."""
    run = RunDir.open(shutil.copytree(SAMPLE / "run", tmp_path / "run"))
    assert k3train.Run(run.path).status()["state"] == "finished" and find_damage(committed(run)[-1]) is None
    config = run.config([f"data.sources=[{SAMPLE / 'dataset'}]", "train.steps=8", "parallel.dp=1"])
    assert start(config, Intent.RESUME) == 0
    lines, expected = k3train.Run(run.path).metrics(), json.loads((SAMPLE / "continued.json").read_text())
    assert [line["batch_hash"] for line in lines] == [line["batch_hash"] for line in expected]
    assert [line["loss"] for line in lines] == pytest.approx([line["loss"] for line in expected], rel=1e-5)


def test_keys_that_are_newer_than_a_run_do_not_count_as_changed():
    saved = json.loads((SAMPLE / "run/attempts/0001/config.json").read_text())
    now = as_dict(from_dict(saved).replace(rl={"answers": 3}))
    assert "rl" not in saved and changes_since(saved, now) == {"rl.answers": [8, 3]}


def test_a_version_1_remote_folder_is_resumed_from(tmp_path):
    remote = shutil.copytree(SAMPLE / "remote", tmp_path / "remote")
    for name in ("checkpoints", "model-files"):
        shutil.copytree(SAMPLE / "run" / name, remote / name)
    assert (
        adopt(remote, tmp_path / "new", f"data.sources=[{SAMPLE / 'dataset'}]", "train.steps=3", "parallel.dp=1") == 0
    )
    assert [(event["step"], event["tier"]) for event in events(tmp_path / "new", "resume")] == [(2, "remote")]
    assert json.loads((remote / "owner.json").read_text())["dir"] == str(tmp_path / "new")
