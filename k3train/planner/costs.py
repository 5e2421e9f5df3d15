"""A layout's time and rough memory, in three parts that the search can vary apart. No figure here is from a GPU.

An operation takes the longer of its arithmetic and its memory traffic. Exchanges along tp, cp, ep and pp hold up the
passes. FSDP's transfers and the copies of activations to the host run beside them.
"""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from k3train.config import Config
from k3train.config.flops import layer_flops
from k3train.config.phases import PhaseSettings
from k3train.config.pipeline_split import incoming, layer_costs, stage_layers
from k3train.parallel.rank_grid import RankGrid
from k3train.planner.activation_model import muon, pipeline_order
from k3train.planner.activation_model.fsdp import reduces_each_time
from k3train.planner.activation_model.layers import trace_layer
from k3train.planner.activation_model.rank_memory import micro_batches, state_bytes
from k3train.planner.activation_model.sizes import Conditions, MicroBatchSizes
from k3train.planner.activation_model.traffic import optimizer_bytes, sharding_bytes
from k3train.planner.activation_model.usage import Usage
from k3train.planner.activation_model.weights import Sharding, Unit, units_for, units_of, value_bytes
from k3train.planner.hardware import Hardware

# The shares of the peak rates that are assumed.
ARITHMETIC = 0.65
BANDWIDTH = 0.8
LAUNCH_SECONDS = HOP_SECONDS = 5e-6  # For each operation, and for each rank of one of FSDP's rings.
# Without balanced experts, the busiest expert rank's pairs over the mean. With them, the experts borrowed in a layer.
IMBALANCE = 1.2
BORROWED = 2
_FLOAT32_RATE = 1 / 16  # It does not use the tensor cores.


def flop_rate(hardware: Hardware, width: int) -> float:
    return hardware.tflops * 1e12 * (1 if width == 2 else _FLOAT32_RATE)


def network_shares(config: Config, hardware: Hardware) -> dict[str, float]:
    """By axis. FSDP has its own groups for the experts, which `WeightCost` takes into account."""
    p = config.parallel
    share = hardware.network_share
    stage = (p.dp or 1) * p.tp * p.cp
    return {
        "tp": share(p.tp, 1),
        "cp": share(p.cp, p.tp, all_to_all=True),
        "ep": share(p.ep, 1, all_to_all=True),
        "pp": share(p.pp, stage),
        "sequence": share(p.tp * p.cp, 1, all_to_all=True),
    }


def optimizer_share(config: Config, hardware: Hardware, units: Counter[Unit]) -> float:
    """The part of `optimizer_bytes` that goes over the network. Muon's relays add a hop within a row of its grid."""
    p = config.parallel
    grid = RankGrid.of((p.dp or 1) * p.tp * p.cp)
    between_rows = hardware.network_share(grid.ranks, 1, all_to_all=True)
    if not (relayed := muon.relayed_bytes(config, units)):
        return between_rows
    within_rows = hardware.network_share(grid.width, 1, all_to_all=True)
    return between_rows + (within_rows - between_rows) * relayed / optimizer_bytes(config, units)


def sharding_shares(config: Config, hardware: Hardware, sharding: Sharding, *, experts: bool) -> tuple[float, float]:
    """Among a unit's shards, and among its replicas."""
    stride = config.parallel.ep if experts else config.parallel.tp
    return hardware.network_share(sharding.shards, stride), hardware.network_share(
        sharding.replicas, stride * sharding.shards
    )


def _link_seconds(hardware: Hardware, size: float, network: float) -> float:
    rates = max(network / hardware.network_bandwidth, (1 - network) / hardware.nvlink_bandwidth)
    return size * rates / 1e9 / BANDWIDTH


class ComputeCost(NamedTuple):
    """One micro-batch through the whole model, on one rank of each stage. It depends on the tokens and the policies."""

    launching: float
    seconds: float
    exchanging: float  # Along tp and cp.
    in_experts: float
    dispatched: float  # Bytes, those that stay on the rank included.
    offloading: float
    source: float  # The bytes of one AttnRes source.
    saved: float  # The rest are bytes for a layer.
    offloaded: float
    working: float

    @classmethod
    def of(cls, config: Config, stage: PhaseSettings, conditions: Conditions, hardware: Hardware) -> ComputeCost:
        sizes = MicroBatchSizes.of(config, stage, conditions)
        # Any degree above 1 has the same operations, and all but their number grows with the rows.
        launching, *one_row = _work(replace(sizes, rows=1, ep=min(sizes.ep, 2), balanced=False), hardware)
        return cls(launching, *(size * sizes.rows for size in one_row))


