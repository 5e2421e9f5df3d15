"""Estimates a layout's step time and rough memory. No constant here has been measured on a GPU.

The estimate has three parts, `ComputeCost`, `WeightCost` and `PipelineCost`, which depend on different settings, so
that the search can compute each once and combine them. An operation takes the longer of its arithmetic and its memory
traffic. Collectives along tp, cp, ep and pp hold up the passes. FSDP's transfers and the copies of activations to the
host overlap with them.
"""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from k3train.config import Config
from k3train.config.flops import layer_flops
from k3train.config.phases import PhaseSettings
from k3train.config.pipeline_split import incoming_residuals, layer_costs, stage_layers
from k3train.parallel.rank_grid import RankGrid
from k3train.planner.activation_model import muon, pipeline_order
from k3train.planner.activation_model.fsdp import reduces_each_time
from k3train.planner.activation_model.layers import trace_layer
from k3train.planner.activation_model.rank_memory import host_state_bytes, micro_batches, state_bytes
from k3train.planner.activation_model.sizes import Conditions, MicroBatchSizes
from k3train.planner.activation_model.traffic import optimizer_bytes, sharding_bytes
from k3train.planner.activation_model.usage import Usage
from k3train.planner.activation_model.weights import Sharding, Unit, units_for, units_of, value_bytes
from k3train.planner.hardware import Hardware

# The shares of the peak FLOP/s and of the peak bandwidths that are assumed to be reached.
ARITHMETIC = 0.65
BANDWIDTH = 0.8
LAUNCH_SECONDS = 5e-6  # For each operation.
HOP_SECONDS = 5e-6  # For each rank in the ring of one of FSDP's collectives.
IMBALANCE = 1.2  # Without balanced experts, the load of the busiest expert rank divided by the mean.
BORROWED = 2  # With balanced experts, how many a rank copies in each layer.


def network_shares(config: Config, hardware: Hardware) -> dict[str, float]:
    """Returns, for each axis, the share of its traffic that goes over the network and not over NVLink.

    FSDP is left to `sharding_shares`, since it has other groups for the experts.
    """
    parallel = config.parallel
    share = hardware.network_share
    stage_ranks = (parallel.dp or 1) * parallel.tp * parallel.cp
    return {
        "tp": share(parallel.tp, 1),
        "cp": share(parallel.cp, parallel.tp, all_to_all=True),
        "ep": share(parallel.ep, 1, all_to_all=True),
        "pp": share(parallel.pp, stage_ranks),
        "sequence": share(parallel.tp * parallel.cp, 1, all_to_all=True),
    }


def optimizer_share(config: Config, hardware: Hardware, units: Counter[Unit]) -> float:
    """Returns the share of `optimizer_bytes` that goes over the network.

    Muon's relays add a hop within a row of the rank grid, which may stay on NVLink.
    """
    parallel = config.parallel
    grid = RankGrid.of((parallel.dp or 1) * parallel.tp * parallel.cp)
    between_rows = hardware.network_share(grid.ranks, 1, all_to_all=True)
    relayed = muon.relayed_bytes(config, units)
    if not relayed:
        return between_rows
    within_rows = hardware.network_share(grid.width, 1, all_to_all=True)
    return between_rows + (within_rows - between_rows) * relayed / optimizer_bytes(config, units)


def sharding_shares(config: Config, hardware: Hardware, sharding: Sharding, *, experts: bool) -> tuple[float, float]:
    """Returns the network's share of an FSDP unit's traffic among its shards, and of that among its replicas."""
    stride = config.parallel.ep if experts else config.parallel.tp
    among_shards = hardware.network_share(sharding.shards, stride)
    among_replicas = hardware.network_share(sharding.replicas, stride * sharding.shards)
    return among_shards, among_replicas


def _link_seconds(hardware: Hardware, size: float, network_share: float) -> float:
    """Returns the time to send `size` bytes, `network_share` of them over the network and the rest over NVLink."""
    slower = max(network_share / hardware.network_bandwidth, (1 - network_share) / hardware.nvlink_bandwidth)
    return size * slower / 1e9 / BANDWIDTH


def _memory_rate(hardware: Hardware) -> float:
    return hardware.memory_bandwidth * 1e9 * BANDWIDTH


def host_rate(hardware: Hardware) -> float:
    """Returns the bytes a second that a GPU is assumed to copy to or from the host."""
    return hardware.host_bandwidth * 1e9 * BANDWIDTH


