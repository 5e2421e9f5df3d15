"""Plays a tape forward and backward, and counts each tensor from when it is made until its last use.

A *tape* is the list of a stage's operations, with sizes in place of tensors (see `tape.py`). A *stash* is the copy of a
saved activation that waits for the backward pass in FP8, on the host, or both.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from k3train.planner.activation_model.tape import FREE, FSDPEvent, Op, Storage, SymbolicRecomputation, Tape, Value
from k3train.planner.activation_model.usage import ACTIVATIONS, TEMPORARIES, Usage
from k3train.planner.activation_model.weights import Unit

# Something for FSDP to do, or the start of a sublayer, at which the offload window moves.
Event = FSDPEvent | Literal["sublayer"]
# Spans of memory use, each ended by an event or by the end of the pass.
Pass = list[tuple[Usage, Event | None]]


class Launch(NamedTuple):
    """A kernel, with the `kind` of `trace.events.Work`. Its `bytes` leave out the weights."""

    kind: str
    bytes: float
    flops: float = 0
    float8: bool = False


@dataclass
class Passes:
    """The memory, traffic and work of one micro-batch in one stage. The stage's outputs are not freed in them."""

    forward: Pass = field(default_factory=list)
    backward: Pass = field(default_factory=list)
    weights: Pass = field(default_factory=list)
    """The pass for the weight gradients that a zero-bubble schedule defers."""
    sent: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The bytes sent along each parallel axis."""
    exposed: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The part of `sent` for which the pass waits at once."""
    launches: list[Launch] = field(default_factory=list)
    """The kernels of both passes."""
    forward_launches: int = 0
    """How many of them are the forward pass's."""
    offloaded: list[float] = field(default_factory=list)
    """The bytes that each sublayer copies to the host. `window.py` says when they leave the device and return."""


@dataclass(slots=True)
class _Gradient:
    """An activation's gradient. Several tensors may share it, and it is freed when the last is done with it."""

    size: float
    holders: int = 1


def play(tape: Tape, outputs: Sequence[Value], *, zero_bubble: bool) -> Passes:
    """Returns the passes of a training step over the tape, whose last results are `outputs`."""
    tape.close(outputs)
    player = _Player(tape.sublayers)
    player.forward(tape.ops)
    player.backward(tape.ops, outputs, zero_bubble)
    return player.passes


def play_forward(tape: Tape) -> Passes:
    """Returns the forward pass alone, with nothing saved for a backward pass."""
    for op in tape.ops:
        for storage in op.made:
            storage.references = 0
    player = _Player(0)
    player.forward(tape.ops)
    return player.passes


def _last_uses(ops: Sequence[Op]) -> dict[int, list[Storage]]:
    """Returns, by the index of an operation, the storages that `ops` make and that it is the last to read."""
    last: dict[Storage, int] = {}
    for index, op in enumerate(ops):
        for x in op.inputs:
            if x.storage in last:
                last[x.storage] = index
        last.update(dict.fromkeys(op.made, index))
    last_uses: dict[int, list[Storage]] = {}
    for storage, index in last.items():
        last_uses.setdefault(index, []).append(storage)
    return last_uses


