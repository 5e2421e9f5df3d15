"""Records a stage's operations, and what the memory policies do with each tensor that they save for backward.

It mirrors `parallel/activations/`, with sizes in place of tensors. A memory policy, from the config's ``memory``
section, keeps a saved tensor, drops it to be recomputed, or *stashes* it: converts it to FP8, offloads it to the host,
or both. `passes.py` then plays the tape to find the memory in use at each moment.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from k3train.config.memory import MemoryConfig
from k3train.planner.activation_model.weights import Unit

_FP8_BLOCK = 128  # The values that share one scale.


class FSDPEvent(NamedTuple):
    """A point in a pass at which FSDP acts on one of its units.

    The kinds are:

    - "enter" and "leave": the forward pass starts or finishes the unit. The backward pass meets them in reverse.
    - "gather": a recomputation needs the unit's weights.
    - "gradient": `size` bytes of weight gradient have been computed.
    - "reduce": the weight gradients that a zero-bubble schedule deferred are complete.
    """

    kind: str
    unit: Unit
    size: float = 0
    reduces: bool = False
    """For "enter": whether the backward pass reduces the unit's gradients here, and not at its end."""
    term: float = 0
    """For "gradient": the bytes of a temporary tensor that has the gradient before it is added to the sum."""


class Sent(NamedTuple):
    """The bytes that an operation sends along one parallel axis, in each pass."""

    axis: str
    forward: float
    backward: float
    hidden: bool = False
    """Whether the pass has other work to do while it travels."""


@dataclass(slots=True, eq=False)
class Storage:
    """The memory behind a tensor and its views: `count` values of `itemsize` bytes."""

    count: float
    itemsize: int
    policy: str | None = None
    """The memory policy that applies to it, once one does."""
    tracked: bool = False
    """Whether code outside a recomputed call has seen it. A recomputed call drops only untracked storages."""
    fp8_allowed: bool = False
    """Whether an FP8 policy may round it."""
    sublayer: int = 0
    """The number of the sublayer with which it is offloaded, if it is."""
    stashed: float = 0
    """The bytes of the copy that waits for the backward pass in FP8, on the host, or both. 0 if there is none."""
    recomputation: SymbolicRecomputation | None = None
    """What makes it again, if it is dropped."""
    references: int = 0
    """How many operations and recomputations still need it."""
    present: bool = False
    """Whether it is on the device at this point of a pass."""
    held: bool = False
    """Whether the pipeline holds it until the backward pass is over, as a stage's input or output."""
    use: int = 0
    """The one of `usage.USES` under which it is counted."""

    @property
    def size(self) -> float:
        return self.count * self.itemsize

    @property
    def offloaded(self) -> bool:
        return bool(self.stashed) and "offload" in (self.policy or "")


@dataclass(slots=True, eq=False)
class Value:
    """A tensor, or a view of one."""

    storage: Storage
    count: float
    needs_gradient: bool = True

    @property
    def size(self) -> float:
        return self.count * self.storage.itemsize


class Cost(NamedTuple):
    """What an operation computes, beyond reading its inputs and writing its results."""

    kind: str = "memory"
    """As in `trace.events.Work`."""
    flops: float = 0
    backward_flops: float = 0
    """Without those of a matmul's weight gradient, which are `flops` again."""
    traffic: float = 0
    """The further bytes that it reads and writes."""
    backward_traffic: float = 0
    float8: bool = False
    """Whether it multiplies in FP8, except for its weight gradient."""


FREE = Cost("free")  # Of an operation that launches no kernel, such as a view or a collective.


@dataclass(slots=True, eq=False)
class Op:
    """One recorded operation. One with no output only keeps its inputs alive, or carries an `event`."""

    inputs: Sequence[Value]
    output: Value | None
    sublayer: int
    """The number of its sublayer, among those that offload anything."""
    made: list[Storage] = field(default_factory=list)
    """The storages that it allocates: its output first."""
    saved: list[Storage] = field(default_factory=list)
    """The storages that its backward pass needs."""
    stashes: list[Storage] = field(default_factory=list)
    """The storages that are converted to FP8 or offloaded right after it."""
    scratch: float = 0
    """Its temporary bytes in the forward pass, beside its inputs and results."""
    backward_scratch: float = 0
    """Its temporary bytes in the backward pass."""
    passes_gradient: bool = False
    """Whether its inputs get the output's gradient with no copy, as in a sum or a view."""
    gradient: FSDPEvent | None = None
    """Its weight gradient, if it has a weight that is trained."""
    is_matmul: bool = False
    """Whether it is a linear layer's matmul, whose weight gradient a zero-bubble schedule defers."""
    adds_gradient: bool = False
    """Whether it adds its first input's gradient in place to the one that is there."""
    event: FSDPEvent | None = None
    cost: Cost = FREE
    sent: Sent | None = None


