"""What Muon's rounds send and hold. It follows `optim/muon_plan.py`, with the owners' work taken to be even."""

from __future__ import annotations

import functools
import math
from collections import Counter

from k3train.config import Config
from k3train.parallel.rank_grid import RankGrid
from k3train.planner.activation_model.weights import PlannedWeight, Unit, value_bytes

_ROUND_VALUES = 1 << 26
_CACHED_VALUES = 1 << 18


def _cuts(weight: PlannedWeight, tp: int, ep: int) -> int:
    return {"": 1, "experts": ep}.get(weight.cut, tp)


def _spans_cuts(weight: PlannedWeight) -> bool:
    """Whether each of its blocks has a part on every tensor rank."""
    return weight.cut == "columns" or weight.block > weight.rows


@functools.lru_cache(maxsize=4096)
def _values_by_boxes(weight: PlannedWeight, shards: int, tp: int, ep: int) -> Counter[int]:
    """A weight's values over all cuts, by the number of boxes into which their block is divided."""
    cuts = _cuts(weight, tp, ep)
    block = min(weight.block, weight.rows)
    each = -(-weight.rows // shards)
    across = cuts if _spans_cuts(weight) else 1
    values = Counter[int]()
    for start in range(0, weight.rows, block):
        values[((start + block - 1) // each - start // each + 1) * across] += cuts * block * weight.columns
    return values


@functools.lru_cache(maxsize=4096)
def travelling_values(unit: Unit, tp: int, ep: int) -> float:
    """Over all ranks. A block's owner fetches what it lacks, and returns the update to every other holder."""
    total = 0.0
    for weight, count in Counter(w for w in unit.weights if w.block).items():
        copies = unit.sharding.replicas * (1 if weight.cut else tp)
        for boxes, values in _values_by_boxes(weight, unit.sharding.shards, tp, ep).items():
            total += count * values * (1 + copies - 2 / boxes)
    return total


@functools.lru_cache(maxsize=4096)
def _relayed_share(holders: int, stride: int, width: int) -> float:
    """Of all pairs among `holders` ranks that are `stride` apart, the share in neither one row nor one column."""
    pairs = 0.0
    for distance in range(1, holders):
        if distance * stride % width:
            pairs += 2 * (holders - distance) * min(1, distance * stride / width)
    return pairs / holders**2


@functools.lru_cache(maxsize=4096)
def _relayed_values(unit: Unit, tp: int, ep: int, width: int) -> float:
    """The part of `travelling_values` that takes a second hop, in a grid of that `width`."""
    total = 0.0
    replicas = unit.sharding.replicas
    for weight, count in Counter(w for w in unit.weights if w.block).items():
        stride = ep if weight.cut == "experts" else 1 if weight.cut and _spans_cuts(weight) else tp
        # Every tensor rank has a weight that is not cut. One of them supplies it, and all get its update.
        copies = 1 if weight.cut else tp
        for boxes, values in _values_by_boxes(weight, unit.sharding.shards, tp, ep).items():
            fetched = _relayed_share(boxes, stride, width)
            returned = _relayed_share(boxes * copies, stride // copies, width)
            columns = min(boxes * copies, width // math.gcd(width, stride // copies))
            to_other_replicas = (replicas - 1) * (1 - 1 / columns)
            total += count * values * (fetched + copies * (returned + to_other_replicas))
    return total


def relayed_bytes(config: Config, units: Counter[Unit]) -> float:
    """What a rank passes on for others, as the mean over its stage."""
    p = config.parallel
    grid = RankGrid.of((p.dp or 1) * p.tp * p.cp)
    if grid.width == 1:
        return 0.0
    total = sum(copies * unit.width * _relayed_values(unit, p.tp, p.ep, grid.width) for unit, copies in units.items())
    return total / grid.ranks


@functools.lru_cache(maxsize=4096)
def _shapes(unit: Unit, tp: int, ep: int) -> Counter[tuple[int, int]]:
    """By the shape of a block, the values that all ranks own."""
    shapes = Counter[tuple[int, int]]()
    for weight in (w for w in unit.weights if w.block):
        cuts = _cuts(weight, tp, ep)
        shape = weight.matrix or (weight.block, weight.columns * (cuts if weight.cut == "columns" else 1))
        shapes[shape] += cuts * weight.rows * weight.columns
    return shapes


def _blocks(config: Config, units: Counter[Unit]) -> dict[tuple[int, int], float]:
    """The same for one rank, over its units."""
    p = config.parallel
    owned = dict[tuple[int, int], float]()
    for unit, copies in units.items():
        for shape, values in _shapes(unit, p.tp, p.ep).items():
            owned[shape] = owned.get(shape, 0) + copies * values / ((p.dp or 1) * p.tp * p.cp)
    return owned


def flops(config: Config, units: Counter[Unit]) -> float:
    """A rank's. Each turn on a × b, with a ≤ b, costs 4·a²·b + 2·a³."""
    turn = sum(
        values * min(shape) * (4 + 2 * min(shape) / max(shape)) for shape, values in _blocks(config, units).items()
    )
    return turn * config.optim.newton_schulz_steps


def working_bytes(config: Config, units: Counter[Unit], *, gpu: bool) -> float:
    """A round's blocks; beside them those of one shape as a batch, and Newton-Schulz's terms, or else two buffers."""
    owned = {shape: max(values, shape[0] * shape[1]) for shape, values in _blocks(config, units).items()}
    most = max([_ROUND_VALUES, *(rows * columns for rows, columns in owned)])
    assembled = min(most, sum(owned.values()))
    batches = 0.0
    for (rows, columns), values in owned.items():
        batch = min(values, max(_ROUND_VALUES, rows * columns))
        part = batch if gpu else min(batch, max(_CACHED_VALUES, rows * columns))
        before = max((other for other in owned.values() if other != values), default=0)  # It is not yet freed.
        batches = max(
            batches, min(assembled, batch + before) + part * (2 + 2 * min(rows, columns) / max(rows, columns))
        )
    travels = any(travelling_values(unit, config.parallel.tp, config.parallel.ep) for unit in units)
    return value_bytes(config) * (assembled + max(batches, assembled * travels))
