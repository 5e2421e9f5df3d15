"""Plays a tape forward and backward, and counts each tensor from when it is made until its last use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from k3train.planner.activation_model.tape import (
    Mark,
    Op,
    Storage,
    SymbolicPrefetchGroup,
    SymbolicRecomputation,
    Tape,
    Value,
)
from k3train.planner.activation_model.usage import ACTIVATIONS, TEMPORARIES, Usage
from k3train.planner.activation_model.weights import Unit

Pass = list[tuple[Usage, Mark | None]]  # Stretches of memory, each followed by something for FSDP to do.


@dataclass
class Passes:
    """One micro-batch through one stage. The stage's outputs outlive them."""

    forward: Pass = field(default_factory=list)
    backward: Pass = field(default_factory=list)
    weights: Pass = field(default_factory=list)  # What a zero-bubble schedule puts off.
    sent: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    work: list[tuple[Op, int]] = field(default_factory=list)  # Each operation, and its cost in forward passes.
    offloaded: float = 0  # Bytes.
    rounded: float = 0  # The same, in FP8.


@dataclass(slots=True)
class _Gradient:
    size: float
    holders: int = 1


def play(tape: Tape, outputs: Sequence[Value], *, deferring: bool) -> Passes:
    tape.close(outputs)
    player = _Player()
    player.forward(tape.ops)
    player.backward(tape.ops, outputs, deferring)
    return player.passes


def play_forward(tape: Tape) -> Passes:
    """With nothing saved for a backward pass."""
    for op in tape.ops:
        for storage in op.made:
            storage.claims = 0
    player = _Player()
    player.forward(tape.ops)
    return player.passes


def _last_uses(ops: Sequence[Op]) -> dict[int, list[Storage]]:
    """By operation, the storages that `ops` make and that no later one reads."""
    last: dict[Storage, int] = {}
    for index, op in enumerate(ops):
        for x in op.inputs:
            if x.storage in last:
                last[x.storage] = index
        last.update(dict.fromkeys(op.made, index))
    ending: dict[int, list[Storage]] = {}
    for storage, index in last.items():
        ending.setdefault(index, []).append(storage)
    return ending


