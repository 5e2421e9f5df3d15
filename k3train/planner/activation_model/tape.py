"""Records operations, and what becomes of each tensor that they save. It follows `parallel/memory`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field

from k3train.config.memory import MemoryConfig
from k3train.planner.activation_model.weights import Unit

Mark = tuple[str, Unit, float]  # What FSDP has to do, for which unit, and with how many bytes.
_FP8_BLOCK = 128


@dataclass(slots=True, eq=False)
class Storage:
    count: float
    width: int
    policy: str | None = None
    noted: bool = False  # A recomputed call drops only what was made inside it, and so has no policy yet.
    roundable: bool = False
    parked: float = 0  # Its bytes while it waits in FP8, on the host, or both.
    replay: SymbolicRecomputation | None = None
    claims: int = 0  # The operations and replays that still need it.
    present: bool = False
    held: bool = False  # By the pipeline, until the backward pass is over.
    use: int = 0

    @property
    def size(self) -> float:
        return self.count * self.width

    @property
    def offloaded(self) -> bool:
        return bool(self.parked) and "offload" in (self.policy or "")


@dataclass(slots=True, eq=False)
class Value:
    """A tensor, or a view of one."""

    storage: Storage
    count: float
    needs_gradient: bool = True

    @property
    def size(self) -> float:
        return self.count * self.storage.width


@dataclass(slots=True, eq=False)
class SymbolicPrefetchGroup:
    """What a sublayer has offloaded."""

    before: SymbolicPrefetchGroup | None
    stored: list[Storage] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Op:
    inputs: Sequence[Value]
    output: Value | None
    shelf: SymbolicPrefetchGroup
    made: list[Storage] = field(default_factory=list)
    saved: list[Storage] = field(default_factory=list)
    parks: list[Storage] = field(default_factory=list)
    scratch: float = 0  # Beside its inputs and results, in the forward pass.
    back: float = 0  # The same in the backward pass.
    passes_gradient: bool = False  # As a sum or a view does, with no copy.
    gradient: Mark | None = None
    product: bool = False  # A layer's own matrix product, whose weight gradient a zero-bubble schedule puts off.
    mark: Mark | None = None
    flops: float = 0
    sent: tuple[str, float, float] | None = None  # An axis, and the bytes of each pass.


@dataclass(slots=True, eq=False)
class SymbolicRecomputation:
    arguments: list[Storage]
    shelf: SymbolicPrefetchGroup
    ops: list[Op] = field(default_factory=list)
    dropped: list[Storage] = field(default_factory=list)
    last: int = 0  # How many operations it takes to make all that was dropped.


class Tape:
    def __init__(self, memory: MemoryConfig, width: int) -> None:
        self.memory = memory
        self.width = width
        self.ops: list[Op] = []
        self.replays: list[SymbolicRecomputation] = []
        self._policy = "keep"
        self._shelf = SymbolicPrefetchGroup(None)
        self._replay: SymbolicRecomputation | None = None
        self._parks: list[Storage] = []
        self._units: list[Unit] = []

    def trains(self, name: str) -> bool:
        """Of a weight of the present unit."""
        return name not in self._units[-1].frozen

    def given(self, count: float) -> Value:
        """An input of the stage."""
        return Value(Storage(count, self.width, "keep", noted=True, present=True, held=True), count)

    def op(
        self,
        inputs: Sequence[Value],
        count: float,
        width: int = 0,
        *,
        saves: Sequence[Value] = (),
        saves_output: bool = False,
        notes: float = 0,
        indices: float = 0,
        weights: float = 0,
        product: bool = False,
        passes_gradient: bool = False,
        scratch: float = 0,
        back: float = 0,
        flops: float = 0,
        sent: tuple[str, float, float] | None = None,
    ) -> Value:
        """`count` and `weights` are in values. `notes` and `indices` are the bytes of other tensors that it saves."""
        output = Value(Storage(count, width or self.width), count)
        op = Op(inputs, output, self._shelf, [output.storage], [], [], scratch, back, passes_gradient)
        op.product = product
        op.flops = flops
        op.sent = sent
        if weights and (unit := self._units[-1]).trained:
            op.gradient = "gradient", unit, weights * unit.width
        private = [Storage(notes / 4, 4)] if notes else []
        private += [Storage(indices, 1, "keep")] if indices else []
        op.made += private
        self.ops.append(op)
        op.saved = [self._save(x) for x in (*(value.storage for value in saves), *op.made[not saves_output :])]
        op.parks = self._parks
        self._parks = []
        return output

    def view(self, x: Value, count: float | None = None) -> Value:
        """Of a part, the gradient is as large as `x`."""
        output = Value(x.storage, count or x.count, x.needs_gradient)
        self.ops.append(Op([x], output, self._shelf, passes_gradient=count is None))
        return output

    def hold(self, *values: Value, scratch: float = 0) -> None:
        """A variable keeps them alive until here. `scratch` is for a measurement, which a replay leaves out."""
        self.ops.append(Op(values, None, self._shelf, scratch=scratch))

    @contextmanager
    def unit(self, unit: Unit | None, *, last_to_reduce: bool = False) -> Iterator[None]:
        """FSDP reduces a unit when its inputs have their gradients; without such inputs, when the pass ends."""
        if unit is None:
            yield
            return
        self._units.append(unit := copy(unit))  # Each has a state of its own.
        self.ops.append(Op((), None, self._shelf, mark=("enter", unit, not last_to_reduce)))
        yield
        self.ops.append(Op((), None, self._shelf, mark=("leave", self._units.pop(), 0)))

    def allow_rounding(self, *values: Value) -> None:
        if self._replay is None:
            for x in values:
                x.storage.noted = x.storage.roundable = True

    def _claim(self, values: Sequence[Value], policy: str) -> None:
        for x in values:
            x.storage.noted, x.storage.policy = True, x.storage.policy or policy

    def _save(self, storage: Storage) -> Storage:
        storage.claims += 1
        if (replay := self._replay) is not None and not storage.noted:
            if storage.replay is None:
                storage.replay = replay
                replay.last = len(self.ops) - self.ops[-1].product
                replay.dropped.append(storage)
            return storage
        storage.noted, storage.policy = True, storage.policy or self._policy
        if not (storage.parked or storage.replay or storage.policy == "keep"):
            if storage.roundable and "fp8" in storage.policy:
                storage.parked = storage.count * (1 + storage.width / _FP8_BLOCK)
            elif "offload" in storage.policy:
                storage.parked = storage.size
            else:
                storage.policy = "keep"
            self._parks += [storage] if storage.parked else []
        if storage.offloaded:
            self._shelf.stored.append(storage)
        return storage

    @contextmanager
    def saving(self, policy: str) -> Iterator[None]:
        before = self._policy
        self._policy = policy
        yield
        self._policy = before

    def _begin_replay(self, arguments: Sequence[Value]) -> SymbolicRecomputation:
        self.replays.append(replay := SymbolicRecomputation([self._save(x.storage) for x in arguments], self._shelf))
        self.ops.append(Op(arguments, None, self._shelf, parks=self._parks))
        self._parks = []
        return replay

    def _recompute(
        self, call: Callable[[], Sequence[Value]], arguments: Sequence[Value], *, results: bool
    ) -> Sequence[Value]:
        replay = self._replay = self._begin_replay(arguments)
        first = len(self.ops)
        made = call()
        self._replay = None
        for storage in (x.storage for x in made if results and not x.storage.noted):
            replay.dropped += [] if storage.replay else [storage]
            storage.noted = True
            storage.policy = "recompute"
            storage.replay = replay
            replay.last = len(self.ops)
        replay.ops = self.ops[first : replay.last]
        return made

    def sublayer(self, kind: str, call: Callable[[], Value], *arguments: Value) -> Value:
        if self._replay is not None:
            return call()
        before = self._shelf if self._shelf.stored else self._shelf.before
        self._shelf = SymbolicPrefetchGroup(before)
        if (policy := self.memory.policy(kind)) != "recompute":
            with self.saving(policy):
                return call()
        self.allow_rounding(*arguments)
        self._claim(arguments, self.memory.stored("vision" if kind == "vision" else "residuals"))
        return self._recompute(lambda: [call()], arguments, results=False)[0]

    def elementwise(
        self, call: Callable[[], Sequence[Value]], *arguments: Value, roundable: bool = True
    ) -> Sequence[Value]:
        if self._replay is not None:
            return call()
        self._claim(arguments, self._policy)
        self.allow_rounding(*arguments if roundable else ())
        if (policy := self.memory.policy("elementwise")) == "recompute":
            return self._recompute(call, arguments, results=True)
        with self.saving(policy):
            results = call()
        self._claim(results, policy)
        self.allow_rounding(*results if roundable else ())
        return results

    def derived(self, policy: str, make: Callable[[], Value], *arguments: Value) -> Value:
        """An activation that is made again from `arguments`, if that is its `policy`."""
        first = len(self.ops)
        x = make()
        if self._replay is None:
            self.allow_rounding(x)
            if policy == "recompute":
                ops = self.ops[first:]
                replay = self._begin_replay(arguments)
                replay.ops, replay.dropped, x.storage.replay = ops, [x.storage], replay
            self._claim([x], policy)
        return x

    def close(self, outputs: Sequence[Value]) -> None:
        """The pipeline holds the `outputs`. A replay that nothing waits for lets go of its arguments."""
        for x in outputs:
            x.storage.held = True
        for replay in reversed(self.replays):
            if not any(storage.claims for storage in replay.dropped):
                for storage in replay.arguments:
                    storage.claims -= 1
