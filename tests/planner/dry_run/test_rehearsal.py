"""A rehearsal on fake tensors reads what real ranks do."""

import json
import subprocess
import sys

import psutil
import pytest
import torch

from k3train import load_config
from k3train.checkpoint.index import gather_index, shards_to_save
from k3train.checkpoint.shards import Snapshot
from k3train.config.parallel import ParallelConfig
from k3train.config.parallel_checks import world_size
from k3train.errors import InputError
from k3train.parallel.host_memory import host_like
from k3train.planner.dry_run.measuring_mode import MeasuringMode
from k3train.planner.dry_run.min_microbatches import enough_micro_batches
from k3train.planner.dry_run.rehearse import rehearse
from tests.support.ranks import new_module, on_ranks
from tests.support.rehearsing import configured, measured_on_even_data, rehearsed

KIB = 1024
TWO_LAYERS = "model.num_hidden_layers=2 model.attn_res_block_size=1"


def test_the_meter_follows_storages_and_tells_their_uses():
    with MeasuringMode(torch.device("cpu")) as meter:
        weight = torch.nn.Parameter(torch.ones(KIB))
        meter.claim("weights", [weight])
        parked = host_like(weight)
        views = weight.detach().view(2, -1), weight.detach()[1:]
        assert (meter.device.total, meter.host.total) == (4 * KIB, 4 * KIB)
        torch.ones(64 * KIB)
        assert (meter.device.total, meter.device.peak) == (4 * KIB, 260 * KIB)

        meter.restart()
        freed = torch.ones(KIB)
        freed.untyped_storage().resize_(0)
        weight.exp().sum().backward()
        by_use = meter.reading()["peak_by_use"]
        assert [by_use[use] // KIB for use in ("weights", "activations", "gradients", "temporaries")] == [4, 4, 4, 0]
        freed.untyped_storage().resize_(8 * KIB)
        del parked, views
        assert (meter.device.total, meter.host.total) == (16 * KIB, 0)


def real_job(config):
    reading = measured_on_even_data(config)
    written = shards_to_save(new_module(config).checkpoint_shards)
    shard = len(Snapshot({name: piece.data for name, piece in written.items()}).bytes)
    values = sum(piece.data.nbytes for piece in written.values())
    return reading | {"shard_bytes": shard, "values": values, "index": gather_index(written)}


def slow(*layouts):
    return [pytest.param(layout, marks=pytest.mark.slow) for layout in layouts]


@pytest.mark.parametrize(
    "layout",
    [
        "pp=2 train.global_batch=5 memory.kda=recompute memory.experts=offload",
        *slow(
            "pp=2 tp=2 ep=2 train.global_batch=5 memory.kda=recompute memory.experts=offload",
            "dp=1 train.global_batch=4",
            "dp=2 sharding=zero1 train.dtype=bfloat16",
            "dp=2 sharding=zero3 train.global_batch=10",
            "dp=4 replicas=2 ep=2 train.global_batch=20",
            "dp=2 ep=2 balanced_experts=true",
            "dp=4 ep=4 ranks_per_node=2 balanced_experts=true train.global_batch=20",
            "cp=2 model.num_nextn_predict_layers=1 train.global_batch=4",
            "cp=2 context_attention=latent train.micro_batch=2",
            "cp=2 context_attention=latent data.seq_len=4096 train.global_batch=4",
            "model.hidden_size=128 model.moe_intermediate_size=128 data.seq_len=256 train.global_batch=4",
            "dp=2 ep=2 train.qat=true train.freeze=[embed_tokens.*]",
            "dp=2 ep=2 balanced_experts=true train.qat=true train.lora.rank=4 memory.activations=recompute",
            "pp=4 train.global_batch=12",
            "pp=2 virtual_stages=2 dp=2 train.global_batch=24",
            "pp=3 virtual_stages=2 train.global_batch=12 model.num_hidden_layers=6",
            "pp=2 virtual_stages=2 dp=2 train.global_batch=16 sharding=zero3",
            "pp=2 schedule=zero_bubble dp=2 train.global_batch=16 sharding=zero3",
            "pp=2 schedule=zero_bubble dp=2 ep=2 train.global_batch=20",
            "dp=2 ep=2 memory.activations=recompute train.dtype=bfloat16",
            "dp=2 memory.activations=fp8_offload train.dtype=bfloat16",
            "dp=2 ep=2 memory.optimizer=host memory.gradients=host",
            "tp=2 model.preset=tiny-vision train.global_batch=4",
        ),
    ],
)
def test_it_reads_what_real_ranks_do(layout):
    config = configured(layout if "pp=" in layout else f"{TWO_LAYERS} {layout}")
    real = on_ranks(world_size(config), real_job, config)
    stages = (found := rehearsed(config))["stages"]
    assert found["checkpoint_bytes"] == sum(rank["values"] for rank in real)
    assert found["index_bytes"] == len(real[0]["index"])
    assert [stage["stage"] for stage in stages] == list(range(config.parallel.pp))
    for stage in stages:
        measured = real[stage["rank"]]
        assert stage["rehearsed_micro_batches"] < stage["micro_batches"]
        assert stage["shard_bytes"] == measured["shard_bytes"]
        assert stage["traffic"] == measured["traffic"]
        assert stage["peak_bytes"] == pytest.approx(measured["peak_bytes"], rel=0.01)
        assert stage["host_bytes"] == pytest.approx(measured["host_bytes"], rel=0.01)
        assert sum(stage["peak_by_use"].values()) == stage["peak_bytes"]


def test_a_few_micro_batches_fill_the_pipeline():
    assert [enough_micro_batches(ParallelConfig(pp=4), rank, 32) for rank in range(4)] == [5, 5, 4, 3]
    assert enough_micro_batches(ParallelConfig(pp=4), 0, 2) == 2


_CALLER = """
import json, sys
from k3train import load_config
from k3train.planner.dry_run.rehearse import rehearse

lines = []
found = rehearse(load_config("k3-pretrain", sys.argv[1:]), pipeline_ranks=[30], progress=lines.append)
print(json.dumps([found, lines, "torch" in sys.modules]))
"""


@pytest.mark.slow
def test_a_stage_of_the_full_model_needs_no_data_no_gpu_and_no_torch_in_its_caller():
    layout = "pp=31 virtual_stages=1 schedule=1f1b stage_layers=[] dp=32 tp=4 cp=1 ep=128 replicas=1 sharding=zero2"
    overrides = ["data.sources=[/nowhere]", "memory.optimizer=device", *(f"parallel.{x}" for x in layout.split())]
    output = subprocess.run([sys.executable, "-c", _CALLER, *overrides], check=True, stdout=subprocess.PIPE).stdout
    found, lines, has_torch = json.loads(output)
    (stage,) = found["stages"]
    assert not has_torch and found["forms"] == "triton" and lines[0].startswith("pipeline rank 30 of 31")
    assert stage["rank"] == 30 * 128 and found["checkpoint_bytes"] is None
    # A layer's 896 experts have 29.6e9 weights, and each has a float32 master and a momentum.
    assert stage["checkpoint_bytes"] > 2 * 8 * 29.6e9 and stage["peak_by_use"]["weights"] > 2 * 4 * 29.6e9 / 128
    assert all(stage["traffic"][axis]["bytes"] for axis in ("dp", "tp", "ep", "pp"))


@pytest.mark.slow
def test_a_killed_caller_leaves_no_process():
    code = _CALLER.replace("pipeline_ranks=[30], progress=lines.append", "progress=lambda x: print(x, flush=True)")
    with subprocess.Popen([sys.executable, "-c", code, "data.sources=[/nowhere]"], stdout=subprocess.PIPE) as caller:
        assert caller.stdout.readline().startswith(b"pipeline rank")
        children = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()
    running = psutil.wait_procs(children, timeout=20)[1]
    assert len(children) >= 2 and all(child.status() == psutil.STATUS_ZOMBIE for child in running)


@pytest.mark.slow
def test_without_triton_a_gpu_job_is_rehearsed_with_a_note(monkeypatch):
    monkeypatch.setattr("k3train.config.backends.find_spec", lambda name: None)
    found = rehearse(configured("train.device=cuda"))
    assert found["forms"] == "torch" and "triton is not installed" in found["notes"][0]
    assert found["stages"][0]["peak_bytes"] > found["stages"][0]["peak_by_use"]["weights"] > 0


@pytest.mark.slow
def test_each_distinct_stage_of_a_run_is_rehearsed():
    stages = "[{steps: 2}, {steps: 2, global_batch: 16}, {steps: 2, seq_len: 128}]"
    found = rehearsed(load_config("tiny", ["model.num_hidden_layers=4", f"stages={stages}"]))["stages"]
    assert [(s["data_stage"], s["seq_len"], s["micro_batches"]) for s in found] == [(1, 64, 16), (2, 128, 8)]
    assert found[1]["peak_by_use"]["activations"] > 1.8 * found[0]["peak_by_use"]["activations"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "light", "heavy"),
    [("ep=4", {"imbalance": 1}, {"imbalance": 2}), ("ep=4 balanced_experts=true", {"borrowed": 0}, {})],
)
def test_uneven_routing_costs_memory_and_traffic(layout, light, heavy):
    even, uneven = (
        rehearsed(configured(f"{TWO_LAYERS} dp=4 {layout}"), **changes)["stages"][0] for changes in (light, heavy)
    )
    assert uneven["peak_bytes"] > even["peak_bytes"]
    assert uneven["traffic"]["ep"]["bytes"] > even["traffic"]["ep"]["bytes"]


@pytest.mark.parametrize(
    "wrong", [{"forms": "fla"}, {"imbalance": 0.5}, {"borrowed": -1}, {"media_share": 2}, {"pipeline_ranks": [1]}]
)
def test_a_bad_assumption_is_refused(wrong):
    with pytest.raises(InputError, match=f"{next(iter(wrong))} must be"):
        rehearse(load_config("tiny"), **wrong)
