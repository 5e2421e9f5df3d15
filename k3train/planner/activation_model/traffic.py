"""The bytes that a rank sends to other ranks in a step, by axis, as the mean over the ranks of its pipeline rank.

Among n ranks an all-gather or a reduce-scatter sends (n − 1)/n of the whole, and an all-reduce twice that.
"""

from __future__ import annotations

from collections import Counter

from k3train.config import Config
from k3train.planner.activation_model.fsdp import reduces_each_time
from k3train.planner.activation_model.muon import relayed_bytes, travelling_values
from k3train.planner.activation_model.rank_memory import RankMemory, micro_batches, tally_bytes
from k3train.planner.activation_model.weights import Unit, units_of

AXES = ("dp", "tp", "cp", "ep", "pp", "sequence", "optimizer")
_SCALARS = 24  # The bytes of the gradient's norm, the largest score and the loads.


def all_reduced(size: float, ranks: int) -> float:
    return 2 * size * (ranks - 1) / ranks


def step_traffic(rank: RankMemory) -> dict[str, float]:
    config = rank.config
    parallel = rank.config.parallel
    count = micro_batches(rank.config, rank.stage)
    sent = dict.fromkeys(AXES, 0.0)
    for stage, passes in rank.passes.items():
        for axis, size in passes.sent.items():
            sent["ep" if axis == "loans" else axis] += size * count
        sent["pp"] += (len(rank.sent_to(stage)) + len(rank.sent_to(stage + 1))) * rank.source_bytes * count
    for unit, copies in rank.units.items():
        each_time, *once = sharding_bytes(config, unit)
        sent["dp"] += copies * (each_time * count + sum(once))
        if unit.kind != "experts":
            whole = sum(w.rows * w.columns for w in unit.weights if not w.cut) / unit.sharding.shards
            sent["tp"] += copies * all_reduced(4 * whole, parallel.tp)
    if count > 1 and rank.number == parallel.pp - 1 and parallel.schedule == "1f1b":
        # In the last backward pass FSDP sends for one unit that nothing uses.
        spare = units_of(config).mtp if config.model.num_nextn_predict_layers else units_of(config).head
        sent["dp"] += (spare.whole - spare.shard) * spare.width
    sent["optimizer"] = optimizer_bytes(config, rank.units)
    return sent


def sharding_bytes(config: Config, unit: Unit) -> tuple[float, float, float]:
    """Among a unit's shards, for each micro-batch and once in a step; and among its replicas, once."""
    gather = (unit.whole - unit.shard) * unit.width
    reduce = (unit.trained - unit.trained_shard) * 4
    frees = config.parallel.sharding == "zero3"
    eager = reduces_each_time(config, unit)
    among_replicas = all_reduced(4 * unit.trained_shard, unit.sharding.replicas)
    return 2 * gather * frees + reduce * eager, gather * (not frees) + reduce * (not eager), among_replicas


def optimizer_bytes(config: Config, units: Counter[Unit]) -> float:
    """Muon's blocks on their way to their owners and back, and the routers' tallies."""
    parallel = config.parallel
    total = 0.0
    ranks = (parallel.dp or 1) * parallel.tp * parallel.cp
    for unit, copies in units.items():
        total += copies * unit.width * travelling_values(unit, parallel.tp, parallel.ep) / ranks
        if unit.kind == "experts":
            total += copies * all_reduced(tally_bytes(config), ranks)
    return total + relayed_bytes(config, units) + all_reduced(_SCALARS, ranks * parallel.pp)
