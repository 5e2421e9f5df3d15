"""Estimates the bytes that a rank sends in a step, by parallel axis, as the mean over the ranks of its stage.

Among n ranks an all-gather or a reduce-scatter sends (n − 1)/n of the whole, and an all-reduce twice that.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from k3train.config import Config
from k3train.planner.activation_model.fsdp import reduces_each_time
from k3train.planner.activation_model.muon import relayed_bytes, travelling_values
from k3train.planner.activation_model.rank_memory import RankMemory, micro_batches, router_stats_bytes
from k3train.planner.activation_model.weights import Unit

# "sequence" is tp and cp together, the ranks that share a sequence. "dp" is FSDP.
AXES = ("dp", "tp", "cp", "ep", "pp", "sequence", "optimizer")
_SCALARS = 24  # The bytes of the gradient's norm, the largest score and the loads.


def all_reduced(size: float, ranks: int) -> float:
    """Returns the bytes that one rank sends in an all-reduce of `size` bytes."""
    return 2 * size * (ranks - 1) / ranks


def step_traffic(rank: RankMemory) -> dict[str, float]:
    """Returns the bytes that the rank sends in a step, for each of the `AXES`."""
    config = rank.config
    parallel = rank.config.parallel
    count = micro_batches(rank.config, rank.phase)
    sent = dict.fromkeys(AXES, 0.0)
    for stage, passes in rank.passes.items():
        for axis, size in passes.sent.items():
            sent["ep" if axis == "expert_copies" else axis] += size * count
        sent["pp"] += (len(rank.sent_to(stage)) + len(rank.sent_to(stage + 1))) * rank.residual_bytes * count
    for unit, copies in rank.units.items():
        fsdp = sharding_bytes(config, unit)
        sent["dp"] += copies * (fsdp.per_micro_batch * count + (fsdp.per_step + fsdp.among_replicas))
        if unit.kind != "experts":
            replicated = sum(w.rows * w.columns for w in unit.weights if not w.cut) / unit.sharding.shards
            sent["tp"] += copies * all_reduced(4 * replicated, parallel.tp)
    sent["optimizer"] = optimizer_bytes(config, rank.units)
    return sent


class ShardingBytes(NamedTuple):
    """The bytes that a rank sends for one FSDP unit."""

    per_micro_batch: float
    """Among the unit's shards, for each micro-batch."""
    per_step: float
    """Among its shards, once in a step."""
    among_replicas: float
    """Among its replicas under hybrid sharding, once in a step."""


def sharding_bytes(config: Config, unit: Unit) -> ShardingBytes:
    """Returns the bytes of a unit's all-gathers and gradient reductions."""
    gather = unit.gathered_bytes * (1 - 1 / unit.sharding.shards)
    reduce = (unit.trained - unit.trained_shard) * 4
    per_micro_batch = 0.0
    per_step = 0.0
    if config.parallel.sharding == "zero3":
        per_micro_batch += 2 * gather  # For the forward and for the backward pass.
    else:
        per_step += gather
    if reduces_each_time(config, unit):
        per_micro_batch += reduce
    else:
        per_step += reduce
    return ShardingBytes(per_micro_batch, per_step, all_reduced(4 * unit.trained_shard, unit.sharding.replicas))


def optimizer_bytes(config: Config, units: Counter[Unit]) -> float:
    """Returns the bytes that a rank sends in the optimizer's step: mostly Muon's blocks, and the router statistics."""
    parallel = config.parallel
    total = 0.0
    ranks = (parallel.dp or 1) * parallel.tp * parallel.cp
    for unit, copies in units.items():
        total += copies * unit.width * travelling_values(unit, parallel.tp, parallel.ep) / ranks
        if unit.kind == "experts":
            total += copies * all_reduced(router_stats_bytes(config), ranks)
    return total + relayed_bytes(config, units) + all_reduced(_SCALARS, ranks * parallel.pp)