class _Player:
    def __init__(self) -> None:
        self.passes = Passes()
        self._usage = Usage()
        self._pass = self.passes.forward
        self._on_device: dict[Storage, int] = {}  # The parked copies that are, and their use.
        self._on_host: set[Storage] = set()

    def _mark(self, mark: Mark | None) -> None:
        self._pass.append((self._usage, mark))
        self._usage = Usage()

    def _make(self, storage: Storage, use: int) -> None:
        storage.present = True
        storage.use = use
        self._usage.add(use, storage.size)

    def _free(self, storage: Storage) -> None:
        if storage.present and not storage.held:
            storage.present = False
            self._usage.add(storage.use, -storage.size)

    def _free_parked(self, storage: Storage, *, host: bool = True) -> None:
        if storage in self._on_device:
            self._usage.add(self._on_device.pop(storage), -storage.parked)
        if host and storage in self._on_host:
            self._on_host.remove(storage)
            self._usage.add_on_host(-storage.parked)

    def _run(self, op: Op) -> None:
        self._usage.borrow(op.scratch)
        if op.made:
            self.passes.work.append((op, 1))
        if op.sent:
            self.passes.sent[op.sent[0]] += op.sent[1]

    def forward(self, ops: Sequence[Op]) -> None:
        ending = _last_uses(ops)
        shelf = None
        leaving: tuple[list[Storage], list[Storage]] = [], []
        flying: set[Storage] = set()  # Copies to the host read these, for up to two sublayers.
        finished: set[Storage] = set()

        def arrive(storages: list[Storage]) -> None:
            for storage in storages:
                flying.discard(storage)
                self._free_parked(storage, host=False)
                if storage in finished:
                    self._free(storage)

        for index, op in enumerate(ops):
            if op.shelf is not shelf:
                arrive(leaving[0])
                shelf = op.shelf
                leaving = (leaving[1], [])
            if op.mark:
                self._mark(op.mark)
            for storage in op.made:
                kept = storage.held or (storage.claims and not (storage.parked or storage.replay))
                self._make(storage, ACTIVATIONS if kept else TEMPORARIES)
            self._run(op)
            for storage in op.parks:
                if storage.parked < storage.size:
                    self._on_device[storage] = use = TEMPORARIES if storage.offloaded else ACTIVATIONS
                    self._usage.add(use, storage.parked)
                    self._usage.borrow(storage.size)
                    self.passes.rounded += storage.parked
                else:
                    flying.add(storage)
                if storage.offloaded:
                    self._on_host.add(storage)
                    self._usage.add_on_host(storage.parked)
                    self.passes.offloaded += storage.parked
                    leaving[1].append(storage)
            for storage in ending.get(index, ()):
                if storage.use == TEMPORARIES:
                    finished.add(storage) if storage in flying else self._free(storage)
        arrive(leaving[0] + leaving[1])
        for storage in [s for s in (*self._on_device, *self._on_host) if s.held or not s.claims]:
            self._free_parked(storage)
        self._mark(None)

    def _prefetch(self, storage: Storage) -> None:
        if storage in self._on_host and storage not in self._on_device:
            self._on_device[storage] = TEMPORARIES
            self._usage.add(TEMPORARIES, storage.parked)

    def _fetch(self, storages: Sequence[Storage], shelf: SymbolicPrefetchGroup) -> None:
        for storage in storages:
            if storage.parked or storage.replay:
                for reached in (shelf, shelf.before):
                    while reached and reached.stored:
                        self._prefetch(reached.stored.pop())
            if storage.present:
                continue
            if storage.replay:
                self._replay(storage.replay)
                continue
            self._prefetch(storage)
            if storage.parked == storage.size:
                self._free_parked(storage)
            self._make(storage, TEMPORARIES)
            self._free_parked(storage)

    def _release(self, storages: Sequence[Storage]) -> None:
        for storage in storages:
            storage.claims -= 1
            if not storage.claims:
                self._free(storage)
                self._free_parked(storage)

    def _replay(self, replay: SymbolicRecomputation) -> None:
        self._fetch(replay.arguments, replay.shelf)
        ending = _last_uses(replay.ops)
        wanted = {s for s in replay.dropped if s.claims and not s.present}
        for index, op in enumerate(replay.ops):
            if op.mark and op.mark[0] == "enter":
                self._mark(("gather", op.mark[1], 0))
            for storage in op.made:
                self._make(storage, TEMPORARIES) if storage in wanted else self._usage.add(TEMPORARIES, storage.size)
            if op.made:
                self._run(op)
            self._usage.add(TEMPORARIES, -sum(s.size for s in ending.get(index, ()) if s not in wanted))
        self._release(replay.arguments)

    def _drop(self, gradient: _Gradient) -> None:
        gradient.holders -= 1
        if not gradient.holders:
            self._usage.add(TEMPORARIES, -gradient.size)

    def _new(self, size: float) -> _Gradient:
        self._usage.add(TEMPORARIES, size)
        return _Gradient(size)

    def _accumulate(self, gradients: dict[Value, _Gradient], x: Value, arriving: _Gradient) -> None:
        if (before := gradients.get(x)) is None:
            gradients[x] = arriving
            return
        gradients[x] = self._new(x.size)
        self._drop(before)
        self._drop(arriving)

    def backward(self, ops: Sequence[Op], outputs: Sequence[Value], deferring: bool) -> None:
        self._pass = self.passes.backward
        gradients = {x: _Gradient(0) for x in outputs}  # The pipeline has received these, and holds them.
        deferred: dict[Unit, list[tuple[Op, _Gradient]]] = {}
        for op in reversed(ops):
            if op.mark:
                self._mark(op.mark)
            if op.output is None or (incoming := gradients.pop(op.output, None)) is None:
                continue
            self._fetch(op.saved, op.shelf)
            inputs = [x for x in op.inputs if x.needs_gradient]
            incoming.holders += len(inputs) * op.passes_gradient
            results = [incoming if op.passes_gradient else self._new(x.size) for x in inputs]
            if op.made and not op.passes_gradient:
                self.passes.work.append((op, 2))
            if op.sent:
                self.passes.sent[op.sent[0]] += op.sent[2]
            if op.gradient and op.product and deferring:
                deferred.setdefault(op.gradient[1], []).append((op, incoming))
            else:
                self._usage.borrow(op.back)
                if op.gradient:
                    self._mark(op.gradient)
                self._release(op.saved)
                self._drop(incoming)
            for x, result in zip(inputs, results, strict=True):
                self._accumulate(gradients, x, result)
        # What the inputs' gradients take is the pipeline's to count from here on.
        for gradient in gradients.values():
            self._drop(gradient)
        self._mark(None)

        self._pass = self.passes.weights
        for unit, queue in deferred.items():
            for op, incoming in reversed(queue):
                self._mark(op.gradient)
                self._release(op.saved)
                self._drop(incoming)
            self._mark(("reduce", unit, 0))
        self._mark(None)
