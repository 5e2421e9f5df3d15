"""Decides, for each tensor that a stage's forward pass saves, how it waits for the backward pass.

A tensor has the policy of the first kind that claims it, or else that of the sublayer that saves it.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakIdKeyDictionary

from k3train.config.memory import MemoryConfig, Policy
from k3train.parallel.activations.offload import InFlightCopies
from k3train.parallel.activations.recompute import Argument, Recomputation, map_nested, tensors_in
from k3train.parallel.activations.storage import (
    OffloadedStorage,
    PrefetchGroup,
    Saved,
    SavedStorage,
    SavedView,
    unpack,
    whole,
)

_open: SavedTensorManager | None = None


def open_ledger() -> SavedTensorManager | None:
    """There is none outside a training stage's forward pass, or inside a call that will be replayed."""
    return _open


@contextmanager
def opened(ledger: SavedTensorManager | None) -> Iterator[None]:
    global _open
    before = _open
    _open = ledger
    try:
        yield
    finally:
        _open = before


def is_weight(x: Tensor) -> bool:
    return isinstance(x, nn.Parameter) or isinstance(x._base, nn.Parameter)


@dataclass
class _Note:
    policy: Policy | None = None
    roundable: bool = False
    store: SavedStorage | None = None


class SavedTensorManager:
    def __init__(self, memory: MemoryConfig) -> None:
        self.memory = memory
        self._notes = WeakIdKeyDictionary()
        self._policy: Policy = "keep"
        self._shelf = PrefetchGroup(None)
        self._leaving: tuple[list[InFlightCopies], list[InFlightCopies]] = ([], [])

    def _note(self, x: Tensor) -> _Note:
        note: _Note = self._notes.setdefault(x.untyped_storage(), _Note())
        return note

    def claim(self, tensors: Any, policy: Policy | None = None) -> None:
        """For `policy`, or the present sublayer's."""
        for note in map(self._note, tensors_in(tensors)):
            note.policy = note.policy or policy or self._policy

    def allow_rounding(self, tensors: Any) -> None:
        """FP8 is for what products and elementwise operations take and give. Statistics and states stay exact."""
        for x in tensors_in(tensors):
            self._note(x).roundable |= x.ndim > 1

    def close(self, outputs: Any) -> None:
        """The pipeline holds a stage's outputs in any case, so a second copy of one is dropped."""
        for x in tensors_in(outputs):
            if store := self._note(x).store:
                store.hold(whole(x))
        self._notes.clear()
        self._leaving = [], []

    def next_sublayer(self) -> None:
        """Copies to the host have one sublayer's time to finish. Then the device waits, which bounds their memory."""
        self._shelf, self._leaving = PrefetchGroup(self._shelf), (self._leaving[1], [])

    @contextmanager
    def saving(self, policy: Policy) -> Iterator[None]:
        before = self._policy
        self._policy = policy
        try:
            with saved_tensors_hooks(self._pack, unpack):
                yield
        finally:
            self._policy = before

    def _pack(self, x: Tensor) -> Saved:
        if is_weight(x):
            return x.detach()
        note = self._note(x)
        note.policy = note.policy or self._policy
        if note.store is None and note.policy != "keep" and x.is_floating_point():
            rounded = note.roundable and "fp8" in note.policy
            offloaded = "offload" in note.policy
            if rounded or offloaded:
                note.store = parked = OffloadedStorage(whole(x), rounded=rounded)
                if offloaded:
                    self._leaving[1].append(parked.offload())
        if note.store is None:
            note.policy = "keep"
            return x.detach()
        if "offload" in note.policy:
            self._shelf.stores.append(weakref.ref(note.store))
        return SavedView(note.store, x, self._shelf)

    def _arguments(self, arguments: Sequence[Any], copy_weights: bool = False) -> Any:
        def keep(x: Tensor) -> Argument:
            if is_weight(x):
                return Argument(x.detach().clone() if copy_weights else x, x.requires_grad)
            return Argument(self._pack(x), x.requires_grad)

        return map_nested(Tensor, keep, arguments)

    def remake_from(self, x: Tensor, remake: Callable[..., Tensor], *arguments: Any) -> None:
        """Whoever saves `x` will get ``remake(*arguments)`` for it."""
        self._notes[x.untyped_storage()] = _Note(
            "recompute", store=Recomputation(remake, self._arguments(arguments)).drop_result(0, x)
        )

    def recompute(
        self,
        call: Callable[..., Any],
        arguments: Sequence[Any],
        *,
        results: bool,
        quiet: Sequence[nn.Module] = (),
        copy_weights: bool = False,
    ) -> Any:
        """Keeps the arguments alone. With `results`, whoever saves one of those gets it from the replay too.

        `copy_weights` is for small ones that may be sharded again by the time that a result is wanted.
        """
        replay = Recomputation(call, self._arguments(arguments, copy_weights), quiet)
        dropped = WeakIdKeyDictionary()
        turns = itertools.count()

        def pack(x: Tensor) -> Saved:
            turn = next(turns)
            storage = x.untyped_storage()
            if is_weight(x) or storage in self._notes:
                return self._pack(x)
            if storage not in dropped:
                dropped[storage] = replay.drop_saved(turn, x)
            return SavedView(dropped[storage], x, self._shelf)

        with opened(None), replay.first_pass(), saved_tensors_hooks(pack, unpack):
            made = call(*arguments)
        for index, x in enumerate(tensors_in(made) if results else ()):
            if (storage := x.untyped_storage()) not in self._notes:
                self._notes[storage] = _Note("recompute", store=dropped.get(storage) or replay.drop_result(index, x))
        return made


def derived(kind: str, x: Tensor, remake: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Gives `x`, as an activation of `kind` that ``remake(*arguments)`` can make again."""
    if _open is not None:
        _open.allow_rounding(x)
        if (policy := _open.memory.policy(kind)) == "recompute":
            _open.remake_from(x, remake, *arguments)
        else:
            _open.claim(x, policy)
    return x
