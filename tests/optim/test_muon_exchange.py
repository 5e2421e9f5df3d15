"""Muon's messages go through relays, so that a rank has few peers. The update is the same."""

import itertools
import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from k3train import load_config
from k3train.config.optim import OptimConfig
from k3train.config.parallel_checks import fit_to_ranks, world_size
from k3train.config.parameters import parameter_specs
from k3train.model.shard import TensorShard
from k3train.optim import muon_plan
from k3train.optim.muon import Muon
from k3train.optim.muon_plan import plan_rounds
from k3train.optim.param_groups import param_groups
from k3train.parallel import rank_grid
from k3train.parallel.group import Group
from k3train.parallel.mesh import Mesh
from k3train.parallel.rank_grid import RankGrid
from k3train.parallel.sharding import placements_of, slices_of
from k3train.parallel.state_offload import StateOffload
from k3train.planner.activation_model.muon import relayed_bytes, travelling_values
from k3train.planner.activation_model.weights import units_of, value_bytes
from tests.support.ranks import assemble, on_ranks, snapshot

CPU = torch.device("cpu")
RANKS = 8
# Each weight's shape, the rows of Muon's blocks, and the parts into which its rows and its columns are divided.
WEIGHTS = {
    "whole": SimpleNamespace(shape=(29, 24), rows=(29,), parts=(8, 1)),
    "heads": SimpleNamespace(shape=(72, 16), rows=(16, 8), parts=(8, 1)),
    "columns": SimpleNamespace(shape=(16, 40), rows=(16,), parts=(4, 2)),
    "replicated": SimpleNamespace(shape=(32, 48), rows=(32,), parts=(2, 1)),
    "short": SimpleNamespace(shape=(5, 16), rows=(5,), parts=(8, 1)),
}


