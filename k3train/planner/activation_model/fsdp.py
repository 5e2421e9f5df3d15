"""Simulates the memory that FSDP takes for one stage: gathered weights, gradients and their buffers.

It mirrors `parallel/fsdp.py`. A *unit* is a set of weights that FSDP gathers and reduces together. `unit.width` is its
bytes per value in the passes, and each 4 below is the bytes of a float32.
"""

from __future__ import annotations

from k3train.config import Config
from k3train.planner.activation_model.passes import Pass, Passes
from k3train.planner.activation_model.usage import GATHERED, GRADIENTS, Usage
from k3train.planner.activation_model.weights import Unit


def reduces_each_time(config: Config, unit: Unit) -> bool:
    """Whether a unit's gradients are reduced after every micro-batch, and not once in a step."""
    if unit.sharding.shards > 1:
        return config.parallel.sharding != "zero1"
    return config.memory.gradients == "host" or config.parallel.schedule == "zero_bubble"


class ShardedStage:
    """Simulates FSDP's state for one stage through the passes of a step.

    Each method returns the memory of one pass, activations included, and leaves the state as that pass does. So they
    must be called in the order of the schedule. `last` marks the step's last micro-batch.
    """

    def __init__(self, config: Config, passes: Passes) -> None:
        self._config = config
        self._passes = passes
        self._sharding = config.parallel.sharding
        events = [event for _, event in passes.forward if event]
        finished = [event.unit for event in events if event.kind == "leave"]
        self._units = [event.unit for event in events if event.kind == "enter"]
        # The backward pass prefetches the previous unit. The first unit prefetches the last, for the next micro-batch.
        self._previous = dict(zip(finished, [finished[-1], *finished], strict=False))
        self._first = finished[0]
        self._prefetches = _forward_prefetches(self._units)
        self._usage = Usage()
        self._gathered: set[Unit] = set()
        self._arriving: set[Unit] = set()  # The units whose all-gather has started and is not yet waited for.
        # The bytes of this pass's unsharded gradients, in the precision of the passes.
        self._fresh: dict[Unit, float] = {}
        self._summed: dict[Unit, float] = {}  # The bytes of the float32 sums from earlier passes.
        self._reduced: set[Unit] = set()  # The units whose sharded gradient has been allocated.
        # FSDP keeps the buffer of an all-gather or a reduce-scatter until the next one of its kind.
        self._last_gather = 0.0
        self._last_reduce = 0.0

    def forward(self) -> Usage:
        """Returns the memory of a forward pass."""
        usage = Usage()
        self._usage = usage
        for span, event in self._passes.forward:
            usage.extend(span)
            if event and event.kind == "enter":
                self._gather(event.unit, forward=True)
                for unit in self._prefetches.get(event.unit, ()):
                    self._begin_gather(unit)
            elif event and self._sharding == "zero3":
                self._reshard(event.unit)
        usage.add(GATHERED, -self._last_gather)
        self._last_gather = 0
        return usage

    def backward(self, *, last: bool, weights_follow: bool) -> Usage:
        """Returns the memory of a backward pass.

        With `weights_follow`, a zero-bubble schedule defers the weight gradients to a later call of `weights`.
        """
        return self._backward(self._passes.backward, reduce=not weights_follow, last=last and not weights_follow)

    def weights(self, *, last: bool) -> Usage:
        """Returns the memory of the pass that computes the deferred weight gradients."""
        return self._backward(self._passes.weights, reduce=True, last=last)

    def _backward(self, steps: Pass, *, reduce: bool, last: bool) -> Usage:
        """Plays a backward pass of either kind. Only with `reduce` may it reduce the gradients."""
        usage = Usage()
        unreduced = dict.fromkeys(self._units)
        self._usage = usage
        for span, event in steps:
            usage.extend(span)
            if event is None:
                continue
            kind, unit, size, reduces = event
            # A float32 gradient is added straight into a complete float32 sum.
            adds_in_place = self._summed.get(unit) == 4 * unit.trained and unit.width == 4
            if kind == "gradient" and adds_in_place:
                usage.add_briefly(size, GRADIENTS)
            elif kind == "gradient":
                self._fresh[unit] = self._fresh.get(unit, 0) + size
                usage.add(GRADIENTS, size)
            elif kind in ("leave", "gather"):
                self._gather(unit, forward=False)
                if kind == "leave" and not (last and unit is self._first):
                    self._begin_gather(self._previous[unit])
            elif kind == "reduce" or reduces:
                if kind == "reduce":
                    self._finish(unit, reduce=False, last=last, complete=True)
                self._finish(unit, reduce=reduce, last=last, complete=reduce)
                del unreduced[unit]
        for unit in unreduced:
            self._finish(unit, reduce=reduce, last=last, complete=reduce)
        if last:
            usage.add(GRADIENTS, -self._last_reduce)
            self._last_reduce = 0
        return usage

    def _begin_gather(self, unit: Unit) -> None:
        """Starts the all-gather of a unit's weights, unless they are here or on their way."""
        if unit not in self._gathered and unit not in self._arriving and unit.sharding.shards > 1:
            self._arriving.add(unit)
            self._usage.add(GATHERED, unit.whole * unit.width)
            self._usage.add_briefly(unit.shard * unit.width, GATHERED)

    def _gather(self, unit: Unit, *, forward: bool) -> None:
        """Waits for a unit's all-gather, and copies the weights out of its buffer."""
        if unit in self._gathered:
            return
        self._begin_gather(unit)
        size = unit.whole * unit.width
        usage = self._usage
        buffer = size if unit in self._arriving else 0
        if forward:
            usage.add(GATHERED, -self._last_gather)
            self._last_gather = buffer
        usage.add(GATHERED, size)
        if unit.by_rows:
            usage.add_briefly(size, GATHERED)
        if not forward:
            usage.add(GATHERED, -buffer)
        self._arriving.discard(unit)
        self._gathered.add(unit)

    def _reshard(self, unit: Unit) -> None:
        """Frees a unit's gathered weights."""
        if unit in self._gathered:
            self._gathered.remove(unit)
            self._usage.add(GATHERED, -unit.whole * unit.width)

    def _finish(self, unit: Unit, *, reduce: bool, last: bool, complete: bool) -> None:
        """Ends a unit's backward pass: adds its gradients to the float32 sum, or reduces them.

        Unless it is `complete`, the unit has only those gradients that a zero-bubble schedule does not defer.
        """
        usage = self._usage
        float32_size = 4 * unit.trained
        fresh = self._fresh.pop(unit, 0)
        summed = self._summed.pop(unit, 0)
        if last or self._sharding == "zero3":
            self._reshard(unit)
        reduces_now = reduce and (last or reduces_each_time(self._config, unit))
        if not reduces_now:
            self._summed[unit] = float32_size if complete else max(summed, min(float32_size, fresh * 4 / unit.width))
            usage.add(GRADIENTS, self._summed[unit] - summed - fresh)
            return
        if summed:
            usage.add(GRADIENTS, -fresh)
        held = summed or fresh
        usage.add(GRADIENTS, float32_size - self._last_reduce)
        usage.add(GRADIENTS, -held)
        self._last_reduce = float32_size
        shard = 4 * unit.trained_shard
        # With only one shard FSDP divides the gradient instead of reducing it, which takes one more copy.
        usage.add_briefly(2 * shard if unit.sharding.shards == 1 else shard, GRADIENTS)
        if unit not in self._reduced and self._config.memory.gradients == "device":
            self._reduced.add(unit)
            usage.add(GRADIENTS, shard)


def _forward_prefetches(units: list[Unit]) -> dict[Unit, list[Unit]]:
    """Returns the units that each layer prefetches in the forward pass: those inside it, and the next layer."""
    prefetches: dict[Unit, list[Unit]] = {}
    layer = None
    for unit in units:
        if layer is not None and unit.kind in ("layer", "core", "experts"):
            prefetches[layer].append(unit)
        if unit.kind == "layer":
            layer = unit
            prefetches[unit] = []
    return prefetches
