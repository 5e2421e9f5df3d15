"""Gradients and optimizer state on the host: the same bits, and next to nothing of them on the device."""

import pytest
import torch

from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.store.tiers import Tier
from k3train.config.parallel_checks import world_size
from k3train.optim import muon_plan
from k3train.orchestrator.lm_module import LMTrainModule
from k3train.parallel import state_offload
from k3train.parallel.mesh import Mesh
from k3train.planner.dry_run.measuring import measure_step
from k3train.rundir import RunDir
from tests.support.layouts import TWO_LAYERS, beyond, configured, random_layout, save
from tests.support.ranks import assemble, new_module, on_ranks, snapshot
from tests.support.training import differing, quick

BOTH = {"optimizer": "host", "gradients": "host"}
SMALLER = ["model.num_hidden_layers=4", "data.seq_len=16"]


def smallest(data, layout, *more):
    """Returns the config with two layers, or with one for each stage of a longer pipeline."""
    parallel = configured(data, layout).parallel
    layers = max(2, parallel.pp * parallel.virtual_stages)
    return configured(data, layout, *TWO_LAYERS, f"model.num_hidden_layers={layers}", "data.seq_len=16", *more)


def use_small_chunks():
    """Makes a tiny model take many chunks, rounds and waves, as the full one does."""
    state_offload.CHUNK_VALUES = 3000
    muon_plan.ROUND_VALUES = 6000


def spoil_one_step(module):
    step = module.optimizer.step

    def spoiled(lr):
        if module.mesh.world.rank == 0:
            module.model.gradients()["embed_tokens.weight"][0, 0] = torch.nan
        module.optimizer.step = step
        return step(lr)

    module.optimizer.step = spoiled


def three_steps(config, mesh, places, folder):
    """Runs three steps and skips the second. The third follows a resume, with the second of `places`."""
    first, second = (LMTrainModule(config.replace(memory=memory), mesh) for memory in places)
    first.start()
    records = [first.train_step()]
    spoil_one_step(first)
    records.append(first.train_step())
    save(first, folder)
    torch.distributed.barrier()
    second.load_checkpoint(CheckpointReader(Tier.shared(RunDir(folder)).at(2)))
    records.append(second.train_step())
    assert [record.get("skipped") for record in records] == [None, True, None]
    assert records[0]["grad_norm"] > 0.5 and records[0]["max_attention_score"] > 0.8
    return snapshot(second.model.weights | second.model.biases | second.optimizer.state())


def each_way(config, ways, folder):
    use_small_chunks()
    mesh = Mesh(config.parallel, torch.device("cpu"))
    return [three_steps(config, mesh, places, folder / str(index)) for index, places in enumerate(ways)]


def assert_same_bits(config, folder, *ways):
    ranks = on_ranks(world_size(config), each_way, config, [({}, {}), *ways], folder)
    expected, *others = (assemble(way) for way in zip(*ranks, strict=True))
    assert [differing(other, expected) for other in others] == [[]] * len(ways)


@pytest.mark.slow
def test_each_setting_alone_and_a_resume_that_changes_them(mixed_data, tmp_path):
    assert_same_bits(smallest(mixed_data, ""), tmp_path, ({"optimizer": "host"}, {"gradients": "host"}))


SLOW = [
    *(f"dp=2 sharding={sharding}" for sharding in ("zero1", "zero2", "zero3")),
    "dp=4 replicas=4",
    "dp=4 replicas=2 ep=2 sharding=zero1",
    "tp=2 ep=2 sharding=zero3",
    "pp=2 virtual_stages=2 dp=2",
    "pp=2 schedule=zero_bubble",
    "pp=2 dp=2 ep=2 balanced_experts=true schedule=zero_bubble sharding=zero1",
    "pp=2 dp=2 replicas=2 schedule=zero_bubble sharding=zero3",
    *map(random_layout, range(3, 5)),
]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", ["dp=2 ep=2", *(pytest.param(layout, marks=pytest.mark.slow) for layout in SLOW)])
def test_the_host_changes_no_bit(layout, dtype, mixed_data, tmp_path):
    assert_same_bits(smallest(mixed_data, layout, f"train.dtype={dtype}"), tmp_path, (BOTH, BOTH))


def one_step(config, small):
    if small:
        use_small_chunks()
    module = new_module(config)
    module.start()
    module.train_step()
    assert not small or max(current.waves for current in module.optimizer.muon.rounds) > 1
    return snapshot(module.model.weights | module.optimizer.state())


def test_chunks_rounds_and_waves_do_not_change_the_step(text_data, tmp_path):
    settings = [*SMALLER, "train.global_batch=2", "optim.clip_grad_norm=0.1"]
    expected = assemble(on_ranks(1, one_step, quick(tmp_path, text_data, *settings), False))
    settings += ["parallel.dp=2", "parallel.replicas=2", "memory.optimizer=host", "memory.gradients=host"]
    assert beyond(assemble(on_ranks(2, one_step, quick(tmp_path, text_data, *settings), True)), expected, 1e-3) == {}


def metered(config):
    use_small_chunks()
    return [measure_step(config.replace(memory=memory)) for memory in ({}, BOTH)]


@pytest.mark.slow
def test_the_device_holds_neither(text_data, tmp_path):
    config = quick(tmp_path, text_data, *SMALLER, "train.global_batch=2")
    ((default, hosted),) = on_ranks(1, metered, config)
    weights, optimizer = (default["peak_by_use"][use] for use in ("weights", "optimizer"))
    assert hosted["peak_by_use"]["optimizer"] < 0.2 * optimizer
    assert hosted["host_bytes"] - default["host_bytes"] >= 2 * weights
    assert default["peak_bytes"] - hosted["peak_bytes"] > 1.5 * weights
