"""Plays a tape forward and backward, and counts each tensor from when it is made until its last use.

A *tape* is the list of a stage's operations, with sizes in place of tensors (see `tape.py`). A *stash* is the copy of a
saved activation that waits for the backward pass in FP8, on the host, or both.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from k3train.planner.activation_model.tape import (
    FSDPEvent,
    Op,
    Storage,
    SymbolicPrefetchGroup,
    SymbolicRecomputation,
    Tape,
    Value,
)
from k3train.planner.activation_model.usage import ACTIVATIONS, TEMPORARIES, Usage
from k3train.planner.activation_model.weights import Unit

# Spans of memory use, each ended by something for FSDP to do, or by the end of the pass.
Pass = list[tuple[Usage, FSDPEvent | None]]


@dataclass
class Passes:
    """The memory, traffic and work of one micro-batch in one stage. The stage's outputs are not freed in them."""

    forward: Pass = field(default_factory=list)
    backward: Pass = field(default_factory=list)
    weights: Pass = field(default_factory=list)
    """The pass for the weight gradients that a zero-bubble schedule defers."""
    sent: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The bytes sent along each parallel axis."""
    work: list[tuple[Op, int]] = field(default_factory=list)
    """Each operation that runs, with its cost as a multiple of its forward pass."""
    offloaded: float = 0
    """The bytes that are copied to the host."""
    fp8_bytes: float = 0
    """The bytes that are stored in FP8."""


@dataclass(slots=True)
class _Gradient:
    """An activation's gradient. Several tensors may share it, and it is freed when the last is done with it."""

    size: float
    holders: int = 1


def play(tape: Tape, outputs: Sequence[Value], *, zero_bubble: bool) -> Passes:
    """Returns the passes of a training step over the tape, whose last results are `outputs`."""
    tape.close(outputs)
    player = _Player()
    player.forward(tape.ops)
    player.backward(tape.ops, outputs, zero_bubble)
    return player.passes


def play_forward(tape: Tape) -> Passes:
    """Returns the forward pass alone, with nothing saved for a backward pass."""
    for op in tape.ops:
        for storage in op.made:
            storage.references = 0
    player = _Player()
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

    def __init__(self) -> None:
        self.passes = Passes()
        self._usage = Usage()
        self._pass = self.passes.forward
        self._on_device: dict[Storage, int] = {}  # The stashed copies that are on the device, each with its use.
        self._on_host: set[Storage] = set()

    def _end_span(self, event: FSDPEvent | None) -> None:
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

    def _free_stash(self, storage: Storage, *, host: bool = True) -> None:
        """Frees the stashed copy of a storage on the device, and with `host` also the one on the host."""
        if storage in self._on_device:
            self._usage.add(self._on_device.pop(storage), -storage.stashed)
        if host and storage in self._on_host:
            self._on_host.remove(storage)
            self._usage.add_on_host(-storage.stashed)

    def _run(self, op: Op) -> None:
        self._usage.add_briefly(op.scratch)
        if op.made:
            self.passes.work.append((op, 1))
        if op.sent:
            self.passes.sent[op.sent.axis] += op.sent.forward

    def forward(self, ops: Sequence[Op]) -> None:
        """Plays the forward pass. A sublayer's copies to the host are taken to end when the next sublayer does."""
        last_uses = _last_uses(ops)
        prefetch_group = None
        previous_copies: list[Storage] = []  # What the previous sublayer is offloading.
        current_copies: list[Storage] = []
        being_copied: set[Storage] = set()  # These cannot be freed until their copy ends.
        past_last_use: set[Storage] = set()

        def finish_copies(storages: list[Storage]) -> None:
            for storage in storages:
                being_copied.discard(storage)
                self._free_stash(storage, host=False)
                if storage in past_last_use:
                    self._free(storage)

        for index, op in enumerate(ops):
            if op.prefetch_group is not prefetch_group:
                finish_copies(previous_copies)
                prefetch_group = op.prefetch_group
                previous_copies = current_copies
                current_copies = []
            if op.event:
                self._end_span(op.event)
            for storage in op.made:
                saved_as_it_is = storage.references and not (storage.stashed or storage.recomputation)
                self._allocate(storage, ACTIVATIONS if storage.held or saved_as_it_is else TEMPORARIES)
            self._run(op)
            for storage in op.stashes:
                if storage.stashed < storage.size:  # It is converted to FP8.
                    use = TEMPORARIES if storage.offloaded else ACTIVATIONS
                    self._on_device[storage] = use
                    self._usage.add(use, storage.stashed)
                    self._usage.add_briefly(storage.size)
                    self.passes.fp8_bytes += storage.stashed
                else:
                    being_copied.add(storage)
                if storage.offloaded:
                    self._on_host.add(storage)
                    self._usage.add_on_host(storage.stashed)
                    self.passes.offloaded += storage.stashed
                    current_copies.append(storage)
            for storage in last_uses.get(index, ()):
                if storage.use != TEMPORARIES:
                    continue
                if storage in being_copied:
                    past_last_use.add(storage)
                else:
                    self._free(storage)
        finish_copies(previous_copies + current_copies)
        for storage in (*self._on_device, *self._on_host):
            if storage.held or not storage.references:
                self._free_stash(storage)
        self._end_span(None)

    def _prefetch(self, storage: Storage) -> None:
        """Copies an offloaded storage back to the device, still in its stashed precision."""
        if storage in self._on_host and storage not in self._on_device:
            self._on_device[storage] = TEMPORARIES
            self._usage.add(TEMPORARIES, storage.stashed)

    def _fetch(self, storages: Sequence[Storage], prefetch_group: SymbolicPrefetchGroup) -> None:
        """Makes saved storages present for the backward pass, by copying back, widening or recomputing them."""
        for storage in storages:
            if storage.stashed or storage.recomputation:
                for reached in (prefetch_group, prefetch_group.before):
                    while reached and reached.stored:
                        self._prefetch(reached.stored.pop())
            if storage.present:
                continue
            if storage.recomputation:
                self._recompute(storage.recomputation)
                continue
            self._prefetch(storage)
            if storage.stashed == storage.size:
                self._free_stash(storage)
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
        self._fetch(recomputation.arguments, recomputation.prefetch_group)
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
                self._run(op)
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
        gradients[x] = self._new_gradient(x.size)
        self._release_gradient(before)
        self._release_gradient(arriving)

    def backward(self, ops: Sequence[Op], outputs: Sequence[Value], zero_bubble: bool) -> None:
        """Plays the backward pass, and then the weight gradients that it has deferred if `zero_bubble`."""
        self._pass = self.passes.backward
        gradients = {x: _Gradient(0) for x in outputs}  # The pipeline has received these, and holds them.
        deferred: dict[Unit, list[tuple[Op, _Gradient]]] = {}
        for op in reversed(ops):
            if op.event:
                self._end_span(op.event)
            if op.output is None or op.output not in gradients:
                continue
            incoming = gradients.pop(op.output)
            self._fetch(op.saved, op.prefetch_group)
            inputs = [x for x in op.inputs if x.needs_gradient]
            if op.passes_gradient:
                incoming.holders += len(inputs)
            results = [incoming if op.passes_gradient else self._new_gradient(x.size) for x in inputs]
            if op.made and not op.passes_gradient:
                self.passes.work.append((op, 2))
            if op.sent:
                self.passes.sent[op.sent.axis] += op.sent.backward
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