class _Player:
    """Simulates the allocator and autograd over a tape, and collects the result in `passes`."""

    def __init__(self, sublayers: int) -> None:
        self.passes = Passes(offloaded=[0.0] * sublayers)
        self._usage = Usage()
        self._pass = self.passes.forward
        self._stashes: set[Storage] = set()  # The storages whose stash exists.
        self._reached = sublayers  # The first sublayer that the backward pass has reached.
        self._spent: list[Storage] = []  # Those that were restored before their sublayer came back.

    def _end_span(self, event: Event | None) -> None:
        """Ends the current span of the pass with `event`, and starts the next."""
        self._pass.append((self._usage, event))
        self._usage = Usage()

    def _allocate(self, storage: Storage, use: int) -> None:
        storage.present = True
        storage.use = use
        self._usage.add(use, storage.size)

    def _free(self, storage: Storage) -> None:
        if storage.present and not storage.held:
            storage.present = False
            self._usage.add(storage.use, -storage.size)

    def _add_stash(self, storage: Storage) -> None:
        self._stashes.add(storage)
        self._usage.add(ACTIVATIONS, storage.stashed)
        if storage.offloaded:
            self._usage.add_on_host(storage.stashed)

    def _free_stash(self, storage: Storage) -> None:
        if storage not in self._stashes:
            return
        if storage.offloaded and storage.sublayer < self._reached:
            self._spent.append(storage)
            return
        self._stashes.remove(storage)
        self._usage.add(ACTIVATIONS, -storage.stashed)
        if storage.offloaded:
            self._usage.add_on_host(-storage.stashed)

    def _send(self, op: Op, *, backward: bool, early: bool = False) -> None:
        if op.sent:
            size = op.sent.backward if backward else op.sent.forward
            self.passes.sent[op.sent.axis] += size
            self.passes.exposed[op.sent.axis] += 0 if early or op.sent.hidden else size

    def _run(self, op: Op, *, early: bool = False) -> None:
        self._usage.add_briefly(op.scratch)
        self._send(op, backward=False, early=early)
        cost = op.cost
        if cost is not FREE:
            moved = sum(x.size for x in op.inputs) + sum(storage.size for storage in op.made) + cost.traffic
            self.passes.launches.append(Launch(cost.kind, moved, cost.flops, cost.float8))
            if cost.float8 and not op.adds_gradient:  # Matmuls with one input share its cast.
                self.passes.launches.append(Launch("memory", 3 * op.inputs[0].count))

    def _run_backward(self, op: Op, output: Value) -> None:
        cost = op.cost
        self._send(op, backward=True)
        if cost is FREE or op.passes_gradient:
            return
        launches = self.passes.launches
        moved = output.size + sum(x.size for x in op.inputs) + cost.backward_traffic
        if not op.is_matmul:
            kind = "attention_backward" if cost.kind == "attention" else cost.kind
            launches.append(Launch(kind, moved + sum(storage.size for storage in op.saved), cost.backward_flops))
            return
        launches.append(Launch(cost.kind, moved, cost.backward_flops, cost.float8))
        if op.saved:
            launches.append(Launch(cost.kind, moved, cost.flops))
        if cost.float8:
            launches.append(Launch("memory", 3 * output.count))

    def forward(self, ops: Sequence[Op]) -> None:
        """Plays the forward pass.

        A storage that is offloaded as it is becomes its own stash after its last use, or when a later sublayer ends.
        """
        last_uses = _last_uses(ops)
        sublayer = -1
        in_use: list[Storage] = []  # Such storages, before that point.
        for index, op in enumerate(ops):
            if sublayer < op.sublayer < len(self.passes.offloaded):
                while in_use and in_use[0].sublayer < sublayer:
                    self._add_stash(in_use.pop(0))
                sublayer = op.sublayer
                self._end_span("sublayer")
            if op.event:
                self._end_span(op.event)
            for storage in op.made:
                saved_as_it_is = storage.references and not (storage.stashed or storage.recomputation)
                self._allocate(storage, ACTIVATIONS if storage.held or saved_as_it_is else TEMPORARIES)
            self._run(op)
            for storage in (each for each in op.stashes if each.references and not each.held):
                if storage.offloaded:
                    self.passes.offloaded[storage.sublayer] += storage.stashed
                if storage.stashed == storage.size:
                    in_use.append(storage)
                else:  # It is converted to FP8 here, and back in the backward pass.
                    self._add_stash(storage)
                    self.passes.launches.append(Launch("memory", storage.size + storage.stashed))
            for storage in last_uses.get(index, ()):
                if storage.use == TEMPORARIES:
                    self._free(storage)
            for storage in [each for each in in_use if not each.present]:
                in_use.remove(storage)
                self._add_stash(storage)
        self.passes.forward_launches = len(self.passes.launches)
        self._end_span(None)

    def _reach(self, sublayer: int) -> None:
        """Moves the backward pass on to a sublayer, whose offloaded storages are then on the device."""
        while self._reached > sublayer:
            self._reached -= 1
            self._end_span("sublayer")
            spent = self._spent
            self._spent = []
            for storage in spent:
                self._free_stash(storage)

    def _fetch(self, storages: Sequence[Storage], sublayer: int) -> None:
        """Makes saved storages present for the backward pass, by copying back, widening or recomputing them."""
        for storage in storages:
            if storage.stashed or storage.recomputation:
                self._reach(sublayer)
            if storage.present:
                continue
            if storage.recomputation:
                self._recompute(storage.recomputation)
                continue
            if storage.stashed == storage.size:
                self._free_stash(storage)
            else:
                self.passes.launches.append(Launch("memory", storage.size + storage.stashed))
            self._allocate(storage, TEMPORARIES)
            self._free_stash(storage)

    def _release(self, storages: Sequence[Storage]) -> None:
        """Drops one reference to each storage, and frees those that have none left."""
        for storage in storages:
            storage.references -= 1
            if not storage.references:
                self._free(storage)
                self._free_stash(storage)

    def _recompute(self, recomputation: SymbolicRecomputation) -> None:
        """Runs the operations again, and keeps only those of their results that are still needed."""
        self._fetch(recomputation.arguments, recomputation.sublayer)
        last_uses = _last_uses(recomputation.ops)
        wanted = {s for s in recomputation.dropped if s.references and not s.present}
        for index, op in enumerate(recomputation.ops):
            if op.event and op.event.kind == "enter":
                self._end_span(FSDPEvent("gather", op.event.unit))
            for storage in op.made:
                if storage in wanted:
                    self._allocate(storage, TEMPORARIES)
                else:
                    self._usage.add(TEMPORARIES, storage.size)
            if op.made:
                self._run(op, early=recomputation.early)
            self._usage.add(TEMPORARIES, -sum(s.size for s in last_uses.get(index, ()) if s not in wanted))
        self._release(recomputation.arguments)

    def _release_gradient(self, gradient: _Gradient) -> None:
        gradient.holders -= 1
        if not gradient.holders:
            self._usage.add(TEMPORARIES, -gradient.size)

    def _new_gradient(self, size: float) -> _Gradient:
        self._usage.add(TEMPORARIES, size)
        return _Gradient(size)

    def _accumulate(self, gradients: dict[Value, _Gradient], x: Value, arriving: _Gradient) -> None:
        """Adds a gradient to that of `x`. The sum is a new tensor."""
        before = gradients.get(x)
        if before is None:
            gradients[x] = arriving
            return
        self.passes.launches.append(Launch("memory", 3 * x.size))
        gradients[x] = self._new_gradient(x.size)
        self._release_gradient(before)
        self._release_gradient(arriving)

    def backward(self, ops: Sequence[Op], outputs: Sequence[Value], zero_bubble: bool) -> None:
        """Plays the backward pass, and then the weight gradients that it has deferred if `zero_bubble`."""
        self._pass = self.passes.backward
        gradients = {x: _Gradient(0) for x in outputs if x.needs_gradient}  # The pipeline has received and holds them.
        deferred: dict[Unit, list[tuple[Op, _Gradient]]] = {}
        self._reach(self._reached - 1 if self._reached else 0)
        for op in reversed(ops):
            if op.event:
                self._end_span(op.event)
            if op.output is None or op.output not in gradients:
                continue
            incoming = gradients.pop(op.output)
            inputs = [x for x in op.inputs if x.needs_gradient]
            if op.adds_gradient and op.inputs[0] in gradients:
                del inputs[0]
            if op.passes_gradient:
                incoming.holders += len(inputs)
            # A matmul needs its saved input only after it has computed that input's gradient.
            self._fetch(() if op.is_matmul else op.saved, op.sublayer)
            results = [incoming if op.passes_gradient else self._new_gradient(x.size) for x in inputs]
            self._fetch(op.saved, op.sublayer)
            self._run_backward(op, op.output)
            if op.gradient and op.is_matmul and zero_bubble:
                deferred.setdefault(op.gradient.unit, []).append((op, incoming))
            else:
                self._usage.add_briefly(op.backward_scratch)
                if op.gradient:
                    self._end_span(op.gradient)
                self._release(op.saved)
                self._release_gradient(incoming)
            for x, result in zip(inputs, results, strict=True):
                self._accumulate(gradients, x, result)
        self._reach(0)
        # From here on, `rank_memory` counts the gradients of the stage's inputs.
        for gradient in gradients.values():
            self._release_gradient(gradient)
        self._end_span(None)

        self._pass = self.passes.weights
        for unit, queue in deferred.items():
            for op, incoming in reversed(queue):
                self._end_span(op.gradient)
                self._release(op.saved)
                self._release_gradient(incoming)
            self._end_span(FSDPEvent("reduce", unit))
        self._end_span(None)
