"""Budgets for the work of two of K3's layers at full width, one KDA and one MLA, in a middle stage of a pipeline."""

import math
from collections import Counter

import pytest

from k3train import load_config
from k3train.planner.hardware import KINDS
from k3train.planner.trace import pricing
from k3train.planner.trace.events import COMPUTE_STREAM, Collective, HostWait, Kernel, Section, Wait
from k3train.planner.trace.step_time import StepTime
from tests.support.rehearsing import rehearsed

pytest.importorskip("triton")

H100 = KINDS["h100"]
LAYERS = 2
TOKENS = 4096  # Of one rank.
SETTINGS = """
    model.preset=k3 model.num_hidden_layers=6 data.seq_len=8192 data.sources=[unused]
    train.dtype=bfloat16 train.global_batch=512 train.micro_batch=1
    parallel.dp=32 parallel.tp=2 parallel.ep=32 parallel.balanced_experts=true parallel.sharding=zero1
    parallel.pp=3 parallel.stage_layers=[2,2,2] parallel.schedule=overlapped
    memory.activations=fp8_offload memory.elementwise=recompute memory.offload_window=5
"""


class Pair:
    """The slot of the steady state, in which a forward pass takes turns with a backward pass."""

    def __init__(self, *overrides):
        self.config = load_config("tiny", [*SETTINGS.split(), *overrides])
        options = {"gpu": True, "forms": "triton", "pipeline_ranks": (1,), "measured": False, "traced": True}
        self.rank = StepTime(rehearsed(self.config, **options)["trace"], H100).busiest
        self.kind = self.rank.repeats.most_common(1)[0][0]
        assert [one.kind for one in self.kind] == ["forward", "backward"]
        self.events = self.rank.trace.sections()[self.kind]
        self.kernels = [event for event in self.events if isinstance(event, Kernel)]

    def flops(self, kind):
        """Returns the FLOPs of one kind of kernel, by part."""
        flops = Counter()
        for kernel in self.kernels:
            if kernel.work.kind == kind:
                flops[kernel.origin.part] += kernel.work.flops
        return +flops

    def matrix_values(self):
        return self.config.model.routed_expert_hidden_size * self.config.model.moe_intermediate_size


@pytest.fixture(scope="module")
def pair():
    return Pair()


def test_the_experts_multiply_each_pair_once_forward_and_twice_backward(pair):
    forward = 2 * LAYERS * TOKENS * pair.config.model.num_experts_per_token * 3 * pair.matrix_values()
    assert pair.flops("grouped_matmul") == pytest.approx({"forward": forward, "backward": 2 * forward}, rel=1e-3)


@pytest.mark.slow
def test_recomputed_experts_do_not_repeat_their_last_matmul():
    flops = Pair("memory.experts=recompute").flops("grouped_matmul")
    assert 3 * flops["replay"] == 2 * flops["forward"]


def test_dense_matmuls_are_hardly_repeated(pair):
    flops = pair.flops("matmul")
    assert flops["replay"] < 0.05 * flops["forward"] and flops["backward"] < 2.05 * flops["forward"]


def test_no_matmul_is_in_float32(pair):
    assert {kernel.work.precision for kernel in pair.kernels if kernel.work.flops} == {"bfloat16"}


def test_only_matmuls_touch_a_whole_stack_of_experts(pair):
    stack = pair.config.model.num_experts // pair.config.parallel.ep * pair.matrix_values()
    touching = {
        (kernel.work.kind, kernel.name)
        for kernel in pair.kernels
        if kernel.work.bytes >= stack
        and any(len(x.shape) == 3 and math.prod(x.shape) >= stack for x in (*kernel.reads, *kernel.writes))
    }
    assert {kind for kind, _ in touching} == {"grouped_matmul"}, touching


def test_weight_gradients_are_summed_within_their_matmuls(pair):
    assert not [kernel for kernel in pair.kernels if kernel.origin.site.startswith("fsdp")]
    # Autograd adds up only those of the router, the vectors and MLA's expansion, of a layer's 1.3e9 weights.
    summed = [kernel.writes[0].shape for kernel in pair.kernels if "AccumulateGrad" in kernel.origin.site]
    assert sum(map(math.prod, summed)) < 15e6 * LAYERS, summed


def test_the_bytes_outside_matmuls_attention_and_kda(pair):
    moved = sum(kernel.work.bytes for kernel in pair.kernels if kernel.work.kind == "memory")
    assert moved / LAYERS / TOKENS < 5.3e6


def test_the_launches_and_the_reads_by_the_host(pair):
    assert len(pair.kernels) / LAYERS < 460
    assert sum(isinstance(event, HostWait) for event in pair.events) == LAYERS


def test_matmuls_are_queued_between_the_start_of_an_exchange_and_its_wait(pair):
    """An exchange across nodes is covered as far as those matmuls last."""
    lengths = Counter()
    section = None
    uncovered = {}  # In seconds, by stream and position, for the exchanges that have not been waited for.
    total = exposed = 0
    for event in pair.rank.trace.events:
        if not isinstance(event, HostWait):
            lengths[event.stream] += 1
        if isinstance(event, Section):
            section = event.label
        elif isinstance(event, Collective) and event.axis == "ep" and section == pair.kind:
            time = pricing.collective_seconds(event, pair.rank.trace.rank, H100, H100.rates)
            uncovered[event.stream, lengths[event.stream]] = time.by_link.get(("network", "out"), 0)
            total += uncovered[event.stream, lengths[event.stream]]
        elif isinstance(event, Kernel) and event.work.flops:
            uncovered = {key: max(0, left - event.work.flops / H100.rates.matmul) for key, left in uncovered.items()}
        elif isinstance(event, Wait) and event.stream == COMPUTE_STREAM:
            exposed += uncovered.pop((event.other, event.position), 0)
    assert not uncovered and exposed < 0.2 * total


def test_the_gpu_seldom_waits(pair):
    time = pair.rank.sections[pair.kind]
    assert sum(time.waits.values()) < 0.07 * time.seconds


@pytest.mark.slow
def test_fp8_matmuls_leave_little_but_the_weight_gradients_in_bfloat16(pair):
    pytest.importorskip("torchao")
    flops = Counter()
    for kernel in Pair("train.fp8_matmuls=true").kernels:
        if kernel.work.kind.endswith("matmul"):
            flops[kernel.work.precision] += kernel.work.flops
    assert flops.total() == pytest.approx((pair.flops("matmul") + pair.flops("grouped_matmul")).total(), rel=0.02)
    assert flops["float8"] == pytest.approx(2 / 3 * flops.total(), rel=0.03)
