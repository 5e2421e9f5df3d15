"""Decides, for each tensor that a stage's forward pass saves, how it is stored until the backward pass.

A *policy* is one of keep, recompute, fp8, offload and fp8_offload, and the config's ``memory`` section sets one for
each kind of activation. A tensor gets the policy of the first kind that claims it (`claim`), or else that of the
sublayer that saves it. Unless it is kept, autograd holds a *stand-in* from `storage.py` in its place.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakIdKeyDictionary

from k3train.config.memory import MemoryConfig, Policy
from k3train.parallel.activations.recompute import Argument, Recomputation, map_nested, tensors_in
from k3train.parallel.activations.storage import (
    OffloadedStorage,
    Saved,
    SavedStorage,
    SavedView,
    flat_storage,
    unpack,
)
from k3train.parallel.activations.window import OffloadWindow


class _ThreadState(threading.local):
    """Each thread has its own, since the overlapped schedule runs a forward pass beside another's recomputation."""

    active: SavedTensorManager | None = None


_thread = _ThreadState()


def active_manager() -> SavedTensorManager | None:
    """Returns the manager of the training forward pass under way. There is none inside a checkpointed call."""
    return _thread.active


@contextmanager
def managed_by(manager: SavedTensorManager | None) -> Iterator[None]:
    """A context in which `manager` is the active one."""
    before = _thread.active
    _thread.active = manager
    try:
        yield
    finally:
        _thread.active = before


def is_weight(x: Tensor) -> bool:
    """Returns whether `x` is a parameter or a view of one. FSDP manages their memory, so no policy applies."""
    return isinstance(x, nn.Parameter) or isinstance(x._base, nn.Parameter)


@dataclass
class _StorageInfo:
    """What the manager has decided about one storage."""

    policy: Policy | None = None
    allows_fp8: bool = False
    saved: SavedStorage | None = None  # Its stand-in, once it has been rounded, offloaded or dropped.


class SavedTensorManager:
    """Applies the memory policies to the tensors that one forward pass of a stage saves, by autograd's hooks."""

    def __init__(self, memory: MemoryConfig, window: OffloadWindow) -> None:
        self.memory = memory
        self._infos = WeakIdKeyDictionary()  # A `_StorageInfo` for each live storage.
        self.policy: Policy = "keep"  # The current sublayer's.
        self._window = window
        self._sublayer = window.begin_forward()

    def _info(self, x: Tensor) -> _StorageInfo:
        info: _StorageInfo = self._infos.setdefault(x.untyped_storage(), _StorageInfo())
        return info

    def claim(self, tensors: Any, policy: Policy | None = None) -> None:
        """Gives `policy`, or the current sublayer's, to those of the nested `tensors` that have none yet."""
        for info in map(self._info, tensors_in(tensors)):
            info.policy = info.policy or policy or self.policy

    def allow_fp8(self, tensors: Any) -> None:
        """Marks `tensors` as safe to store in FP8.

        Only the inputs and outputs of matmuls and elementwise operations are marked. Statistics and states stay exact.
        """
        for x in tensors_in(tensors):
            self._info(x).allows_fp8 |= x.ndim > 1

    def close(self, outputs: Any) -> None:
        """Ends the forward pass.

        The pipeline keeps a stage's `outputs` on the device anyway. So if one has a stand-in, that is pointed at the
        output itself, and its rounded or offloaded copy is freed.
        """
        for x in tensors_in(outputs):
            if saved := self._info(x).saved:
                saved.hold(flat_storage(x))
        self._infos.clear()

    def next_sublayer(self) -> None:
        self._sublayer = self._window.next_sublayer()

    @contextmanager
    def saving(self, policy: Policy) -> Iterator[None]:
        """A context in which saved tensors that nothing has claimed get `policy`."""
        before = self.policy
        self.policy = policy
        try:
            with saved_tensors_hooks(self._pack, unpack):
                yield
        finally:
            self.policy = before

    def _pack(self, x: Tensor) -> Saved:
        """The pack hook: returns `x` itself if it is kept, and otherwise a view of its stand-in."""
        if is_weight(x):
            return x.detach()
        info = self._info(x)
        info.policy = info.policy or self.policy
        if info.saved is None and info.policy != "keep" and x.is_floating_point():
            rounded = info.allows_fp8 and "fp8" in info.policy
            offloaded = "offload" in info.policy
            if rounded or offloaded:
                storage = OffloadedStorage(flat_storage(x), rounded=rounded)
                info.saved = storage
                if offloaded:
                    storage.offload()
                    self._sublayer.add_leaving(storage)
        if info.saved is None:
            info.policy = "keep"
            return x.detach()
        if "offload" in info.policy:
            self._sublayer.add_needed(info.saved)
        return SavedView(info.saved, x, self._sublayer)

    def _save_arguments(self, arguments: Sequence[Any], copy_weights: bool = False) -> Any:
        """Returns `arguments` with each tensor saved under its policy, as an `Argument`."""

        def keep(x: Tensor) -> Argument:
            if is_weight(x):
                return Argument(x.detach().clone() if copy_weights else x, x.requires_grad)
            return Argument(self._pack(x), x.requires_grad)

        return map_nested(Tensor, keep, arguments)

    def save(self, x: Tensor) -> Saved:
        """Stores `x` under its policy, as if an operation had saved it. `unpack` gives it back."""
        return self._pack(x)

    def recompute_from(self, x: Tensor, function: Callable[..., Tensor], *arguments: Any) -> None:
        """Drops `x`: any operation that saves it gets ``function(*arguments)`` in the backward pass instead."""
        recomputation = Recomputation(function, self._save_arguments(arguments))
        self._infos[x.untyped_storage()] = _StorageInfo("recompute", saved=recomputation.drop_result(0, x))

    def recompute(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        *,
        drop_results: bool,
        copy_weights: bool = False,
    ) -> Any:
        """Checkpoints ``function(*arguments)``: saves the arguments, and drops the tensors that the call saves.

        With `drop_results`, later operations that save one of the results get it from the recomputation too.
        `copy_weights` saves copies of the weights among the arguments; it is for small ones that FSDP may have sharded
        again by the time that a result is needed.
        """
        recomputation = Recomputation(function, self._save_arguments(arguments, copy_weights))
        dropped = WeakIdKeyDictionary()
        saved_indices = itertools.count()

        def pack(x: Tensor) -> Saved:
            saved_index = next(saved_indices)
            storage = x.untyped_storage()
            # Weights, and tensors known from outside the call, such as its arguments, are saved and not dropped.
            if is_weight(x) or storage in self._infos:
                return self._pack(x)
            if storage not in dropped:
                dropped[storage] = recomputation.drop_saved(saved_index, x)
            return SavedView(dropped[storage], x, self._sublayer)

        with managed_by(None), recomputation.first_pass(), saved_tensors_hooks(pack, unpack):
            results = function(*arguments)
        if drop_results:
            for index, x in enumerate(tensors_in(results)):
                storage = x.untyped_storage()
                if storage not in self._infos:
                    saved = dropped.get(storage) or recomputation.drop_result(index, x)
                    self._infos[storage] = _StorageInfo("recompute", saved=saved)
        return results


def mark_recomputable(kind: str, x: Tensor, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Returns `x`, marked as an activation of `kind` that ``function(*arguments)`` can compute again."""
    manager = active_manager()
    if manager is not None:
        manager.allow_fp8(x)
        policy = manager.memory.policy(kind)
        if policy == "recompute":
            manager.recompute_from(x, function, *arguments)
        else:
            manager.claim(x, policy)
    return x
