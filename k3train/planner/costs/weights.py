"""The time and the memory that follow from where the weights, their gradients and the optimizer state are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from k3train.config import Config
from k3train.config.parallel_checks import world_size
from k3train.planner.activation_model import muon
from k3train.planner.activation_model.fsdp import reduces_each_time
from k3train.planner.activation_model.rank_memory import host_state_bytes, state_bytes
from k3train.planner.activation_model.sizes import Conditions
from k3train.planner.activation_model.traffic import optimizer_bytes, sharding_bytes
from k3train.planner.activation_model.weights import PACKED_BYTES, Unit, units_of, value_bytes
from k3train.planner.costs.dispatch import DispatchCost
from k3train.planner.costs.links import link_seconds, optimizer_share, sharding_shares
from k3train.planner.hardware import Hardware, Rates

_STEP_COLLECTIVES = 5  # The all-reduces of a few numbers in every step, such as the gradient's norm.


@dataclass(frozen=True)
class WeightCost:
    """The cost of the whole model's weights, as if one pipeline rank had them all. Times are for one micro-batch."""

    resident_bytes: float
    """What stays on the device during the passes."""
    buffer_bytes: float
    """The buffers of the FSDP unit that is being gathered and reduced."""
    host_bytes: float
    handling_seconds: float
    """The time of the kernels that copy, cast and add up whole weights and gradients."""
    expert_read_seconds: float
    """The time to read the routed experts' weights once. With few tokens, that is what their matmuls take."""
    trains_experts: bool
    """Whether those weights are not LoRA's base."""
    unpack_seconds: float
    """The time to unpack them from MXFP4 once."""
    fsdp_seconds: float
    """The time of FSDP's all-gathers and reductions."""
    expert_fsdp_seconds: float
    """The part of `fsdp_seconds` for the routed experts."""
    host_seconds: float
    """The time to copy the gradients to the host, and again to copy them back."""
    update_seconds: float
    """The time, once in a step, of the optimizer and of the collectives that run only then."""
    fetch_seconds: float
    """The time to fetch weights for one forward pass alone, under zero3 or with balanced experts."""
    dispatch: DispatchCost
    uneven: bool
    """Whether the busiest expert rank sets the pace, as it does without balanced experts."""

    @classmethod
    def of(cls, config: Config, conditions: Conditions, hardware: Hardware) -> WeightCost:
        memory = config.memory
        rates = hardware.rates
        units = units_of(config).everything
        weights, gradients, state = state_bytes(units)
        terms = [[count * term for term in _unit_cost(config, hardware, rates, unit)] for unit, count in units.items()]
        sums = _UnitCost(*map(sum, zip(*terms, strict=True)))
        host_bytes = host_state_bytes(config, gradients, state)
        muon_seconds = muon.flops(config, units) / (rates.matmul if value_bytes(config) == 2 else rates.float32)
        exchange = link_seconds(rates, optimizer_bytes(config, units), optimizer_share(config, hardware, units))
        updated = gradients if config.lora else weights
        update = muon_seconds + exchange + 2 * host_bytes / rates.host + 4 * (updated + state) / rates.memory
        moe_layers = sum(count for unit, count in units.items() if unit.kind == "experts")
        # Each router's statistics go around a ring of all the stage's ranks.
        stage_ranks = world_size(config) // config.parallel.pp
        update += (moe_layers + _STEP_COLLECTIVES) * (stage_ranks - 1) * rates.hop_latency
        dispatch = DispatchCost.of(config, conditions, hardware, moe_layers)
        packed = sum(unit.packed * count for unit, count in units.items())
        return cls(
            resident_bytes=weights + (state if memory.optimizer == "device" else 0) + sums.resident_bytes,
            buffer_bytes=max(_buffer_bytes(config, unit) for unit in units),
            host_bytes=host_bytes,
            handling_seconds=sums.handled_bytes / rates.memory + dispatch.copy_kernel_seconds,
            expert_read_seconds=sums.expert_bytes / rates.memory,
            trains_experts=not config.lora,
            unpack_seconds=packed * (PACKED_BYTES + value_bytes(config)) / rates.memory,
            fsdp_seconds=sums.fsdp_seconds,
            expert_fsdp_seconds=sums.expert_fsdp_seconds,
            host_seconds=sums.to_host_bytes / rates.host,
            update_seconds=update + sums.update_seconds,
            fetch_seconds=sums.gather_seconds + dispatch.copy_seconds,
            dispatch=dispatch,
            uneven=config.parallel.ep > 1 and not dispatch.copy_seconds,
        )


def _buffer_bytes(config: Config, unit: Unit) -> float:
    """Returns the buffers of a unit's all-gather and reductions, and one of its three stacks if those are unpacked."""
    reduced = unit.trained if config.lora else unit.whole
    reductions = 2 if config.parallel.sharding == "zero3" else 1
    return unit.gathered_bytes + 4 * reductions * reduced + unit.packed / 3 * unit.width


class _UnitCost(NamedTuple):
    """The terms of a `WeightCost` that are sums over the FSDP units."""

    resident_bytes: float
    handled_bytes: float
    expert_bytes: float
    to_host_bytes: float
    fsdp_seconds: float
    expert_fsdp_seconds: float
    gather_seconds: float
    update_seconds: float


def _unit_cost(config: Config, hardware: Hardware, rates: Rates, unit: Unit) -> _UnitCost:
    zero3 = config.parallel.sharding == "zero3"
    eager = reduces_each_time(config, unit)
    on_host = config.memory.gradients == "host"
    is_experts = unit.kind == "experts"
    shard_share, replica_share = sharding_shares(config, hardware, unit.sharding, experts=is_experts)
    sent = sharding_bytes(config, unit)
    least = (unit.sharding.shards - 1) * rates.hop_latency
    gather = max(least, link_seconds(rates, unit.gathered_bytes * (1 - 1 / unit.sharding.shards), shard_share))
    reduce = max(least, link_seconds(rates, (unit.trained - unit.trained_shard) * 4, shard_share))

    # The bytes that kernels read and write. FSDP copies what it gathers or reduces, twice if it shards experts' rows.
    copies = 4 if unit.by_rows else 2
    gathering = copies * unit.gathered_bytes + 2 * unit.saved_bytes
    reducing = copies * unit.trained * 4 + 12 * unit.trained_shard
    handled = 2 * zero3 * gathering + eager * reducing
    if unit.kind == "table":  # Its gradient is made whole, and then added to the sum.
        handled += unit.trained * (4 * unit.width + (0 if eager else 8))
    if config.train.fp8_matmuls and unit.kind in ("layer", "experts"):  # Both passes cast it.
        handled += 8 * unit.whole
    fsdp = 2 * zero3 * gather + eager * reduce
    once = (not zero3) * gathering + (not eager) * reducing
    gradient = (0 if on_host else 4 * unit.trained_shard) if eager else 4 * unit.trained
    sending_once = link_seconds(rates, sent.per_step, shard_share) + link_seconds(
        rates, sent.among_replicas, replica_share
    )
    return _UnitCost(
        resident_bytes=(0 if zero3 else unit.gathered_bytes) + gradient,
        handled_bytes=handled,
        expert_bytes=is_experts * unit.whole * unit.width,
        to_host_bytes=4 * unit.trained_shard if eager and on_host else 0,
        fsdp_seconds=fsdp,
        expert_fsdp_seconds=is_experts * fsdp,
        gather_seconds=zero3 * gather,
        update_seconds=sending_once + once / rates.memory,
    )