class ComputeCost(NamedTuple):
    """The cost of one micro-batch through the whole model, on one rank of each stage.

    It depends on the micro-batch's size, on tp and cp, and on the memory policies.
    """

    launch_seconds: float
    compute_seconds: float
    exchange_seconds: float
    """The time of the collectives along tp and cp."""
    expert_seconds: float
    """The part of `compute_seconds` that is spent in the routed experts."""
    dispatched_bytes: float
    """The tokens that go to the experts and back, also those that stay on the rank."""
    offload_seconds: float
    residual_bytes: float
    """The size of one residual tensor: an AttnRes block or the running sum."""
    saved_bytes: float
    """What an average layer keeps on the device for the backward pass."""
    offloaded_bytes: float
    """What an average layer keeps on the host."""
    working_bytes: float
    """The most that one layer needs beyond what it saves."""

    @classmethod
    def of(cls, config: Config, phase: PhaseSettings, conditions: Conditions, hardware: Hardware) -> ComputeCost:
        sizes = MicroBatchSizes.of(config, phase, conditions)
        # So that one cached trace serves many layouts: every ep above 1 has the same operations, and all costs but
        # the launches grow in proportion to the number of sequences.
        one_sequence = replace(sizes, sequences=1, ep=min(sizes.ep, 2), balanced=False)
        launch_seconds, *others = _traced_cost(one_sequence, hardware)
        return cls(launch_seconds, *(cost * sizes.sequences for cost in others))


@functools.lru_cache(maxsize=4096)
def _traced_cost(sizes: MicroBatchSizes, hardware: Hardware) -> ComputeCost:
    """Traces the last KDA layer and the last MLA layer, and lets each stand for all layers of its kind."""
    model = sizes.model
    unsharded = Sharding()
    units = units_for(model, sizes.itemsize, sizes.tp, sizes.ep, unsharded, unsharded, frozenset())
    arithmetic_rate = hardware.peak_flops(sizes.itemsize) * ARITHMETIC
    memory_rate = _memory_rate(hardware)
    shares = {
        "tp": hardware.network_share(sizes.tp, 1),
        "cp": hardware.network_share(sizes.cp, sizes.tp, all_to_all=True),
    }
    totals = Counter[str]()
    working_bytes = 0.0
    mla_layers = model.mla_layers
    kda_layers = [index for index in range(model.num_hidden_layers) if index not in mla_layers]
    for layers in filter(None, (kda_layers, mla_layers)):
        passes = trace_layer(sizes, units, layers[-1])
        usage = Usage()
        for span, _ in passes.forward:
            usage.extend(span)
        saved = usage.total
        for span, _ in passes.backward:
            usage.extend(span)
        working_bytes = max(working_bytes, usage.peak - saved)

        compute_seconds = 0.0
        expert_seconds = 0.0
        for op, times in passes.work:
            moved = sum(x.size for x in op.inputs) + op.made[0].size + op.scratch / 2
            seconds = times * max(op.flops / arithmetic_rate, moved / memory_rate)
            compute_seconds += seconds
            if op.gradient and op.gradient.unit.kind == "experts":
                expert_seconds += seconds
        layer = {
            "saved": saved,
            "offloaded": passes.offloaded,
            "compute": compute_seconds + passes.fp8_bytes * 8 / memory_rate,
            "experts": expert_seconds,
            "exchanges": sum(_link_seconds(hardware, passes.sent[axis], share) for axis, share in shares.items()),
            "launches": sum(times for _, times in passes.work),
            # The trace has ep=2, under which half of the tokens are sent.
            "dispatched": 2 * passes.sent["ep"],
        }
        totals.update({name: value * len(layers) for name, value in layer.items()})
    # The vision tower, the LM head and the MTP layer count by their FLOPs alone.
    other_flops = sum(layer_costs(model, sizes.length)) - sum(layer_flops(model, sizes.length / 2))
    return ComputeCost(
        launch_seconds=totals["launches"] * LAUNCH_SECONDS,
        compute_seconds=totals["compute"] + other_flops * sizes.local_tokens / arithmetic_rate,
        exchange_seconds=totals["exchanges"],
        expert_seconds=totals["experts"],
        dispatched_bytes=totals["dispatched"],
        offload_seconds=totals["offloaded"] * 2 / host_rate(hardware),
        residual_bytes=sizes.local_tokens * model.hidden_size * sizes.itemsize,
        saved_bytes=totals["saved"] / model.num_hidden_layers,
        offloaded_bytes=totals["offloaded"] / model.num_hidden_layers,
        working_bytes=working_bytes,
    )


