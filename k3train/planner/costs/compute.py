"""The time of one micro-batch's kernels and of its collectives along tp and cp, and its activations' rough size."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from k3train.config import Config
from k3train.config.memory import MemoryConfig
from k3train.config.phases import PhaseSettings
from k3train.planner.activation_model.layers import Part, trace_part
from k3train.planner.activation_model.passes import Launch
from k3train.planner.activation_model.sizes import Conditions, MicroBatchSizes
from k3train.planner.activation_model.usage import Usage
from k3train.planner.activation_model.weights import Sharding, Units, units_for
from k3train.planner.costs.links import link_seconds
from k3train.planner.hardware import Hardware, Rates
from k3train.planner.trace.events import Work
from k3train.planner.trace.pricing import kernel_seconds

# The kernels of a layer that are too small for the activation model, such as those that sort the tokens.
_SMALL_KERNELS = 300


class PartCost(NamedTuple):
    """The cost of one sequence in a part of the model, or in several together, on one rank."""

    launch_seconds: float
    """The gaps between the kernels. Only these do not grow with the number of sequences."""
    kernel_seconds: float
    forward_seconds: float
    """The forward pass's part of `kernel_seconds`."""
    expert_seconds: float
    """The part of `kernel_seconds` in the routed experts' matmuls."""
    attention_seconds: float
    """The part of `kernel_seconds` in attention."""
    exchange_seconds: float
    """The time of the collectives along tp and cp."""
    exposed_seconds: float
    """The part of `exchange_seconds` for which a pass waits."""
    network_seconds: float
    """The part of `exchange_seconds` on the network."""
    saved_bytes: float
    """What it keeps on the device for the backward pass."""
    offloaded_bytes: float
    burst_bytes: float
    """In each layer, the most that one sublayer offloads."""


class ComputeCost(NamedTuple):
    """The cost of one micro-batch through the whole model, on one rank of each stage.

    It depends on the micro-batch's size, on tp and cp, and on the memory policies. It leaves out the dispatch.
    """

    whole: PartCost
    memory: MemoryConfig
    layers: int
    tokens: int
    """Those of one rank."""
    sublayers: int
    """How many of a layer's sublayers offload anything."""
    saved_bytes: float
    """What an average layer keeps on the device for the backward pass."""
    offloaded_bytes: float
    """What it keeps on the host."""
    window_bytes: float
    """What the offload window has on the device."""
    working_bytes: float
    """The most that one layer needs beyond what it saves."""
    residual_bytes: float
    """The size of one residual tensor: an AttnRes block or the running sum."""
    offload_seconds: float
    """The time of the copies to the host, and again of those back."""

    @classmethod
    def of(cls, config: Config, phase: PhaseSettings, conditions: Conditions, hardware: Hardware) -> ComputeCost:
        sizes = MicroBatchSizes.of(config, phase, conditions)
        (launches, *others), sublayers, working_bytes = _model_cost(_alike(sizes), config.frozen, hardware)
        whole = PartCost(launches, *(cost * sizes.sequences for cost in others))
        layers = config.model.num_hidden_layers
        offloaded = whole.offloaded_bytes / layers
        return cls(
            whole,
            config.memory,
            layers=layers,
            tokens=sizes.local_tokens,
            sublayers=sublayers,
            saved_bytes=whole.saved_bytes / layers,
            offloaded_bytes=offloaded,
            window_bytes=offloaded * config.memory.offload_window / max(sublayers, 1),
            working_bytes=working_bytes * sizes.sequences,
            residual_bytes=sizes.local_tokens * config.model.hidden_size * sizes.itemsize,
            offload_seconds=whole.offloaded_bytes / hardware.rates.host,
        )


def layer_seconds(sizes: MicroBatchSizes, frozen: frozenset[str], hardware: Hardware) -> list[list[float]]:
    """Returns one token's time in each layer's forward pass, and in each one's backward pass, without parallelism.

    The first layer includes the embedding and the vision tower, and the last the head.
    """
    plain = replace(_alike(sizes), memory=MemoryConfig(), tp=1, cp=1, ulysses=False, kda_by_heads=False)
    return _layer_seconds(plain, frozen, hardware)


@functools.lru_cache(maxsize=64)
def _layer_seconds(sizes: MicroBatchSizes, frozen: frozenset[str], hardware: Hardware) -> list[list[float]]:
    costs = [part.cost for part in _parts(sizes, frozen, hardware)]
    forward = [cost.forward_seconds / sizes.length for cost in costs]
    backward = [(cost.kernel_seconds - cost.forward_seconds) / sizes.length for cost in costs]
    for seconds in (forward, backward):
        seconds[:2] = [sum(seconds[:2])]
        seconds[-2:] = [sum(seconds[-2:])]
    return [forward, backward]