@functools.lru_cache(maxsize=4096)
def _work(sizes: MicroBatchSizes, hardware: Hardware) -> ComputeCost:
    m = sizes.model
    alone = Sharding()
    units = units_for(m, sizes.width, sizes.tp, sizes.ep, alone, alone, frozenset())
    flops = layer_flops(m, sizes.length / 2)
    arithmetic = flop_rate(hardware, sizes.width) * ARITHMETIC
    memory = hardware.memory_bandwidth * 1e9 * BANDWIDTH
    shares = {
        "tp": hardware.network_share(sizes.tp, 1),
        "cp": hardware.network_share(sizes.cp, sizes.tp, all_to_all=True),
    }
    totals = Counter[str]()
    working = 0.0
    mla = m.mla_layers
    # The last layer with each kind of mixer stands for all that have it.
    for alike in filter(None, ([n for n in range(m.num_hidden_layers) if n not in mla], mla)):
        passes = trace_layer(sizes, units, alike[-1])
        usage = Usage()
        each = {}
        count = len(alike)
        for stretch, _ in passes.forward:
            usage.follow(stretch)
        each["saved"] = usage.total
        each["offloaded"] = passes.offloaded
        for stretch, _ in passes.backward:
            usage.follow(stretch)
        working = max(working, usage.peak - each["saved"])
        each["seconds"] = 0
        each["experts"] = 0
        for op, times in passes.work:
            moved = sum(x.size for x in op.inputs) + op.made[0].size + op.scratch / 2
            seconds = times * max(op.flops / arithmetic, moved / memory)
            each["seconds"] += seconds
            each["experts"] += seconds * bool(op.gradient and op.gradient[1].kind == "experts")
        each["seconds"] += passes.rounded * 8 / memory
        each["exchanging"] = sum(_link_seconds(hardware, passes.sent[axis], share) for axis, share in shares.items())
        each["launches"] = sum(times for _, times in passes.work)
        each["dispatched"] = 2 * passes.sent["ep"]
        totals.update({name: value * count for name, value in each.items()})
    ends = (sum(layer_costs(m, sizes.length)) - sum(flops)) * sizes.own / arithmetic
    return ComputeCost(
        totals["launches"] * LAUNCH_SECONDS,
        totals["seconds"] + ends,
        totals["exchanging"],
        totals["experts"],
        totals["dispatched"],
        totals["offloaded"] * 2 / (hardware.host_bandwidth * 1e9 * BANDWIDTH),
        sizes.own * m.hidden_size * sizes.width,
        totals["saved"] / m.num_hidden_layers,
        totals["offloaded"] / m.num_hidden_layers,
        working,
    )


