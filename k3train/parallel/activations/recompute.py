"""Recomputation: a call whose saved tensors are dropped, and made again when the backward pass first wants one.

`torch.utils.checkpoint` cannot drop a call's results, which is all that an elementwise operation has to give up.
The replay's own graph is thrown away, so gradients flow through the first one, and come out the same to the bit.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from k3train.parallel.activations.storage import Saved, SavedStorage, unpack, whole

T = TypeVar("T")
_remember: Callable[[Callable[[], Any]], Any] | None = None


def once(decide: Callable[[], T]) -> T:
    """A replay takes the first pass's answer, so what `decide` counts is counted once, and no shape changes."""
    return decide() if _remember is None else _remember(decide)


@contextmanager
def _remembering(how: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    global _remember
    before = _remember
    _remember = how
    try:
        yield
    finally:
        _remember = before


@dataclass(frozen=True)
class Argument:
    saved: Saved
    requires_grad: bool

    def get(self) -> Tensor:
        x = unpack(self.saved)
        return x if isinstance(x, nn.Parameter) else x.detach().requires_grad_(self.requires_grad)


def map_nested(kind: type[T], change: Callable[[T], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map_nested(kind, change, item) for item in value)
    return change(value) if isinstance(value, kind) else value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_nested(Tensor, found.append, value)
    return found


class _Enough(Exception):
    pass


class RecomputedTensor(SavedStorage):
    def __init__(self, replay: Recomputation, x: Tensor) -> None:
        self._replay: Recomputation | None = replay
        self._bytes = x.untyped_storage().nbytes()

    def fill(self) -> None:
        assert self._replay is not None
        self._replay.run()

    def hold(self, flat: Tensor) -> None:
        assert flat.nbytes == self._bytes, "a recomputation gave a tensor of another size than the forward pass"
        self.flat = flat
        self._replay = None


class Recomputation:
    """`arguments` has an `Argument` for each tensor. The `quiet` modules replay as in evaluation, counting nothing."""

    def __init__(self, call: Callable[..., Any], arguments: Sequence[Any], quiet: Sequence[nn.Module] = ()) -> None:
        self._call = call
        self._arguments = arguments
        self._quiet = quiet
        self._answers: list[Any] = []
        self._by_turn: dict[int, weakref.ref[RecomputedTensor]] = {}
        self._by_result: dict[int, weakref.ref[RecomputedTensor]] = {}

    def drop_saved(self, turn: int, x: Tensor) -> RecomputedTensor:
        """`x` is the call's saved tensor number `turn`."""
        self._by_turn[turn] = weakref.ref(store := RecomputedTensor(self, x))
        return store

    def drop_result(self, index: int, x: Tensor) -> RecomputedTensor:
        self._by_result[index] = weakref.ref(store := RecomputedTensor(self, x))
        return store

    @contextmanager
    def first_pass(self) -> Iterator[None]:
        def note(decide: Callable[[], Any]) -> Any:
            self._answers.append(decide())
            return self._answers[-1]

        with _remembering(note):
            yield

    def run(self) -> None:
        arguments = map_nested(Argument, Argument.get, self._arguments)
        answers = iter(self._answers)
        results = {index: store for index, ref in self._by_result.items() if (store := ref())}
        # What follows the last saved tensor, such as a sublayer's last product, is of no use to the backward pass.
        last = None if results else max(self._by_turn)
        turn = -1

        def catch(x: Tensor) -> None:
            nonlocal turn
            turn += 1
            if turn in self._by_turn and (store := self._by_turn[turn]()):
                store.hold(whole(x))
            if turn == last:
                raise _Enough

        with (
            suppress(_Enough),
            _evaluating(self._quiet),
            _remembering(lambda _: next(answers)),
            torch.set_grad_enabled(bool(self._by_turn)),
            saved_tensors_hooks(catch, unpack),
        ):
            made = tensors_in(self._call(*arguments))
            for index, store in results.items():
                store.hold(whole(made[index]))


@contextmanager
def _evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    training = [module for module in modules if module.training]
    for module in training:
        vars(module)["training"] = False
    try:
        yield
    finally:
        for module in training:
            vars(module)["training"] = True
