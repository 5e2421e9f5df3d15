"""Combines the parts of the estimate into a step's time, by deciding what overlaps.

The shares below are measured on traces, and tests/planner/test_step_time.py holds the result to those.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from k3train.planner.costs.compute import ComputeCost
from k3train.planner.costs.pipeline import PipelineCost
from k3train.planner.costs.weights import WeightCost
from k3train.planner.hardware import Rates

IMBALANCE = 1.2  # Without balanced experts, the load of the busiest expert rank divided by the mean.
# Of the exchanges for which a pass would wait, the share that the overlapped schedule fails to hide. The second figure
# is added to it, times the square of their time over the kernels'.
_UNHIDDEN = 0.12
_UNHIDDEN_WHEN_LONG = 0.45
# The share of FSDP's time for the experts that nothing hides, since a backward pass needs them right after it asks.
_EXPERTS_UNHIDDEN = 0.3
# Transfers that run beside the passes show before they fill their link. The two times add as a norm of this order.
_FSDP_ORDER = 2.2
_PCIE_ORDER = 9.0
# The sublayers next to the one that offloads the most are short: they take this share of the mean.
_BESIDE_BURST = 0.6
_FIRST_COPY = 0.7  # The layers of a pass that have run before it has much to copy.


class StepSeconds(NamedTuple):
    """The time of a step on the busiest rank, by what it is spent on."""

    compute: float
    exchanges: float
    """Waiting for tp, cp and ep."""
    waiting: float
    """Waiting for FSDP and for copies to and from the host."""
    bubble: float
    update: float


def step_seconds(compute: ComputeCost, weights: WeightCost, pipeline: PipelineCost, rates: Rates) -> StepSeconds:
    """Returns the time of a step in which every expert has the same load."""
    # All but the last lines are about one micro-batch through the whole model.
    whole = compute.whole
    dispatch = weights.dispatch
    tokens = compute.tokens
    replayed = compute.memory.policy("residuals") == "recompute"
    repeated = not replayed and compute.memory.dispatch == "recompute"
    exchanges = 4 + 2 * replayed + repeated
    kernels = _kernel_seconds(compute, weights) + exchanges * tokens * dispatch.kernel_seconds

    dispatching = exchanges * (tokens * dispatch.link_seconds + dispatch.latency_seconds)
    sending = tokens * pipeline.send_seconds
    travelling = whole.exchange_seconds + dispatching + 3 * dispatch.copy_seconds + sending
    hidden = (1 + replayed) * dispatch.beside_shared_seconds + repeated * dispatch.beside_gradient_seconds
    exposed = whole.exposed_seconds + dispatching - tokens * hidden + dispatch.copy_seconds
    network = whole.network_seconds + exchanges * tokens * dispatch.network_seconds + sending

    # Two passes take turns only at matmuls and exchanges, so attention hides nothing.
    unhidden = min(1.0, _UNHIDDEN + _UNHIDDEN_WHEN_LONG * (exposed / (kernels - whole.attention_seconds)) ** 2)
    exposed = max(exposed * (1 - pipeline.paired * (1 - unhidden)), network - kernels)
    waiting = _fsdp_waits(weights, pipeline, network, kernels + exposed)
    beside = travelling + weights.fsdp_seconds - exposed - waiting
    kernels += min(kernels, max(0.0, beside)) * (1 / rates.speed_beside_collective - 1)
    waiting += _offload_stalls(compute, weights, pipeline, kernels + exposed + waiting)
    return StepSeconds(
        compute=pipeline.passes * kernels,
        exchanges=pipeline.passes * exposed,
        waiting=pipeline.passes * waiting,
        bubble=pipeline.bubble * (kernels + exposed + waiting),
        update=pipeline.layer_share * weights.update_seconds,
    )


def uneven_seconds(compute: ComputeCost, weights: WeightCost, pipeline: PipelineCost) -> float:
    """Returns what `IMBALANCE` adds to a step: more pairs to compute, and more rows to receive."""
    if not weights.uneven:
        return 0.0
    dispatching = 4 * compute.tokens * weights.dispatch.link_seconds * (1 - pipeline.paired)
    return (IMBALANCE - 1) * (compute.whole.expert_seconds + dispatching) * (pipeline.passes + pipeline.bubble)


def _kernel_seconds(compute: ComputeCost, weights: WeightCost) -> float:
    """Returns a micro-batch's kernels' time. With few tokens, the experts' matmuls wait for their weights."""
    whole = compute.whole
    read = weights.expert_read_seconds
    if weights.trains_experts:
        # The weight gradient reads and writes its float32 sum, which is four times the traffic of the weights.
        waits = max(0.0, 4 * read - whole.expert_seconds / 3) + max(0.0, 2 * read - whole.expert_seconds * 2 / 3)
    else:
        # A recomputation of the experts alone stops before the last of their three matmuls.
        policy = compute.memory.policy
        passes = 2 + (1 if policy("residuals") == "recompute" else 2 / 3 * (policy("experts") == "recompute"))
        waits = max(0.0, passes * read - whole.expert_seconds) + passes * weights.unpack_seconds
    return whole.launch_seconds + whole.kernel_seconds + weights.handling_seconds + waits


def _side_by_side(seconds: float, transfers: float, order: float) -> float:
    """Returns the time of work that would take `seconds`, with `transfers` beside it. It is at least the longer one."""
    return math.pow(seconds**order + transfers**order, 1 / order)


def _fsdp_waits(weights: WeightCost, pipeline: PipelineCost, network: float, seconds: float) -> float:
    """Returns what FSDP adds to a micro-batch of `seconds`, whose own exchanges have the network card for `network`."""
    if not weights.fsdp_seconds:
        return 0.0
    # The zero-bubble schedule reduces a stage's units one right after another.
    unhidden = (1 if pipeline.layers_deferred else _EXPERTS_UNHIDDEN) * weights.expert_fsdp_seconds
    shared = _side_by_side(seconds, network + weights.fsdp_seconds - unhidden, _FSDP_ORDER)
    return unhidden + shared - _side_by_side(seconds, network, _FSDP_ORDER)


def _offload_stalls(compute: ComputeCost, weights: WeightCost, pipeline: PipelineCost, seconds: float) -> float:
    """Returns the waits for PCIe of one micro-batch, which would otherwise take `seconds`."""
    whole = compute.whole
    copying = compute.offload_seconds
    least = _side_by_side(seconds, copying + weights.host_seconds, _PCIE_ORDER) - seconds
    if not copying:
        return least
    # The window in layers, without most of the sublayer that is running. Balanced experts add a sublayer.
    window = (compute.memory.offload_window - 0.75) / (compute.sublayers + (weights.dispatch.copy_seconds > 0))
    burst = copying * whole.burst_bytes / whole.offloaded_bytes
    # What is in the window at a pass's end, or at its start, travels during another pass.
    within_pass = copying * (1 - (window - _FIRST_COPY) * pipeline.stages / compute.layers)
    forward = seconds * whole.forward_seconds / whole.kernel_seconds
    alone = sum(
        max(0.0, within_pass - own, burst - _BESIDE_BURST * window * own) for own in (forward, seconds - forward)
    )
    together = 2 * max(0.0, burst - window * seconds)
    return (1 - pipeline.paired) * max(least, alone) + pipeline.paired * max(least, together)
