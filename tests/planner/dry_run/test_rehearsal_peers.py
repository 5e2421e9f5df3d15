"""A rehearsal counts the ranks that a rank exchanges with."""

import json

import pytest
import torch

from k3train.orchestrator.lm_module import LMTrainModule
from k3train.planner.dry_run.options import RehearsalFault
from tests.support.commands import k3
from tests.support.rehearsing import configured, rehearsed

SHORT = "model.num_hidden_layers=2 train.micro_batch=1"


def test_peers_are_those_of_muon_the_experts_and_the_pipeline():
    """Muon's matrices are whole on 136 replicas, so rank 0 has updates from its row of 8 and its column of 17."""
    layout = f"{SHORT} pp=2 dp=136 replicas=136 train.global_batch=136"
    found = rehearsed(configured(layout), pipeline_ranks=(0,))
    assert found["peers"] == 7 + 16 + 1
    assert "all_to_all" not in {one["kind"] for one in found["stages"][0]["traffic"]["optimizer"]["collectives"]}


def test_an_all_to_all_counts_its_whole_group():
    layout = f"{SHORT} dp=256 ep=32 model.num_experts=32 replicas=256 train.global_batch=256"
    expert_peers = set(range(32))
    muons_column = set(range(0, 256, 8))
    assert rehearsed(configured(layout))["peers"] == len(expert_peers | muons_column) - 1


def test_a_dispatch_has_one_peer_in_each_other_node():
    layout = f"{SHORT} dp=256 ep=256 ranks_per_node=8 model.num_experts=256 replicas=256 train.global_batch=256"
    assert rehearsed(configured(layout))["peers"] == 7 + 31


def reduce_a_transpose():
    LMTrainModule.train_step = lambda module: module.mesh.world.all_reduce(torch.zeros(2, 3).T)


def test_an_all_reduce_must_be_contiguous():
    with pytest.raises(RehearsalFault, match="allreduce takes only contiguous tensors"):
        rehearsed(configured(f"{SHORT} dp=2"), reduce_a_transpose)


@pytest.mark.slow
def test_the_command_warns_of_a_wide_all_to_all():
    layout = "parallel.dp=320 parallel.ep=320 model.num_experts=320 train.global_batch=320 train.eval_sequences=0"
    layout += " parallel.ranks_per_node=1"
    found = json.loads(k3("plan", "tiny", *f"{SHORT} {layout} --rehearse --json".split()).stdout)["rehearsal"]
    assert found["peers"] == 319
    assert any("Over 256 peers" in note for note in found["notes"])
