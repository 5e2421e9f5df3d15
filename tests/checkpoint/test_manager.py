"""Saves and resumes through the real training loop, with kills, damaged files and a lost lease."""

import json
import os
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import k3train
from k3train.checkpoint import manager, shards
from k3train.checkpoint.reader import CheckpointReader, find_damage
from k3train.checkpoint.store import shard_copy
from k3train.checkpoint.store.tiers import DamagedCheckpoint, Tier, committed
from k3train.model.shard import TensorShard
from k3train.rundir import RunDir
from k3train.rundir.lease import attempt_folder
from k3train.storage import LocalPath, locate
from tests.support.commands import events, exact, k3, k3_json
from tests.support.faults import flip
from tests.support.training import differing, quick, run_loop, saved_tensors

SETTINGS = ["train.steps=4", "checkpoint.every_steps=1", "parallel.dp=2"]


@pytest.fixture(scope="module")
def unbroken(text_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    run_loop(quick(folder, text_data, *SETTINGS))
    return folder


def steps(run):
    return [checkpoint.step for checkpoint in committed(RunDir(run))]


def die_at(name, rank, module):
    """A power cut just as a file of step 3 would get its name."""
    replace = os.replace

    def dying(source, target):
        if str(target).endswith(f"step-00000003/{name}") and module.mesh.world.rank == rank:
            os._exit(9)
        replace(source, target)

    os.replace = dying


@pytest.mark.parametrize(
    ("name", "rank"),
    [("rank-00000.safetensors", 0), ("rank-00001.safetensors", 1), ("state.json", 0), ("manifest.json", 0)],
)
def test_a_kill_at_each_phase_of_a_save(name, rank, unbroken, text_data, tmp_path):
    config = quick(tmp_path, text_data, *SETTINGS, "checkpoint.keep=1")
    with pytest.raises(AssertionError):
        run_loop(config, prepare=partial(die_at, name, rank))
    assert steps(tmp_path)[-1] == 2 and Tier.shared(RunDir(tmp_path)).folders()[-1].step == 3
    assert run_loop(config) == 0
    assert [(e["step"], "never finished" in e["reason"]) for e in events(tmp_path, "checkpoint_skipped")] == [(3, True)]
    assert exact(k3train.Run(tmp_path).metrics()) == exact(k3train.Run(unbroken).metrics())
    assert differing(saved_tensors(tmp_path), saved_tensors(unbroken)) == []
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000004"]


DAMAGE = {
    "data": ("rank-00001.safetensors", flip(-9000)),
    "header": ("rank-00000.safetensors", flip(100)),
    "cut": ("rank-00001.safetensors", lambda file: os.truncate(file, 999)),
    "missing": ("rank-00001.safetensors", os.unlink),
    "state": ("state.json", flip(11)),
    "index": ("index.json", os.unlink),
    "manifest": ("manifest.json", lambda file: os.truncate(file, 50)),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_found_and_never_loaded(kind, unbroken, text_data, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    name, damage = DAMAGE[kind]
    damage(run / "checkpoints/step-00000004" / name)
    assert name in find_damage(Tier.shared(RunDir(run)).at(4))
    assert run_loop(quick(run, text_data, *SETTINGS)) == 0
    assert name in events(run, "checkpoint_skipped")[0]["reason"] and events(run, "resume")[0]["step"] == 3
    assert differing(saved_tensors(run), saved_tensors(unbroken)) == []
    assert (run / "checkpoints/damaged-00000004-attempt-2").is_dir()


def test_a_run_with_only_damaged_checkpoints_does_not_start_over(unbroken, text_data, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    for file in run.glob("checkpoints/*/rank-00001.safetensors"):
        flip(-9000)(file)
    assert "every checkpoint" in run_loop(quick(run, text_data, *SETTINGS))
    assert steps(run) == [row["step"] for row in k3_json("checkpoint", "list", run)] == [2, 3, 4]
    assert "step 2: damaged" in k3("checkpoint", "verify", run, status=1).stdout


def test_missing_state_and_newer_formats_are_errors(unbroken, tmp_path):
    checkpoint = Tier.shared(RunDir(shutil.copytree(unbroken, tmp_path / "run"))).at(4)
    with pytest.raises(ValueError, match=r"lacks optimizer/momentum/new"):
        CheckpointReader(checkpoint).fill({"optimizer/momentum/new": TensorShard.whole(torch.empty(2))})
    (checkpoint.folder / "manifest.json").write_json(checkpoint.manifest() | {"version": 2})
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        CheckpointReader(checkpoint)


def test_the_files_are_plain_safetensors_and_json(unbroken):
    folder = unbroken / "checkpoints/step-00000004"
    assert sorted(os.listdir(folder)) == [
        "index.json",
        "manifest.json",
        "rank-00000.safetensors",
        "rank-00001.safetensors",
        "state.json",
    ]
    halves = [load_file(folder / f"rank-0000{rank}.safetensors")["model/lm_head.weight"] for rank in range(2)]
    assert torch.equal(torch.cat(halves), saved_tensors(unbroken)["model/lm_head.weight"])
    index = json.loads((folder / "index.json").read_text())
    assert index["layouts"][index["tensors"]["model/lm_head.weight"]["layout"]] == [
        [0, 0, 0, 128, 64],
        [1, 128, 0, 128, 64],
    ]
    assert len(index["layouts"]) < len(index["tensors"]) / 4


def test_a_reader_checks_only_the_blocks_that_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_copy, "_BLOCK_BYTES", 3 * 16)
    tensor = torch.randn(10, 4)
    file = tmp_path / "shard"
    snapshot = shards.Snapshot({"x": tensor})
    snapshot.take({"x": tensor})
    entry = snapshot.seal()
    file.write_bytes(snapshot.bytes)
    shard = shards.ShardFile(locate(file), entry)
    flip(-1)(file)
    assert [(first, rows.tolist()) for first, rows in shard.blocks("x", 4, 7)] == [(3, tensor[3:9].tolist())]
    with pytest.raises(DamagedCheckpoint):
        shard.verify()


def forbid_planning(_):
    manager.gather_index = manager.SnapshotWriter = None


def lose_the_lease(module):
    """While the shards are being written."""
    create = LocalPath.create

    def taking_over(self):
        attempt_folder(RunDir(module.config.run.dir), 2).mkdir(exist_ok=True)
        return create(self)

    LocalPath.create = taking_over


def test_the_plan_is_made_once_and_only_the_holder_of_the_lease_commits(text_data, tmp_path):
    assert run_loop(quick(tmp_path / "a", text_data, *SETTINGS), prepare=forbid_planning) == 0
    config = quick(tmp_path / "b", text_data, "train.steps=1")
    assert "attempt 2 has taken it over" in run_loop(config, prepare=lose_the_lease)
    assert steps(tmp_path / "b") == []