@dataclass(frozen=True)
class WeightCost:
    """The whole model's weights, as if one pipeline rank had them all. It depends on how they are sharded and kept."""

    resident: float
    passing: float  # The buffers of the units that are being gathered and reduced.
    host: float
    handling: float  # Seconds for each micro-batch, to read the weights and add up their gradients.
    sharding: float  # The same, to gather and reduce.
    lending: float  # The same, for each pass over borrowed experts.
    updating: float  # Seconds for each step.
    dispatching: float  # Seconds for each byte.
    imbalance: float
    fetching: float  # Seconds for each forward pass alone, to gather weights under zero3 and to borrow experts.

    @classmethod
    def of(cls, config: Config, hardware: Hardware) -> WeightCost:
        p = config.parallel
        m = config.model
        memory = config.memory
        width = value_bytes(config)
        units = units_of(config).everything
        weights, gradients, state = state_bytes(units)
        on_host = state * (memory.optimizer == "host") + gradients * (memory.gradients == "host")
        to_host = 1 / (hardware.host_bandwidth * 1e9 * BANDWIDTH)
        shares = network_shares(config, hardware)
        resident = weights + state * (memory.optimizer == "device")
        handled = 0.0
        sharding = 0.0
        updating = 0.0
        gathering = 0.0
        for unit, count in units.items():
            eager = reduces_each_time(config, unit)
            resident += count * unit.whole * unit.width * (p.sharding != "zero3")
            resident += count * 4 * (unit.trained_shard * (memory.gradients == "device") if eager else unit.trained)
            handled += count * unit.whole * (4 * unit.width + 8 + (12 * eager + 8 * (p.sharding == "zero3")))
            handled += (
                count * 8 * unit.trained_shard * eager * (memory.gradients == "host") * to_host * _memory_rate(hardware)
            )
            among_shards, among_replicas = sharding_shares(
                config, hardware, unit.sharding, experts=unit.kind == "experts"
            )
            each_time, once, replicas = sharding_bytes(config, unit)
            hops = (unit.sharding.shards - 1) * (eager + 2 * (p.sharding == "zero3"))
            sharding += count * (_link_seconds(hardware, each_time, among_shards) + hops * HOP_SECONDS)
            whole = _link_seconds(hardware, (unit.whole - unit.shard) * unit.width, among_shards)
            gathering += count * (whole + (unit.sharding.shards - 1) * HOP_SECONDS) * (p.sharding == "zero3")
            updating += count * (
                _link_seconds(hardware, once, among_shards) + _link_seconds(hardware, replicas, among_replicas)
            )
        updating += muon.flops(config, units) / (flop_rate(hardware, width) * ARITHMETIC) + 2 * on_host * to_host
        updating += _link_seconds(hardware, optimizer_bytes(config, units), optimizer_share(config, hardware, units))
        updating += 4 * (weights + state) / _memory_rate(hardware)
        balanced = p.balanced_experts and p.ep > 1
        borrowed = min(BORROWED, m.num_experts // p.ep) * 3 * m.routed_expert_hidden_size * m.moe_intermediate_size
        moe_layers = sum(count for unit, count in units.items() if unit.kind == "experts")
        lending = _link_seconds(hardware, borrowed * width * moe_layers * balanced, float(shares["ep"] > 0))
        return cls(
            resident,
            max(unit.whole * (4 + unit.width * (2 if p.sharding == "zero3" else 1)) for unit in units),
            on_host,
            handled / _memory_rate(hardware),
            sharding,
            lending,
            updating,
            _link_seconds(hardware, 1 - 1 / p.ep, shares["ep"]),
            1 if balanced or p.ep == 1 else IMBALANCE,
            gathering + lending,
        )


def _memory_rate(hardware: Hardware) -> float:
    return hardware.memory_bandwidth * 1e9 * BANDWIDTH


@dataclass(frozen=True)
class PipelineCost:
    """How the layers are dealt to the pipeline ranks, and the order of their work."""

    micro_batches: int
    busiest: float  # Its share of the FLOPs.
    fullest: float  # The largest share of the layers.
    bubble: float  # In micro-batches.
    sending: float  # Seconds for a micro-batch, for each byte of a source.
    layers_in_flight: float
    layers_deferred: float
    sources_in_flight: float

    @classmethod
    def of(cls, config: Config, stage: PhaseSettings, hardware: Hardware) -> PipelineCost:
        p = config.parallel
        m = config.model
        count = micro_batches(config, stage)
        ranges = stage_layers(config)
        costs = layer_costs(m, stage.seq_len)
        sent = [0, *(len(incoming(ranges, n, p.pp, m.attn_res_block_size)) for n in range(1, len(ranges))), 0]
        layers = [sum(map(len, ranges[rank :: p.pp])) for rank in range(p.pp)]
        shares = [sum(sum(costs[r.start : r.stop]) for r in ranges[rank :: p.pp]) / sum(costs) for rank in range(p.pp)]
        v = p.virtual_stages
        split = p.schedule == "zero_bubble"
        ahead = [min(count, (pipeline_order.warm_up(p.schedule, rank, p.pp, v, count) + 1) / v) for rank in range(p.pp)]
        # A split backward pass fills two thirds of the bubble. No schedule beats one micro-batch's way through.
        bubble = max((p.pp - 1) / v / (3 if split else 1), p.pp * (2 / 3 if split else 1) + (count - 1) / v - count)
        return cls(
            count,
            max(shares),
            max(layers) / m.num_hidden_layers,
            max(0, bubble) if p.pp > 1 else 0,
            _link_seconds(hardware, 2 * sum(sent) / p.pp, network_shares(config, hardware)["pp"]),
            max(n * held for n, held in zip(layers, ahead, strict=True)),
            layers[-1] * min(count, p.pp / v) * split,
            max(sum(sent[rank : -1 : p.pp]) * held for rank, held in enumerate(ahead)),
        )


def step_seconds(work: ComputeCost, state: WeightCost, pipe: PipelineCost) -> dict[str, float]:
    """By what they are spent on."""
    computing, exchanging, waiting = _micro_batch(work, state)
    busy = pipe.micro_batches * pipe.busiest
    sending = pipe.sending * work.source
    return {
        "compute": busy * computing,
        "exchanges": busy * exchanging + pipe.micro_batches * sending,
        "waiting": busy * waiting,
        "bubble": pipe.bubble * (pipe.busiest * (computing + exchanging + waiting) + sending),
        "update": state.updating * pipe.fullest,
    }


def _micro_batch(work: ComputeCost, state: WeightCost) -> tuple[float, float, float]:
    computing = work.launching + work.seconds + state.handling + work.in_experts * (state.imbalance - 1)
    exchanging = work.exchanging + work.dispatched * state.dispatching * state.imbalance + 3 * state.lending
    # FSDP shares the links with the exchanges, so only computing hides it.
    return computing, exchanging, max(0.0, state.sharding - computing, work.offloading - computing - exchanging)
