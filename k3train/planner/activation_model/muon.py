"""The traffic, FLOPs and working memory of distributed Muon. It mirrors `optim/muon_plan.py`.

Muon orthogonalizes each *block* (a matrix, a head or an expert) on one rank, the block's *owner*. The owner fetches the
slices that other ranks hold, and sends the update back. The owners' work is assumed to be even.
"""

from __future__ import annotations

import functools
import math
from collections import Counter

from k3train.config import Config
from k3train.parallel.rank_grid import RankGrid
from k3train.planner.activation_model.weights import PlannedWeight, Unit, value_bytes

_ROUND_VALUES = 1 << 26  # The most that a rank orthogonalizes in one round.
_CACHED_VALUES = 1 << 18  # The most that a CPU works on at a time.


def _placements(weight: PlannedWeight, tp: int, ep: int) -> int:
    """Returns the number of parts into which tensor or expert parallelism splits a weight."""
    return {"": 1, "experts": ep}.get(weight.cut, tp)


def _spans_tensor_ranks(weight: PlannedWeight) -> bool:
    """Whether each of the weight's blocks has a part on every tensor-parallel rank."""
    return weight.cut == "columns" or weight.block > weight.rows


@functools.lru_cache(maxsize=4096)
def _values_by_slices(weight: PlannedWeight, shards: int, tp: int, ep: int) -> Counter[int]:
    """Counts a weight's values, on all ranks, by the number of slices into which their block is divided."""
    placements = _placements(weight, tp, ep)
    block = min(weight.block, weight.rows)
    shard_rows = -(-weight.rows // shards)
    across = placements if _spans_tensor_ranks(weight) else 1
    values = Counter[int]()
    for start in range(0, weight.rows, block):
        # The key is the number of FSDP shards that the block's rows touch, times its tensor-parallel parts.
        values[((start + block - 1) // shard_rows - start // shard_rows + 1) * across] += (
            placements * block * weight.columns
        )
    return values


@functools.lru_cache(maxsize=4096)
def travelling_values(unit: Unit, tp: int, ep: int) -> float:
    """Returns the values of a unit that all ranks together send in a step.

    A block's owner fetches the slices that it lacks, and returns the update to every other rank that holds one.
    """
    total = 0.0
    for weight, count in Counter(w for w in unit.weights if w.block).items():
        copies = unit.sharding.replicas * (1 if weight.cut else tp)
        for slices, values in _values_by_slices(weight, unit.sharding.shards, tp, ep).items():
            # The owner fetches 1 - 1/slices of a block, and returns copies - 1/slices of it.
            total += count * values * (1 + copies - 2 / slices)
    return total


@functools.lru_cache(maxsize=4096)
def _relayed_share(holders: int, stride: int, width: int) -> float:
    """Returns the share of the pairs of ranks that need a relay, among `holders` ranks that are `stride` apart.

    A pair needs one if it shares neither a row nor a column of the `RankGrid`, which has this `width`.

    A relay is a third rank that passes the message on, so that no rank has too many peers.
    """
    pairs = 0.0
    for distance in range(1, holders):
        if distance * stride % width:
            pairs += 2 * (holders - distance) * min(1, distance * stride / width)
    return pairs / holders**2


@functools.lru_cache(maxsize=4096)
def _relayed_values(unit: Unit, tp: int, ep: int, width: int) -> float:
    """Returns the part of `travelling_values` that takes a second hop, in a `RankGrid` of this `width`."""
    total = 0.0
    replicas = unit.sharding.replicas
    for weight, count in Counter(w for w in unit.weights if w.block).items():
        if weight.cut == "experts":
            stride = ep
        elif weight.cut and _spans_tensor_ranks(weight):
            stride = 1
        else:
            stride = tp
        # Every tensor-parallel rank has a replicated weight. One of them supplies it, and all get its update.
        copies = 1 if weight.cut else tp
        for slices, values in _values_by_slices(weight, unit.sharding.shards, tp, ep).items():
            fetched = _relayed_share(slices, stride, width)
            returned = _relayed_share(slices * copies, stride // copies, width)
            columns = min(slices * copies, width // math.gcd(width, stride // copies))
            to_other_replicas = (replicas - 1) * (1 - 1 / columns)
            total += count * values * (fetched + copies * (returned + to_other_replicas))
    return total


def relayed_bytes(config: Config, units: Counter[Unit]) -> float:
    """Returns the bytes that a rank passes on for others, as the mean over its stage."""
    parallel = config.parallel
    grid = RankGrid.of((parallel.dp or 1) * parallel.tp * parallel.cp)
    if grid.width == 1:
        return 0.0
    total = sum(
        copies * unit.width * _relayed_values(unit, parallel.tp, parallel.ep, grid.width)
        for unit, copies in units.items()
    )
    return total / grid.ranks


@functools.lru_cache(maxsize=4096)
def _values_by_shape(unit: Unit, tp: int, ep: int) -> Counter[tuple[int, int]]:
    """Counts a unit's values, on all ranks, by the shape of their block."""
    shapes = Counter[tuple[int, int]]()
    for weight in (w for w in unit.weights if w.block):
        placements = _placements(weight, tp, ep)
        shape = weight.matrix or (weight.block, weight.columns * (placements if weight.cut == "columns" else 1))
        shapes[shape] += placements * weight.rows * weight.columns
    return shapes


def _owned_values(config: Config, units: Counter[Unit]) -> dict[tuple[int, int], float]:
    """Returns the values that one rank owns, over all its units, by the shape of their block."""
    parallel = config.parallel
    owned = dict[tuple[int, int], float]()
    for unit, copies in units.items():
        for shape, values in _values_by_shape(unit, parallel.tp, parallel.ep).items():
            owned[shape] = owned.get(shape, 0) + copies * values / ((parallel.dp or 1) * parallel.tp * parallel.cp)
    return owned


def flops(config: Config, units: Counter[Unit]) -> float:
    """Returns one rank's FLOPs. A Newton-Schulz iteration on a × b, with a ≤ b, costs 4·a²·b + 2·a³."""
    iteration = sum(
        values * min(shape) * (4 + 2 * min(shape) / max(shape))
        for shape, values in _owned_values(config, units).items()
    )
    return iteration * config.optim.newton_schulz_steps


def working_bytes(config: Config, units: Counter[Unit], *, gpu: bool) -> float:
    """Returns the most temporary memory that a rank needs in a round.

    It holds the round's blocks. Beside them it has either the blocks of one shape as a batch, with Newton-Schulz's
    terms, or the buffers of the exchange.
    """
    owned = {shape: max(values, shape[0] * shape[1]) for shape, values in _owned_values(config, units).items()}
    most = max([_ROUND_VALUES, *(rows * columns for rows, columns in owned)])
    assembled = min(most, sum(owned.values()))
    batches = 0.0
    for (rows, columns), values in owned.items():
        batch = min(values, max(_ROUND_VALUES, rows * columns))
        part = batch if gpu else min(batch, max(_CACHED_VALUES, rows * columns))
        # The previous batch, which is not yet freed.
        before = max((other for other in owned.values() if other != values), default=0)
        batches = max(
            batches, min(assembled, batch + before) + part * (2 + 2 * min(rows, columns) / max(rows, columns))
        )
    travels = any(travelling_values(unit, config.parallel.tp, config.parallel.ep) for unit in units)
    return value_bytes(config) * (assembled + max(batches, assembled if travels else 0))