def slice_of(weight, rank):
    row_parts, column_parts = weight.parts
    places = rank // column_parts % row_parts, rank % column_parts
    bounds = []
    for size, parts, place in zip(weight.shape, weight.parts, places, strict=True):
        each = -(-size // parts)
        bounds.append([min(size, place * each), min(size, (place + 1) * each)])
    return bounds


def two_steps(group, slices):
    """Runs two steps of Muon on the same random weights and gradients, however they are sharded."""
    generator = torch.Generator().manual_seed(0)

    def random_shards():
        shards = {}
        for name, weight in WEIGHTS.items():
            bounds = slices[name][group.rank].tolist()
            data = torch.randn(weight.shape, generator=generator)[tuple(slice(*ends) for ends in bounds)]
            shards[name] = TensorShard(data.clone(), weight.shape, tuple(start for start, _ in bounds))
        return shards

    weights = random_shards()
    rows = {name: weight.rows for name, weight in WEIGHTS.items()}
    on_device = StateOffload("device", CPU)
    muon = Muon(weights, slices, rows, group, OptimConfig(), torch.float32, on_device, on_device)
    for _ in range(2):
        muon.step({name: shard.data for name, shard in random_shards().items()}, 0.1)
    return SimpleNamespace(weights=snapshot(weights), rounds=muon.rounds)


def steps_in_grids(widths):
    """Returns the results of `two_steps` by the grid's width, and for one process under the key "alone"."""
    muon_plan.ROUND_VALUES = 2000
    whole = {name: np.array([[[0, size] for size in weight.shape]]) for name, weight in WEIGHTS.items()}
    results = {"alone": two_steps(Group([dist.get_rank()], None), whole)}
    slices = {name: np.array([slice_of(weight, rank) for rank in range(RANKS)]) for name, weight in WEIGHTS.items()}
    messages = []
    send = dist.batch_isend_irecv

    def recording(operations):
        messages.extend(SimpleNamespace(peer=op.peer, values=op.tensor.numel()) for op in operations)
        return send(operations)

    dist.batch_isend_irecv = recording
    for width in widths:
        muon_plan.RankGrid = SimpleNamespace(of=lambda ranks, width=width: RankGrid(ranks, width))
        results[width] = two_steps(Group(range(RANKS), dist.group.WORLD), slices)
        results[width].messages = list(messages)
        messages.clear()
    return results


def test_relays_change_no_bit_of_the_update():
    """Rows of 3 do not divide the ranks."""
    ranks = on_ranks(RANKS, steps_in_grids, [1, 2, 3, 4])
    alone = assemble([ranks[0]["alone"].weights])
    direct = assemble(results[1].weights for results in ranks)
    torch.testing.assert_close(direct, alone, rtol=0, atol=1e-6)
    for width in (2, 3, 4):
        torch.testing.assert_close(assemble(results[width].weights for results in ranks), direct, rtol=0, atol=0)
        rounds = [current for results in ranks for current in results[width].rounds]
        assert any(current.relayed_supplies for current in rounds)
        assert any(current.relayed_returns and current.waves > 1 for current in rounds)
        for rank, results in enumerate(ranks):
            assert {message.peer for message in results[width].messages} <= set(RankGrid(RANKS, width).peers(rank))
            assert all(message.values for message in results[width].messages)


@pytest.mark.parametrize("ranks", [1, 7, 128, 129, 135, 1001, 1024, 1033, 4096, 16384, 100_003])
def test_any_number_of_ranks_has_few_peers_and_a_route_for_every_pair(ranks):
    grid = RankGrid.of(ranks)
    some = sorted({*range(min(ranks, 9)), ranks // 2, *range(max(0, ranks - 9), ranks)})
    peers = {rank: set(grid.peers(rank)) for rank in some}
    assert max(map(len, peers.values())) <= max(160, 3 * math.isqrt(ranks))
    for holder, owner in itertools.permutations(some, 2):
        relay = grid.relay(holder, owner)
        assert (holder in peers[owner]) == (owner in peers[holder]) == (relay is None)
        assert relay is None or relay in peers[holder] & peers[owner]


def recipe(name):
    config = load_config(name, ["data.sources=[unused]", "model.pretrained=null"])
    return fit_to_ranks(config, config.slurm.nodes * config.slurm.gpus_per_node, "slurm.nodes")


def planner_of(config):
    """Returns a function that gives any rank's real rounds."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size(config))
    try:
        mesh = Mesh(config.parallel, CPU)
    finally:
        dist.destroy_process_group()
    specs = parameter_specs(config.model)
    rows = param_groups(config.model, specs).muon
    slices = {name: slices_of(specs[name].shape, placements_of(specs[name], mesh), mesh) for name in rows}
    return lambda rank: plan_rounds(slices, rows, rank)[0]


def neighbours(rounds):
    found = set()
    for current in rounds:
        found |= {
            transfer.neighbour for transfer in current.supplies + current.fetches + current.returns + current.updates
        }
        for part in current.relayed_supplies + current.relayed_returns:
            found |= {part.source, part.target}
    return found


LIMITS = dict.fromkeys(["k3-pretrain", "k3-64k", "k3-256k", "k3-1m", "k3-continue", "k3-sft"], 256)
LIMITS["k3-pretrain-4096"] = 600


@pytest.mark.parametrize("name", [*LIMITS, "k3-rl"])
def test_every_rank_of_a_recipe_has_few_peers(name):
    parallel = recipe(name).parallel
    grid = RankGrid.of(parallel.dp * parallel.tp * parallel.cp)
    for rank in range(grid.ranks):
        peers = set(grid.peers(rank))
        # The groups with an all-to-all, as their extent and stride.
        in_node = math.gcd(parallel.ep, 8)
        for size, stride in ((in_node, 1), (parallel.ep, in_node), (parallel.tp * parallel.cp, 1)):
            peers.update(range(rank - rank % size + rank % stride, rank - rank % size + size, stride))
        assert len(peers - {rank}) + min(2, parallel.pp - 1) <= LIMITS.get(name, 256)


@pytest.mark.parametrize(
    "name", [name if name == "k3-1m" else pytest.param(name, marks=pytest.mark.slow) for name in LIMITS]
)
def test_the_real_plan_keeps_to_the_grid_and_a_relay_holds_little(name):
    config = recipe(name)
    grid = RankGrid.of(world_size(config) // config.parallel.pp)
    plan = planner_of(config)
    for rank in (0, grid.ranks - 3):
        rounds = plan(rank)
        assert neighbours(rounds) - {rank} <= set(grid.peers(rank))
        for current in rounds:
            assert sum(part.values for part in current.relayed_supplies) <= 2 * muon_plan.ROUND_VALUES


@pytest.mark.parametrize("layout", ["dp=32 ep=2", "dp=8 tp=2 cp=2 ep=8 replicas=2"])
def test_the_planner_counts_the_bytes_that_relays_send(layout, monkeypatch):
    monkeypatch.setattr(rank_grid, "MOST_ROWS", 16)
    monkeypatch.setattr(rank_grid, "NODE_RANKS", 4)
    config = load_config("tiny", ["model.num_hidden_layers=4", *(f"parallel.{word}" for word in layout.split())])
    ranks = world_size(config)
    plan = planner_of(config)
    sent = Counter()
    for rank in range(ranks):
        for current in plan(rank):
            sent["own"] += sum(
                transfer.values for transfer in current.supplies + current.returns if transfer.peer != rank
            )
            sent["relayed"] += sum(part.values for part in current.relayed_supplies + current.relayed_returns)
    units = units_of(config).everything
    own = sum(count * travelling_values(unit, config.parallel.tp, config.parallel.ep) for unit, count in units.items())
    relayed = relayed_bytes(config, units) * ranks / value_bytes(config)
    assert sent["relayed"] > 0.1 * sent["own"]
    assert own == pytest.approx(sent["own"])
    assert own + relayed == pytest.approx(sent.total(), rel=0.02)
