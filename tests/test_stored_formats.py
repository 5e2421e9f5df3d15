"""What a release has stored must open in every later one. These samples are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

import k3train
from k3train.checkpoint.reader import find_damage
from k3train.checkpoint.store.holds import holders
from k3train.checkpoint.store.pretrained import load_run_config
from k3train.checkpoint.store.remote_owner import Owner
from k3train.checkpoint.store.tiers import Tier, committed
from k3train.config.loader import from_dict
from k3train.config.serialize import as_dict, changes_since
from k3train.data.dataset import Dataset
from k3train.rundir import RunDir
from k3train.rundir.anomalies import open_anomalies, published_anomalies
from k3train.rundir.experiment import Intent
from k3train.rundir.rollbacks import pending_rollback
from k3train.storage import locate
from tests.support.commands import events
from tests.support.training import adopt, pass_for_the_original, start

SAMPLE = Path(__file__).parent / "frozen" / "v1"


def test_a_version_1_dataset():
    dataset = Dataset(locate(SAMPLE / "dataset"))
    dataset.verify()
    assert dataset.manifest.documents == 40
    assert [item.grid for _, item in dataset.items(0, dataset.manifest.tokens)] == [(1, 2, 2)] * 4


def test_a_version_1_run_goes_on_as_it_did_then(tmp_path):
    """Two ranks saved it, after two training phases. Its next steps cross the end of an epoch."""
    run = RunDir.open(shutil.copytree(SAMPLE / "run", tmp_path / "run"))
    assert k3train.Run(run.path).status()["state"] == "finished" and find_damage(committed(run)[-1]) is None
    config = load_run_config(run, [f"data.sources=[{SAMPLE / 'dataset'}]", "train.steps=8", "parallel.dp=1"])
    assert start(config, Intent.RESUME) == 0
    lines = k3train.Run(run.path).metrics()
    expected = json.loads((SAMPLE / "continued.json").read_text())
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


def test_version_1_records_of_anomalies_holds_copies_and_owners(tmp_path):
    run = RunDir(shutil.copytree(SAMPLE / "safety/run", tmp_path / "run"))
    pass_for_the_original(run.path)
    original = run.identity().copied_from
    assert (original.dir, original.remote, original.attempts) == ("/srv/sample/original", "s3://sample/original", 2)
    remote = locate(SAMPLE / "safety/remote")
    for found in (open_anomalies(run), published_anomalies(remote)):
        assert [(anomaly.cause, anomaly.step, anomaly.sound_step) for anomaly in found] == [("corruption", 7, 5)]
    (run.path / "released.json").unlink()
    assert [anomaly.cause for anomaly in open_anomalies(run)] == ["corruption", "divergence"]
    assert holders(Tier.shared(run).at(4)) == ["/srv/sample/child"]
    owner = Owner.read(remote)
    assert owner.attempt == 3 and owner.is_run(run)
    shutil.rmtree(run.path / "attempts/0003")
    assert not owner.is_run(run)


def test_a_version_1_request_for_a_rollback_waits_for_the_next_start():
    assert pending_rollback(RunDir(SAMPLE / "safety/run")).to == 4
