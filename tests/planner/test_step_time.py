"""The quick planner's step time, against the trace of the real code."""

import functools
from dataclasses import replace

import pytest

from k3train import load_config
from k3train.config.parallel_checks import fit_to_ranks
from k3train.planner.activation_model.sizes import Conditions
from k3train.planner.checkpoint_interval import Reliability
from k3train.planner.costs.pipeline import run_schedule
from k3train.planner.hardware import KINDS
from k3train.planner.plan import Planner
from k3train.planner.trace.step_time import StepTime
from tests.support.rehearsing import rehearsed

H100 = KINDS["h100"]
MACHINES = KINDS | {
    "half the network": replace(H100, network_bandwidth=25),
    "half of PCIe": replace(H100, host_bandwidth=16),
}
# The full model's layers on 1,024 GPUs. The layouts name every setting, so that no recipe's choice changes them.
PLAIN = (
    "model.preset=k3 model.num_hidden_layers=5 data.seq_len=8192 train.global_batch=8192 train.micro_batch=1 "
    "train.dtype=bfloat16 train.device=cuda slurm.nodes=128 slurm.gpus_per_node=8 parallel.ep=32 "
    "parallel.balanced_experts=true parallel.sharding=zero1"
)
OFFLOADED = "memory.activations=fp8_offload memory.elementwise=recompute memory.offload_window=5"
OVERLAPPED = "parallel.schedule=overlapped"
PIPELINE = "model.num_hidden_layers=15 slurm.nodes=32 train.global_batch=1024 parallel.pp=4 parallel.tp=2"
LAYOUTS = {
    "two layers": f"model.num_hidden_layers=2 model.vocab_size=16384 parallel.tp=4 {OFFLOADED} {OVERLAPPED}",
    "overlapped": f"parallel.tp=2 {OFFLOADED} {OVERLAPPED}",
    "offloaded": f"parallel.tp=2 {OFFLOADED}",
    "short window": f"parallel.tp=2 {OFFLOADED} {OVERLAPPED} memory.offload_window=2",
    "zero3": "parallel.ep=64 parallel.sharding=zero3 memory.activations=recompute memory.residuals=keep",
    "layers recomputed": "parallel.tp=4 parallel.ep=128 parallel.balanced_experts=false memory.residuals=recompute",
    "fp8 matmuls": f"parallel.tp=4 {OVERLAPPED} train.fp8_matmuls=true",
    "ulysses": f"data.seq_len=65536 train.global_batch=1024 parallel.tp=4 parallel.cp=4 {OFFLOADED}",
    "latent": f"data.seq_len=1048576 train.global_batch=64 parallel.tp=4 parallel.cp=32 {OVERLAPPED}",
    "interleaved": f"{PIPELINE} parallel.virtual_stages=2 {OFFLOADED}",
    "zero bubble": f"{PIPELINE} parallel.schedule=zero_bubble parallel.sharding=zero2",
    "overlapped pipeline": f"{PIPELINE} parallel.virtual_stages=2 {OFFLOADED} {OVERLAPPED}",
}


def planned_seconds(config, hardware=H100):
    planner = Planner(config, frozenset(), hardware, Conditions.of(config), Reliability())
    return planner.describe(config)["step_seconds"]


def layout(name):
    config = load_config("tiny", f"{PLAIN} {LAYOUTS[name]}".split())
    return fit_to_ranks(config, 8 * config.slurm.nodes, "slurm.nodes")


@functools.cache
def trace_of(name):
    pytest.importorskip("triton")
    return rehearsed(layout(name), gpu=True, forms="triton", measured=False, traced=True)["trace"]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "two layers" else pytest.mark.slow) for name in LAYOUTS]
)
def test_the_planned_step_is_the_traced_one(name):
    config = layout(name)
    trace = trace_of(name)
    planned = {machine: planned_seconds(config, hardware) for machine, hardware in MACHINES.items()}
    traced = {machine: StepTime(trace, hardware).seconds for machine, hardware in MACHINES.items()}
    assert planned == pytest.approx(traced, rel=0.1)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_layouts_rank_as_their_traces_do():
    names = ["overlapped", "offloaded", "zero3", "layers recomputed"]
    by_trace = sorted(names, key=lambda name: StepTime(trace_of(name), H100).seconds)
    assert sorted(names, key=lambda name: planned_seconds(layout(name))) == by_trace


@pytest.mark.parametrize("virtual_stages", [1, 3])
def test_equal_stages_have_the_textbook_bubble(virtual_stages):
    stages = 4 * virtual_stages
    end, period = run_schedule("1f1b", 4, 16, (0.25 / stages,) * stages, (0.75 / stages,) * stages, (0.0,) * stages)
    assert (end, period) == pytest.approx(((16 + 3 / virtual_stages) / 4, 1 / 4))


def test_under_the_overlapped_schedule_a_slow_stage_holds_up_more_than_its_rank():
    even = (0.5,) * 8
    uneven = (0.75, 0.5, 0.5, 0.5, 0.25, 0.5, 0.5, 0.5)  # Each of the four ranks has as much in all.
    assert run_schedule("overlapped", 4, 16, even, even, (0.0,) * 8)[1] == pytest.approx(2)
    assert run_schedule("overlapped", 4, 16, uneven, uneven, (0.0,) * 8)[1] > 2.1