@dataclass(slots=True, eq=False)
class SymbolicRecomputation:
    """The `ops` that run again in the backward pass, to make the `dropped` storages from the `arguments`."""

    arguments: list[Storage]
    sublayer: int
    ops: list[Op] = field(default_factory=list)
    dropped: list[Storage] = field(default_factory=list)
    last: int = 0
    """The length of the tape at the point where all that is dropped has been made."""
    early: bool = False
    """Whether it starts before it is needed, so that other work hides its collectives."""


class Tape:
    """The operations of one micro-batch's forward pass through one stage, in order.

    With `only_matmuls_train`, as under LoRA, no other operation has a weight gradient. One whose inputs need no
    gradient then saves nothing, and has no backward pass.
    """

    def __init__(self, memory: MemoryConfig, itemsize: int, *, only_matmuls_train: bool = False) -> None:
        self.only_matmuls_train = only_matmuls_train
        self.memory = memory
        self.itemsize = itemsize
        self.ops: list[Op] = []
        self.recomputations: list[SymbolicRecomputation] = []
        self._policy = "keep"
        self.sublayers = 0  # How many need offloaded storages.
        self._sublayer = 0
        self._recomputation: SymbolicRecomputation | None = None
        self._stashes: list[Storage] = []
        self._units: list[Unit] = []

    @property
    def current_unit(self) -> Unit:
        return self._units[-1]

    def trains(self, name: str) -> bool:
        """Whether the weight `name` of the current FSDP unit is trained."""
        return name not in self._units[-1].frozen

    def given(self, count: float) -> Value:
        """Returns an input of the stage, of `count` values."""
        return Value(Storage(count, self.itemsize, "keep", tracked=True, present=True, held=True), count)

    def op(
        self,
        inputs: Sequence[Value],
        count: float,
        itemsize: int = 0,
        *,
        saves: Sequence[Value] = (),
        saves_output: bool = False,
        extra_saved: float = 0,
        saved_indices: float = 0,
        weights: float = 0,
        is_matmul: bool = False,
        adds_gradient: bool = False,
        term_width: int | None = None,
        passes_gradient: bool = False,
        scratch: float = 0,
        backward_scratch: float = 0,
        cost: Cost | None = None,
        sent: Sent | None = None,
    ) -> Value:
        """Records an operation, and returns its output of `count` values.

        - `itemsize`: the bytes of an output value, by default those of the passes.
        - `saves`, `saves_output`: the tensors that it saves for the backward pass.
        - `extra_saved`: the bytes of other float32 tensors that it saves, such as a norm's statistics.
        - `saved_indices`: the bytes of the indices that it saves. They always stay on the device.
        - `weights`: the number of values of the weights for which it computes a gradient.
        - `term_width`: the bytes per value of that gradient's `term`, by default those of the weights.
        - `cost`: by default it only moves its tensors and its scratch, and a collective has none.

        The other arguments are the fields of `Op`.
        """
        output = Value(Storage(count, itemsize or self.itemsize), count)
        if self.only_matmuls_train:
            weights = weights if is_matmul else 0
            output.needs_gradient = bool(weights) or any(x.needs_gradient for x in inputs)
        if not output.needs_gradient:
            saves = ()
            saves_output = False
            extra_saved = 0
            saved_indices = 0
        extras = []
        if extra_saved:
            extras.append(Storage(extra_saved / 4, 4))
        if saved_indices:
            extras.append(Storage(saved_indices, 1, "keep"))
        op = Op(
            inputs,
            output,
            self._sublayer,
            made=[output.storage, *extras],
            scratch=scratch,
            backward_scratch=backward_scratch,
            passes_gradient=passes_gradient,
            is_matmul=is_matmul,
            adds_gradient=adds_gradient,
            cost=cost or (FREE if sent and not scratch else Cost("memory", 0, 0, 2 * scratch, 2 * backward_scratch)),
            sent=sent,
        )
        if weights and self._units[-1].trained:
            unit = self._units[-1]
            term = weights * (unit.width if term_width is None else term_width)
            op.gradient = FSDPEvent("gradient", unit, weights * unit.gradient_width, term=term)
        self.ops.append(op)
        to_save = [value.storage for value in saves] + (op.made if saves_output else extras)
        op.saved = [self._save(storage) for storage in to_save]
        op.stashes = self._stashes
        self._stashes = []
        return output

    def view(self, x: Value, count: float | None = None) -> Value:
        """Returns a view of `x`, or of `count` of its values. The gradient of such a part is as large as `x`."""
        output = Value(x.storage, count or x.count, x.needs_gradient)
        self.ops.append(Op([x], output, self._sublayer, passes_gradient=count is None))
        return output

    def split(self, x: Value, counts: Sequence[float]) -> list[Value]:
        """Returns views of consecutive parts of `x`. Their gradients are joined once all are there."""
        link = Value(x.storage, 0)
        parts = [Value(x.storage, count) for count in counts]
        self.ops.append(Op([x], link, self._sublayer))
        self.ops += [Op([link], part, self._sublayer, passes_gradient=True) for part in parts]
        return parts

    def after(self, x: Value, other: Value) -> Value:
        """Returns a view of `x` whose backward pass also gives `other` a gradient."""
        output = Value(x.storage, x.count)
        self.ops.append(Op([other], link := Value(other.storage, 0), self._sublayer))
        self.ops.append(Op([x, link], output, self._sublayer, passes_gradient=True))
        return output

    def hold(self, *values: Value, scratch: float = 0) -> None:
        """Keeps tensors alive until here, as a Python variable does in the real code.

        `scratch` is the memory of a measurement made here, which a recomputation does not repeat.
        """
        self.ops.append(Op(values, None, self._sublayer, scratch=scratch))

    @contextmanager
    def unit(self, unit: Unit | None, *, last_to_reduce: bool = False) -> Iterator[None]:
        """Records the block as the forward pass of an FSDP unit, if there is one.

        FSDP reduces a unit once its inputs have their gradients. A unit with no such inputs is `last_to_reduce`, and is
        reduced when the pass ends.
        """
        if unit is None:
            yield
            return
        unit = copy(unit)  # Layers that are alike share one Unit, but FSDP keeps a state for each.
        self._units.append(unit)
        self.ops.append(Op((), None, self._sublayer, event=FSDPEvent("enter", unit, reduces=not last_to_reduce)))
        yield
        self.ops.append(Op((), None, self._sublayer, event=FSDPEvent("leave", self._units.pop())))

    def dropped(self, values: Sequence[Value]) -> list[Value]:
        """Returns those of `values` that earlier operations save and that are made again in the backward pass."""
        return [x for x in values if self._recomputation is None and x.storage.recomputation and x.storage.references]

    def allow_fp8(self, *values: Value) -> None:
        """Lets an FP8 policy round these tensors. Inside a recomputed call nothing is stored, so it does nothing."""
        if self._recomputation is None:
            for x in values:
                x.storage.tracked = True
                x.storage.fp8_allowed = True

    def _set_policy(self, values: Sequence[Value], policy: str) -> None:
        """Gives the policy to each tensor that has none yet."""
        for x in values:
            x.storage.tracked = True
            x.storage.policy = x.storage.policy or policy

    def _save(self, storage: Storage) -> Storage:
        """Saves a storage for the backward pass: keeps it, stashes it, or drops it for a recomputation."""
        storage.references += 1
        recomputation = self._recomputation
        if recomputation is not None and not storage.tracked:
            if storage.recomputation is None:
                storage.recomputation = recomputation
                # A matmul saves its input before it runs, so the recomputation can stop short of it.
                recomputation.last = len(self.ops) - 1 if self.ops[-1].is_matmul else len(self.ops)
                recomputation.dropped.append(storage)
            return storage
        storage.tracked = True
        storage.policy = storage.policy or self._policy
        if not (storage.stashed or storage.recomputation or storage.policy == "keep"):
            if storage.fp8_allowed and "fp8" in storage.policy:
                # One byte for each value, and a scale for each block.
                storage.stashed = storage.count * (1 + storage.itemsize / _FP8_BLOCK)
            elif "offload" in storage.policy:
                storage.stashed = storage.size
            else:
                storage.policy = "keep"
            if storage.stashed:
                storage.sublayer = self._sublayer
                self._stashes.append(storage)
        if storage.offloaded:
            self.sublayers = self._sublayer + 1
        return storage

    @contextmanager
    def saving(self, policy: str) -> Iterator[None]:
        """Applies the policy to what is saved inside the block."""
        before = self._policy
        self._policy = policy
        yield
        self._policy = before

    def _begin_recomputation(self, arguments: Sequence[Value]) -> SymbolicRecomputation:
        recomputation = SymbolicRecomputation([self._save(x.storage) for x in arguments], self._sublayer)
        self.recomputations.append(recomputation)
        self.ops.append(Op(arguments, None, self._sublayer, stashes=self._stashes))
        self._stashes = []
        return recomputation

    def _recompute(
        self, call: Callable[[], Sequence[Value]], arguments: Sequence[Value], *, results: bool
    ) -> Sequence[Value]:
        """Records `call` as recomputed: what it saves is dropped, and with `results` so is what it returns."""
        recomputation = self._begin_recomputation(arguments)
        self._recomputation = recomputation
        first = len(self.ops)
        made = call()
        self._recomputation = None
        for storage in (x.storage for x in made if results and not x.storage.tracked):
            if not storage.recomputation:
                recomputation.dropped.append(storage)
            storage.tracked = True
            storage.policy = "recompute"
            storage.recomputation = recomputation
            recomputation.last = len(self.ops)
        recomputation.ops = self.ops[first : recomputation.last]
        return made

    def sublayer(self, kind: str, call: Callable[[], Value], *arguments: Value) -> Value:
        """Records a sublayer under the memory policy of its `kind`. One that offloads nothing joins the next."""
        if self._recomputation is not None:
            return call()
        self._sublayer = self.sublayers
        policy = self.memory.policy(kind)
        if policy != "recompute":
            with self.saving(policy):
                return call()
        self.allow_fp8(*arguments)
        self._set_policy(arguments, self.memory.stored("vision" if kind == "vision" else "residuals"))
        return self._recompute(lambda: [call()], arguments, results=False)[0]

    def elementwise(
        self, call: Callable[[], Sequence[Value]], *arguments: Value, fp8_allowed: bool = True
    ) -> Sequence[Value]:
        """Records a cheap operator under ``memory.elementwise``, which also applies to its results."""
        if self._recomputation is not None:
            return call()
        self._set_policy(arguments, self._policy)
        if fp8_allowed:
            self.allow_fp8(*arguments)
        policy = self.memory.policy("elementwise")
        if policy == "recompute":
            return self._recompute(call, arguments, results=True)
        with self.saving(policy):
            results = call()
        self._set_policy(results, policy)
        if fp8_allowed:
            self.allow_fp8(*results)
        return results

    def compresses(self, width: int) -> bool:
        """Whether SiTU-GLU, on rows of `width`, saves its inputs in FP8 itself."""
        return self._recomputation is None and "fp8" in self._policy and width % _FP8_BLOCK == 0

    def compressing(
        self, inputs: Sequence[Value], exact: Sequence[Value], scratch: float, backward_scratch: float, restored: float
    ) -> Value:
        """Records an elementwise operator that saves FP8 copies of its `inputs`, and the `exact` ones as they are.

        Its recomputation and its backward pass read the copies, and need `restored` more bytes of scratch for that.
        """
        y = self.op(
            [*inputs, *exact],
            inputs[0].count,
            saves=exact,
            extra_saved=sum(x.count + x.size / _FP8_BLOCK for x in inputs),
            scratch=scratch,
            backward_scratch=backward_scratch + restored,
        )
        copies = self.ops[-1].made[-1]
        arguments = [Value(copies, copies.count), *exact]
        policy = self.memory.policy("elementwise")
        if policy == "recompute":
            recomputation = self._begin_recomputation(arguments)
            cost = Cost(traffic=2 * (scratch + restored))
            recomputation.ops = [Op(arguments, y, self._sublayer, [y.storage], scratch=scratch + restored, cost=cost)]
            recomputation.dropped = [y.storage]
            y.storage.recomputation = recomputation
        self.allow_fp8(y)
        self._set_policy([y], policy)
        return y

    def derived(self, policy: str, make: Callable[[], Value], *arguments: Value) -> Value:
        """Records an activation with a `policy` of its own. Under "recompute" it is made again from `arguments`."""
        first = len(self.ops)
        x = make()
        if self._recomputation is None:
            self.allow_fp8(x)
            if policy == "recompute":
                ops = self.ops[first:]
                recomputation = self._begin_recomputation(arguments)
                recomputation.ops = ops
                recomputation.early = True
                recomputation.dropped = [x.storage]
                x.storage.recomputation = recomputation
            self._set_policy([x], policy)
        return x

    def close(self, outputs: Sequence[Value]) -> None:
        """Ends the recording, with the `outputs` that the pipeline holds.

        A recomputation whose results nothing needs releases its arguments.
        """
        for x in outputs:
            x.storage.held = True
        for recomputation in reversed(self.recomputations):
            if not any(storage.references for storage in recomputation.dropped):
                for storage in recomputation.arguments:
                    storage.references -= 1