def _alike(sizes: MicroBatchSizes) -> MicroBatchSizes:
    """Returns `sizes` for one sequence and without expert parallelism, so that many layouts share one trace."""
    return replace(sizes, sequences=1, ep=1, ep_in_node=1, balanced=False)


class _TracedPart(NamedTuple):
    cost: PartCost
    sublayers: int
    working_bytes: float


@functools.lru_cache(maxsize=4096)
def _model_cost(sizes: MicroBatchSizes, frozen: frozenset[str], hardware: Hardware) -> _TracedPart:
    parts = _parts(sizes, frozen, hardware)
    weighted = ([count * value for value in part.cost] for part, count in Counter(parts).items())
    return _TracedPart(
        PartCost(*map(sum, zip(*weighted, strict=True))),
        max(part.sublayers for part in parts[1:-1]),
        max(part.working_bytes for part in parts[1:-1]),
    )


def _parts(sizes: MicroBatchSizes, frozen: frozenset[str], hardware: Hardware) -> list[_TracedPart]:
    """Returns the embedding, each layer and the head. One layer stands for all that have the same FSDP units."""
    # What it costs to unpack experts depends on ep, so `WeightCost` has that.
    lora = sizes.lora and sizes.lora.model_copy(update={"packed_base": False})
    units = units_for(sizes.model, sizes.itemsize, sizes.tp, 1, Sharding(), Sharding(), frozen, lora)
    examples = {layer: index for index, layer in enumerate(units.layers)}
    traced = {layer: _traced(sizes, units, index, hardware) for layer, index in examples.items()}
    ends = replace(sizes, memory=MemoryConfig(vision=sizes.memory.policy("vision") if sizes.model.vision else None))
    layers = (traced[layer] for layer in units.layers)
    return [_traced(ends, units, "embedding", hardware), *layers, _traced(ends, units, "head", hardware)]


@functools.lru_cache(maxsize=1024)
def _traced(sizes: MicroBatchSizes, units: Units, part: Part, hardware: Hardware) -> _TracedPart:
    passes = trace_part(sizes, units, part)
    rates = hardware.rates
    usage = Usage.of(span for span, _ in passes.forward)
    offloaded = sum(passes.offloaded)
    saved = usage.total
    usage.extend(Usage.of(span for span, _ in passes.backward))
    seconds = [_seconds(launch, sizes.itemsize, rates) for launch in passes.launches]
    by_kind: defaultdict[str, float] = defaultdict(float)
    for launch, its_seconds in zip(passes.launches, seconds, strict=True):
        by_kind[launch.kind] += its_seconds
    is_layer = isinstance(part, int)
    shares = {
        "tp": hardware.network_share(sizes.tp, 1),
        "cp": hardware.network_share(sizes.cp, sizes.tp, all_to_all=sizes.ulysses),
    }
    cost = PartCost(
        launch_seconds=(len(seconds) + is_layer * _SMALL_KERNELS) * rates.kernel_gap,
        kernel_seconds=sum(seconds),
        forward_seconds=sum(seconds[: passes.forward_launches]),
        expert_seconds=by_kind["grouped_matmul"],
        attention_seconds=by_kind["attention"] + by_kind["attention_backward"],
        exchange_seconds=sum(link_seconds(rates, passes.sent[axis], share) for axis, share in shares.items()),
        exposed_seconds=sum(link_seconds(rates, passes.exposed[axis], share) for axis, share in shares.items()),
        network_seconds=sum(passes.sent[axis] * share for axis, share in shares.items()) / rates.network,
        saved_bytes=is_layer * (saved - offloaded),
        offloaded_bytes=offloaded,
        burst_bytes=max(passes.offloaded, default=0),
    )
    return _TracedPart(cost, len(passes.offloaded), usage.peak - saved)


def _seconds(launch: Launch, itemsize: int, rates: Rates) -> float:
    """Returns a kernel's time as the trace prices it, without the gap after it."""
    precision = "float8" if launch.float8 else "float32" if itemsize == 4 or launch.kind == "float32" else "bfloat16"
    return kernel_seconds(Work(launch.kind, int(launch.bytes), int(launch.flops), precision), rates) - rates.kernel_gap
