"""Simulates the memory that FSDP takes for one stage: gathered weights, gradients and their buffers.

It mirrors `parallel/fsdp.py`. A *unit* is a set of weights that FSDP gathers and reduces together. `unit.width` is its
bytes per value in the passes, and each 4 below is the bytes of a float32.
"""

from __future__ import annotations

from collections.abc import Iterator

from k3train.config import Config
from k3train.planner.activation_model.passes import Pass, Passes
from k3train.planner.activation_model.tape import FSDPEvent
from k3train.planner.activation_model.usage import ACTIVATIONS, GATHERED, GRADIENTS, Usage
from k3train.planner.activation_model.weights import Unit
from k3train.planner.activation_model.window import Moves


def reduces_each_time(config: Config, unit: Unit) -> bool:
    """Whether a unit's gradients are reduced after every micro-batch, and not once in a step."""
    if unit.sharding.shards > 1:
        return config.parallel.sharding != "zero1"
    return config.memory.gradients == "host" or config.parallel.schedule == "zero_bubble"


class ShardedStage:
    """Simulates FSDP's state for one stage through the passes of a step.

    Each method returns the memory of one pass, activations included, as one span for each layer. It leaves the state as
    that pass does, so they must be called in the order of the schedule. `last` marks the step's last micro-batch, and
    `moves` are the offload window's.
    """

    def __init__(self, config: Config, passes: Passes) -> None:
        self._config = config
        self._passes = passes
        self._sharding = config.parallel.sharding
        self._gathers_first = config.parallel.pp > 1 and self._sharding != "zero3"
        self._reduces_last = self._gathers_first and config.parallel.schedule != "zero_bubble"
        events = [event for _, event in passes.forward if isinstance(event, FSDPEvent)]
        finished = [event.unit for event in events if event.kind == "leave"]
        self._units = [event.unit for event in events if event.kind == "enter"]
        # The backward pass prefetches the previous unit. The first unit prefetches the last, for the next micro-batch.
        self._previous = dict(zip(finished, [finished[-1], *finished], strict=False))
        self._first = finished[0]
        self._prefetches = _forward_prefetches(self._units)
        self._usage = Usage()
        self._layers: list[Usage] = []
        self._gathered: set[Unit] = set()
        self._arriving: set[Unit] = set()  # The units whose all-gather has started and is not yet waited for.
        self._fresh: dict[Unit, float] = {}  # The bytes of the unsharded gradients that this pass has allocated.
        self._summed: dict[Unit, float] = {}  # The bytes of the float32 sums from earlier passes.
        self._reduced: set[Unit] = set()  # The units whose sharded gradient has been allocated.
        # FSDP keeps the buffer of an all-gather or a reduce-scatter until the next one of its kind.
        self._last_gather = 0.0
        self._last_reduce = 0.0

    def before_passes(self) -> Usage:
        """Returns the memory of gathering the weights that a pipeline keeps for the whole step."""
        self._usage = Usage()
        for unit in self._units if self._gathers_first else ():
            self._gather(unit, forward=False)
        return self._usage

    def after_passes(self) -> Usage:
        """Returns the memory of reducing the gradients that a pipeline has left whole."""
        return Usage.of(self.weights(last=True) if self._reduces_last else ())

    def _play(self, steps: Pass, moves: Moves, layer_start: str) -> Iterator[FSDPEvent]:
        """Adds a pass's spans to `_layers`, and yields its events for FSDP. A layer begins at `layer_start`."""
        self._usage = Usage()
        self._layers = [self._usage]
        remaining = iter(moves)
        is_first = True
        for span, event in steps:
            self._usage.extend(span)
            if event == "sublayer":
                self._usage.add(ACTIVATIONS, next(remaining))
            elif event:
                if event.kind == layer_start and event.unit.kind == "layer":
                    if not is_first:
                        self._usage = Usage()
                        self._layers.append(self._usage)
                    is_first = False
                yield event

    def forward(self, moves: Moves = ()) -> list[Usage]:
        """Returns the memory of a forward pass."""
        for event in self._play(self._passes.forward, moves, "enter"):
            if event.kind == "enter":
                self._gather(event.unit, forward=True)
                for unit in self._prefetches.get(event.unit, ()):
                    self._begin_gather(unit)
            elif self._sharding == "zero3":
                self._reshard(event.unit)
        self._usage.add(GATHERED, -self._last_gather)
        self._last_gather = 0
        return self._layers

    def backward(self, moves: Moves, *, last: bool, weights_follow: bool) -> list[Usage]:
        """Returns the memory of a backward pass.

        With `weights_follow`, a zero-bubble schedule defers the weight gradients to a later call of `weights`.
        """
        last = last and not (weights_follow or self._reduces_last)
        return self._backward(self._passes.backward, moves, reduce=not weights_follow, last=last)

    def weights(self, *, last: bool) -> list[Usage]:
        """Returns the memory of the pass that computes the deferred weight gradients."""
        return self._backward(self._passes.weights, (), reduce=True, last=last)

    def _backward(self, steps: Pass, moves: Moves, *, reduce: bool, last: bool) -> list[Usage]:
        """Plays a backward pass of either kind. Only with `reduce` may it reduce the gradients."""
        unreduced = dict.fromkeys(self._units)
        for kind, unit, size, reduces, term in self._play(steps, moves, "leave"):
            if kind == "gradient":
                self._add_gradient(unit, size, term)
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
            self._usage.add(GRADIENTS, -self._last_reduce)
            self._last_reduce = 0
        return self._layers

    def _add_gradient(self, unit: Unit, size: float, term: float) -> None:
        """Allocates a gradient of `size` bytes, unless it is in float32 and its unit has a sum to add it to."""
        if self._summed.get(unit) == 4 * unit.trained and unit.gradient_width == 4:
            self._usage.add_briefly(term, GRADIENTS)
            return
        self._fresh[unit] = self._fresh.get(unit, 0) + size
        self._usage.add(GRADIENTS, size)
        self._usage.add_briefly(term if term < size else 0, GRADIENTS)

    def _begin_gather(self, unit: Unit) -> None:
        """Starts the all-gather of a unit's weights, unless they are here or on their way."""
        if unit not in self._gathered and unit not in self._arriving and unit.sharding.shards > 1:
            self._arriving.add(unit)
            self._usage.add(GATHERED, unit.gathered_bytes)
            self._usage.add_briefly(unit.gathered_bytes / unit.sharding.shards, GATHERED)

    def _gather(self, unit: Unit, *, forward: bool) -> None:
        """Waits for a unit's all-gather, and copies the weights out of its buffer."""
        if unit in self._gathered:
            return
        self._begin_gather(unit)
        size = unit.gathered_bytes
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
            self._usage.add(GATHERED, -unit.gathered_bytes)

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
            partial = min(float32_size, fresh * 4 / unit.gradient_width)
            self._summed[unit] = float32_size if complete else max(summed, partial)
            usage.add(GRADIENTS, self._summed[unit] - summed - fresh)
            return
        if not (summed or fresh):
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
