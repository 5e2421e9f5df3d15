"""The trace of a few micro-batches stands for the whole step."""

from collections import Counter
from dataclasses import replace

import pytest

from k3train.planner import dry_run
from k3train.planner.hardware import KINDS
from k3train.planner.trace.events import COMPUTE_STREAM, Collective, HostCopy, Kernel
from k3train.planner.trace.step_time import StepTime
from tests.support.rehearsing import configured, rehearsed

H100 = KINDS["h100"]


def measure_every_micro_batch():
    dry_run.rank.enough_micro_batches = lambda parallel, index, count: count


@pytest.mark.parametrize(
    "layout",
    [
        "pp=2 dp=2 ep=2 schedule=overlapped train.global_batch=16 model.num_hidden_layers=2",
        *(
            pytest.param(layout, marks=pytest.mark.slow)
            for layout in (
                "pp=2 virtual_stages=2 tp=2 dp=2 ep=4 schedule=overlapped train.global_batch=24",
                "pp=2 virtual_stages=2 dp=2 sharding=zero1 train.global_batch=24",
                "pp=4 dp=2 ep=2 schedule=zero_bubble sharding=zero2 train.global_batch=24",
                "dp=2 cp=2 ep=2 sharding=zero3 train.global_batch=12",
            )
        ),
    ],
)
def test_the_repeated_slots_send_what_the_whole_step_does(layout):
    found = rehearsed(configured(layout), measure_every_micro_batch, traced=True)
    time = StepTime(found["trace"], H100)
    for stage, rank in zip(found["stages"], time.ranks, strict=True):
        sent = Counter()
        for event, repeats in rank.events():
            if isinstance(event, Collective):
                sent[event.axis] += repeats * (event.ring_bytes + sum(size for _, size in event.sent))
        measured = Counter({axis: traffic["bytes"] for axis, traffic in stage["traffic"].items()})
        # What FSDP prefetches, and which units have a gradient to reduce, depends on the passes before.
        assert sent.pop("dp") == pytest.approx(measured.pop("dp"), rel=0.1)
        assert +sent == +measured
    uses = time.summary()["step_seconds_by_use"].values()
    assert sum(sum(use.values()) if isinstance(use, dict) else use for use in uses) == pytest.approx(time.seconds)


def test_offloaded_activations_travel_on_streams_of_their_own():
    config = configured("model.num_hidden_layers=2 memory.activations=offload train.global_batch=4")
    trace = rehearsed(config, measured=False, traced=True)["trace"]
    time = StepTime(trace, H100)
    streams = {(event.to_host, event.stream) for event, _ in time.busiest.events() if isinstance(event, HostCopy)}
    assert len(streams) == len({stream for _, stream in streams} - {COMPUTE_STREAM}) == 2
    summary = time.summary()
    assert summary["link_bytes"]["to_host"] >= summary["link_bytes"]["from_host"] > 0
    slow_pcie = StepTime(trace, replace(H100, host_bandwidth=0.001))
    stalls = slow_pcie.summary()["step_seconds_by_use"]["offload_stalls"]
    assert slow_pcie.seconds > stalls > 0.9 * summary["link_bytes"]["to_host"] / 0.8e6


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["cp=1", "cp=4 context_attention=latent", "cp=2 context_attention=ulysses"])
def test_attention_has_its_causal_flops_under_context_parallelism(layout):
    pytest.importorskip("triton")
    length = 1 << 16
    config = configured(f"{layout} data.seq_len={length} train.global_batch=1 train.dtype=bfloat16")
    trace = rehearsed(config, gpu=True, forms="triton", measured=False, traced=True)["trace"]
    flops = Counter()
    for event, repeats in StepTime(trace, H100).busiest.events():
        if isinstance(event, Kernel):
            flops[event.work.kind] += repeats * event.work.flops
    model = config.model
    keys = model.qk_nope_head_dim + model.qk_rope_head_dim
    pairs = len(model.mla_layers) * model.num_attention_heads * length * (length + 1) // 2 // config.parallel.cp
    assert flops["attention"] == 2 * pairs * (keys + model.v_head_dim)
    assert flops["attention_backward"] == 2 * pairs * (4 * keys + 3 * model.v_head_dim)
