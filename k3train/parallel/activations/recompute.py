"""Activation checkpointing: a call's saved tensors are dropped, and recomputed when the backward pass first needs one.

`torch.utils.checkpoint` is not used, because it cannot drop a call's results when later operations save them, and for
an elementwise operation that is the only memory to be gained. The recomputation's own autograd graph is thrown away.
Gradients flow through the forward pass's graph, so they are the same bit for bit.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from k3train.parallel.activations.storage import Saved, SavedStorage, flat_storage, unpack

T = TypeVar("T")


class _CallState(threading.local):
    """The checkpointed call that a thread is in. Each has its own, since two passes may alternate in two threads."""

    decision_handler: Callable[[Callable[[], Any]], Any] | None = None  # Records or repeats the results of `once`.
    recomputing = False


_state = _CallState()


def is_recomputing() -> bool:
    """Returns whether this thread is repeating a forward pass, which must add nothing to the step's statistics."""
    return _state.recomputing


def once(decide: Callable[[], T]) -> T:
    """Returns ``decide()``, except in a recomputation, which gets the forward pass's result again.

    It is for decisions such as the router's choice of experts. Whatever `decide` counts is counted once, and no shape
    that depends on its result can change.
    """
    return decide() if _state.decision_handler is None else _state.decision_handler(decide)


@contextmanager
def _in_call(decision_handler: Callable[[Callable[[], Any]], Any], *, recomputing: bool) -> Iterator[None]:
    before = _state.decision_handler, _state.recomputing
    _state.decision_handler = decision_handler
    _state.recomputing = recomputing
    try:
        yield
    finally:
        _state.decision_handler, _state.recomputing = before


@dataclass(frozen=True)
class Argument:
    """A tensor argument of a checkpointed call, which may itself be kept, offloaded, in FP8 or recomputed."""

    saved: Saved
    requires_grad: bool

    def get(self) -> Tensor:
        x = unpack(self.saved)
        return x if isinstance(x, nn.Parameter) else x.detach().requires_grad_(self.requires_grad)


def map_nested(kind: type[T], change: Callable[[T], Any], value: Any) -> Any:
    """Applies `change` to each instance of `kind` within nested tuples and lists."""
    if type(value) in (tuple, list):
        return type(value)(map_nested(kind, change, item) for item in value)
    return change(value) if isinstance(value, kind) else value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_nested(Tensor, found.append, value)
    return found


class _StopEarly(Exception):
    """Ends a recomputation once it has produced the last tensor that the backward pass needs."""


class RecomputedTensor(SavedStorage):
    """A dropped storage, which is restored by running its recomputation."""

    def __init__(self, recomputation: Recomputation, x: Tensor) -> None:
        self._recomputation: Recomputation | None = recomputation
        self._bytes = x.untyped_storage().nbytes()

    def restore(self) -> None:
        assert self._recomputation is not None
        self._recomputation.run()

    def hold(self, flat: Tensor) -> None:
        assert flat.nbytes == self._bytes, "a recomputation gave a tensor of another size than the forward pass"
        self.flat = flat
        self._recomputation = None


class Recomputation:
    """One checkpointed call, and the tensors that were dropped from it.

    `arguments` has an `Argument` in place of each tensor.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._function = function
        self._arguments = arguments
        self._decisions: list[Any] = []
        self._dropped_saved: dict[int, weakref.ref[RecomputedTensor]] = {}
        self._dropped_results: dict[int, weakref.ref[RecomputedTensor]] = {}

    def drop_saved(self, saved_index: int, x: Tensor) -> RecomputedTensor:
        """Returns a stand-in for `x`, which is number `saved_index` among the tensors that the call saves."""
        storage = RecomputedTensor(self, x)
        self._dropped_saved[saved_index] = weakref.ref(storage)
        return storage

    def drop_result(self, index: int, x: Tensor) -> RecomputedTensor:
        """Returns a stand-in for `x`, which is number `index` among the tensors that the call returns."""
        storage = RecomputedTensor(self, x)
        self._dropped_results[index] = weakref.ref(storage)
        return storage

    @contextmanager
    def first_pass(self) -> Iterator[None]:
        """A context for the call's forward pass, which records the results of `once`."""

        def record(decide: Callable[[], Any]) -> Any:
            self._decisions.append(decide())
            return self._decisions[-1]

        with _in_call(record, recomputing=False):
            yield

    def run(self) -> None:
        """Runs the call again, and restores each dropped tensor that is still needed."""
        arguments = map_nested(Argument, Argument.get, self._arguments)
        decisions = iter(self._decisions)
        referents = {index: reference() for index, reference in self._dropped_results.items()}
        results = {index: storage for index, storage in referents.items() if storage}
        # What follows the last saved tensor, such as a sublayer's last matmul, is of no use to the backward pass.
        last_needed = None if results else max(self._dropped_saved)
        saved_index = -1

        def capture(x: Tensor) -> None:
            nonlocal saved_index
            saved_index += 1
            reference = self._dropped_saved.get(saved_index)
            storage = reference() if reference else None
            if storage:
                storage.hold(flat_storage(x))
            if saved_index == last_needed:
                raise _StopEarly

        with (
            suppress(_StopEarly),
            _in_call(lambda _: next(decisions), recomputing=True),
            torch.set_grad_enabled(bool(self._dropped_saved)),
            saved_tensors_hooks(capture, unpack),
        ):
            outputs = tensors_in(self._function(*arguments))
            for index, storage in results.items():
                storage.hold(flat_storage(outputs[index]))