@dataclass(frozen=True)
class WeightCost:
    """The cost of the whole model's weights, as if one pipeline rank had them all.

    It depends on how they are sharded, and on where their gradients and optimizer state are kept.
    """

    resident_bytes: float
    """What stays on the device during the passes."""
    buffer_bytes: float
    """The buffers of the FSDP unit that is being gathered and reduced."""
    host_bytes: float
    handling_seconds: float
    """The time, for each micro-batch, to read the weights and add up their gradients."""
    fsdp_seconds: float
    """The time, for each micro-batch, of FSDP's all-gathers and reductions."""
    expert_copy_seconds: float
    """The time to send the copies of hot experts once, with balanced experts."""
    update_seconds: float
    """The time of the optimizer's step, with the collectives that run once in a step."""
    dispatch_seconds_per_byte: float
    imbalance: float
    """The load of the busiest expert rank divided by the mean."""
    fetch_seconds: float
    """The time to fetch weights for one forward pass alone, under zero3 or with balanced experts."""

    @classmethod
    def of(cls, config: Config, hardware: Hardware) -> WeightCost:
        parallel = config.parallel
        model = config.model
        memory = config.memory
        zero3 = parallel.sharding == "zero3"
        itemsize = value_bytes(config)
        units = units_of(config).everything
        weights, gradients, state = state_bytes(units)
        host_bytes = host_state_bytes(config, gradients, state)
        host_seconds_per_byte = 1 / host_rate(hardware)
        memory_rate = _memory_rate(hardware)

        resident_bytes = weights + (state if memory.optimizer == "device" else 0)
        handled_bytes = 0.0
        fsdp_seconds = 0.0
        update_seconds = 0.0
        gather_seconds = 0.0
        for unit, count in units.items():
            eager = reduces_each_time(config, unit)
            if not zero3:
                resident_bytes += count * unit.whole * unit.width
            if not eager:
                resident_bytes += count * 4 * unit.trained
            elif memory.gradients == "device":
                resident_bytes += count * 4 * unit.trained_shard

            # The bytes that are read and written for each value: by the passes, the reduction and zero3's gathers.
            bytes_per_value = 4 * unit.width + 8 + (12 if eager else 0) + (8 if zero3 else 0)
            handled_bytes += count * unit.whole * bytes_per_value
            if eager and memory.gradients == "host":  # As the memory traffic that would take as long.
                handled_bytes += count * 8 * unit.trained_shard * host_seconds_per_byte * memory_rate

            is_experts = unit.kind == "experts"
            shard_share, replica_share = sharding_shares(config, hardware, unit.sharding, experts=is_experts)
            sent = sharding_bytes(config, unit)
            hops = unit.sharding.shards - 1
            collectives = (1 if eager else 0) + (2 if zero3 else 0)
            fsdp_seconds += count * (
                _link_seconds(hardware, sent.per_micro_batch, shard_share) + hops * collectives * HOP_SECONDS
            )
            if zero3:
                one_gather = _link_seconds(hardware, (unit.whole - unit.shard) * unit.width, shard_share)
                gather_seconds += count * (one_gather + hops * HOP_SECONDS)
            update_seconds += count * (
                _link_seconds(hardware, sent.per_step, shard_share)
                + _link_seconds(hardware, sent.among_replicas, replica_share)
            )

        muon_seconds = muon.flops(config, units) / (hardware.peak_flops(itemsize) * ARITHMETIC)
        update_seconds += muon_seconds + 2 * host_bytes * host_seconds_per_byte
        update_seconds += _link_seconds(
            hardware, optimizer_bytes(config, units), optimizer_share(config, hardware, units)
        )
        update_seconds += 4 * (weights + state) / memory_rate

        ep_share = network_shares(config, hardware)["ep"]
        balanced = parallel.balanced_experts and parallel.ep > 1
        expert_copy_seconds = 0.0
        if balanced:
            copies = min(BORROWED, model.num_experts // parallel.ep)
            expert_bytes = 3 * model.routed_expert_hidden_size * model.moe_intermediate_size * itemsize
            moe_layers = sum(count for unit, count in units.items() if unit.kind == "experts")
            expert_copy_seconds = _link_seconds(hardware, copies * expert_bytes * moe_layers, 1.0 if ep_share else 0.0)
        return cls(
            resident_bytes=resident_bytes,
            buffer_bytes=max(unit.whole * (4 + unit.width * (2 if zero3 else 1)) for unit in units),
            host_bytes=host_bytes,
            handling_seconds=handled_bytes / memory_rate,
            fsdp_seconds=fsdp_seconds,
            expert_copy_seconds=expert_copy_seconds,
            update_seconds=update_seconds,
            dispatch_seconds_per_byte=_link_seconds(hardware, 1 - 1 / parallel.ep, ep_share),
            imbalance=1 if balanced or parallel.ep == 1 else IMBALANCE,
            fetch_seconds=gather_seconds + expert_copy_seconds,
        )


@dataclass(frozen=True)
class PipelineCost:
    """The cost of the pipeline. It depends on how the layers are split among its ranks, and on the schedule."""

    micro_batches: int
    flops_share: float
    """The busiest rank's share of the model's FLOPs."""
    layer_share: float
    """The largest share of the layers that one rank has."""
    bubble: float
    """The idle time, in micro-batches."""
    send_seconds_per_byte: float
    """The time to pass one micro-batch between the stages, for each byte of one residual tensor."""
    layers_in_flight: float
    """The most layers, over all micro-batches, whose activations one rank holds at a time."""
    layers_deferred: float
    """The same for layers whose weight gradients a zero-bubble schedule has deferred."""
    residuals_in_flight: float
    """The most residual tensors that one rank has received and still holds."""

    @classmethod
    def of(cls, config: Config, phase: PhaseSettings, hardware: Hardware) -> PipelineCost:
        parallel = config.parallel
        model = config.model
        pp = parallel.pp
        virtual = parallel.virtual_stages
        zero_bubble = parallel.schedule == "zero_bubble"
        count = micro_batches(config, phase)
        stages = stage_layers(config)
        costs = layer_costs(model, phase.seq_len)
        # The residual tensors that cross each boundary between stages, with none before the first or after the last.
        sent = [
            0,
            *(len(incoming_residuals(stages, n, pp, model.attn_res_block_size)) for n in range(1, len(stages))),
            0,
        ]
        # These three are by rank.
        layers = [sum(map(len, stages[rank::pp])) for rank in range(pp)]
        flops = [sum(sum(costs[stage.start : stage.stop]) for stage in stages[rank::pp]) for rank in range(pp)]
        in_flight = [
            min(count, (pipeline_order.warm_up(parallel.schedule, rank, pp, virtual, count) + 1) / virtual)
            for rank in range(pp)
        ]
        # A zero-bubble schedule fills two thirds of the bubble. With few micro-batches, the time that one of them
        # takes through all stages is the limit instead.
        usual_bubble = (pp - 1) / virtual / (3 if zero_bubble else 1)
        least_bubble = pp * (2 / 3 if zero_bubble else 1) + (count - 1) / virtual - count
        return cls(
            micro_batches=count,
            flops_share=max(flops) / sum(costs),
            layer_share=max(layers) / model.num_hidden_layers,
            bubble=max(0, usual_bubble, least_bubble) if pp > 1 else 0,
            send_seconds_per_byte=_link_seconds(hardware, 2 * sum(sent) / pp, network_shares(config, hardware)["pp"]),
            layers_in_flight=max(n * held for n, held in zip(layers, in_flight, strict=True)),
            layers_deferred=layers[-1] * min(count, pp / virtual) if zero_bubble else 0,
            residuals_in_flight=max(sum(sent[rank:-1:pp]) * held for rank, held in enumerate(in_flight)),
        )


def step_seconds(compute: ComputeCost, weights: WeightCost, pipeline: PipelineCost) -> dict[str, float]:
    """Returns the time of a step on the busiest rank, by what it is spent on."""
    # First the times of one micro-batch through the whole model.
    computing = compute.launch_seconds + compute.compute_seconds + weights.handling_seconds
    computing += compute.expert_seconds * (weights.imbalance - 1)
    dispatching = compute.dispatched_bytes * weights.dispatch_seconds_per_byte * weights.imbalance
    exchanging = compute.exchange_seconds + dispatching + 3 * weights.expert_copy_seconds
    # FSDP shares the links with the collectives of tp, cp and ep (`exchanging`), so only computing hides it.
    waiting = max(0.0, weights.fsdp_seconds - computing, compute.offload_seconds - computing - exchanging)

    passes = pipeline.micro_batches * pipeline.flops_share
    sending = pipeline.send_seconds_per_byte * compute.residual_bytes
    return {
        "compute": passes * computing,
        "exchanges": passes * exchanging + pipeline.micro_batches * sending,
        "waiting": passes * waiting,
        "bubble": pipeline.bubble * (pipeline.flops_share * (computing + exchanging + waiting) + sending),
        "update": weights.update_seconds * pipeline.layer_share,
    }
