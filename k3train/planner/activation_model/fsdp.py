"""The memory that FSDP takes for one stage as its passes go by. It follows `parallel/fsdp.py`."""

from __future__ import annotations

from k3train.config import Config
from k3train.planner.activation_model.passes import Pass, Passes
from k3train.planner.activation_model.usage import GATHERED, GRADIENTS, Usage
from k3train.planner.activation_model.weights import Unit


def reduces_each_time(config: Config, unit: Unit) -> bool:
    if unit.sharding.shards > 1:
        return config.parallel.sharding != "zero1"
    return config.memory.gradients == "host" or config.parallel.schedule == "zero_bubble"


class ShardedStage:
    """Each call gives the memory of one pass, and leaves the stage as that pass does."""

    def __init__(self, config: Config, passes: Passes) -> None:
        self._config = config
        self._passes = passes
        self._sharding = config.parallel.sharding
        marks = [mark for _, mark in passes.forward if mark]
        finished = [unit for kind, unit, _ in marks if kind == "leave"]
        self._units = [unit for kind, unit, _ in marks if kind == "enter"]
        # A backward pass sends for the unit before, which for the first is the last of the micro-batch before.
        self._before = dict(zip(finished, [finished[-1], *finished], strict=False))
        self._first = finished[0]
        self._ahead = _forward_prefetches(self._units)
        self._usage = Usage()
        self._gathered: set[Unit] = set()
        self._arriving: set[Unit] = set()
        self._fresh: dict[Unit, float] = {}  # The bytes of whole gradients in the precision of the passes.
        self._summed: dict[Unit, float] = {}  # The same in float32, from earlier passes.
        self._reduced: set[Unit] = set()
        self._last_gather = self._last_reduce = 0.0  # Each buffer stays until the next one's turn.

    def forward(self) -> Usage:
        usage = self._usage = Usage()
        for stretch, mark in self._passes.forward:
            usage.follow(stretch)
            if mark and mark[0] == "enter":
                self._gather(mark[1], forward=True)
                for unit in self._ahead.get(mark[1], ()):
                    self._begin_gather(unit)
            elif mark and self._sharding == "zero3":
                self._reshard(mark[1])
        usage.add(GATHERED, -self._last_gather)
        self._last_gather = 0
        return usage

    def backward(self, *, last: bool, weights_follow: bool) -> Usage:
        return self._backward(self._passes.backward, reduce=not weights_follow, last=last and not weights_follow)

    def weights(self, *, last: bool) -> Usage:
        return self._backward(self._passes.weights, reduce=True, last=last)

    def _backward(self, steps: Pass, *, reduce: bool, last: bool) -> Usage:
        usage = Usage()
        left = dict.fromkeys(self._units)
        self._usage = usage
        for stretch, mark in steps:
            usage.follow(stretch)
            if mark is None:
                continue
            kind, unit, size = mark
            if kind == "gradient" and self._summed.get(unit) == 4 * unit.trained and unit.width == 4:
                usage.borrow(size, GRADIENTS)
            elif kind == "gradient":
                self._fresh[unit] = self._fresh.get(unit, 0) + size
                usage.add(GRADIENTS, size)
            elif kind in ("leave", "gather"):
                self._gather(unit, forward=False)
                if kind == "leave" and not (last and unit is self._first):
                    self._begin_gather(self._before[unit])
            elif kind == "reduce" or size:
                if kind == "reduce":
                    self._finish(unit, reduce=False, last=last, complete=True)
                self._finish(unit, reduce=reduce, last=last, complete=reduce)
                del left[unit]
        for unit in left:
            self._finish(unit, reduce=reduce, last=last, complete=reduce)
        if last:
            usage.add(GRADIENTS, -self._last_reduce)
            self._last_reduce = 0
        return usage

    def _begin_gather(self, unit: Unit) -> None:
        if unit not in self._gathered and unit not in self._arriving and unit.sharding.shards > 1:
            self._arriving.add(unit)
            self._usage.add(GATHERED, unit.whole * unit.width)
            self._usage.borrow(unit.shard * unit.width, GATHERED)

    def _gather(self, unit: Unit, *, forward: bool) -> None:
        if unit in self._gathered:
            return
        self._begin_gather(unit)
        size = unit.whole * unit.width
        usage = self._usage
        buffer = size * (unit in self._arriving)
        if forward:
            usage.add(GATHERED, -self._last_gather)
            self._last_gather = buffer
        usage.add(GATHERED, size)
        usage.borrow(size * unit.by_rows, GATHERED)
        usage.add(GATHERED, -buffer * (not forward))
        self._arriving.discard(unit)
        self._gathered.add(unit)

    def _reshard(self, unit: Unit) -> None:
        if unit in self._gathered:
            self._gathered.remove(unit)
            self._usage.add(GATHERED, -unit.whole * unit.width)

    def _finish(self, unit: Unit, *, reduce: bool, last: bool, complete: bool) -> None:
        """Unless it is `complete`, the unit has only those gradients that a zero-bubble schedule does not put off."""
        usage = self._usage
        wide = 4 * unit.trained
        fresh = self._fresh.pop(unit, 0)
        summed = self._summed.pop(unit, 0)
        if last or self._sharding == "zero3":
            self._reshard(unit)
        if not (reduce and (last or reduces_each_time(self._config, unit))):
            self._summed[unit] = wide if complete else max(summed, min(wide, fresh * 4 / unit.width))
            usage.add(GRADIENTS, self._summed[unit] - summed - fresh)
            return
        usage.add(GRADIENTS, -fresh * bool(summed))
        held = summed or fresh
        usage.add(GRADIENTS, wide - self._last_reduce)
        usage.add(GRADIENTS, -held)
        self._last_reduce = wide
        shard = 4 * unit.trained_shard
        # A unit of one shard is divided on its way, which takes one more copy.
        usage.borrow(shard * (1 + (unit.sharding.shards == 1)), GRADIENTS)
        if unit not in self._reduced and self._config.memory.gradients == "device":
            self._reduced.add(unit)
            usage.add(GRADIENTS, shard)


def _forward_prefetches(units: list[Unit]) -> dict[Unit, list[Unit]]:
    """A layer sends for the units inside it, and for the next layer."""
    ahead: dict[Unit, list[Unit]] = {}
    layer = None
    for unit in units:
        if layer is not None and unit.kind in ("layer", "core", "experts"):
            ahead[layer].append(unit)
        if unit.kind == "layer":
            layer = unit
            ahead[unit] = []
    return ahead
