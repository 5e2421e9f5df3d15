"""What stands in for a saved tensor until the backward pass asks for it.

The unit is a tensor's whole storage. However many operations save it, and through whichever views, it is stored once
and brought back once. It is freed with the last of those operations.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from k3train.kernels.fp8 import from_fp8, to_fp8
from k3train.parallel.activations.offload import InFlightCopies, to_device, to_host


def whole(x: Tensor) -> Tensor:
    """All of `x`'s storage, flat and outside the graph."""
    return x.detach().as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)


class SavedStorage:
    flat: Tensor | None = None

    def prefetch(self) -> None:
        """Starts whatever need not be waited for."""

    def fill(self) -> None:
        """Sets `flat`."""
        raise NotImplementedError

    def hold(self, flat: Tensor) -> None:
        """Takes the storage as it is, and lets go of all else."""
        self.flat = flat


class OffloadedStorage(SavedStorage):
    """In FP8, on the host, or both."""

    def __init__(self, flat: Tensor, *, rounded: bool) -> None:
        self._length = len(flat)
        self._device = flat.device
        self._rounded = rounded
        self._parts: Sequence[Tensor] = to_fp8(flat) if rounded else (flat,)
        self._away = False
        self._returning: InFlightCopies | None = None

    def offload(self) -> InFlightCopies:
        self._parts, leaving = to_host(self._parts)
        self._away = True
        return leaving

    def prefetch(self) -> None:
        if self._away:
            self._away, self._returning = False, to_device(self._parts, self._device)

    def fill(self) -> None:
        self.prefetch()
        parts = self._returning.finish() if self._returning else self._parts
        self.hold(from_fp8(parts[0], parts[1], self._length) if self._rounded else parts[0])

    def hold(self, flat: Tensor) -> None:
        self.flat = flat
        self._parts = ()
        self._away = False
        self._returning = None


class PrefetchGroup:
    """What one sublayer has offloaded. When the backward pass reaches a shelf, the one before it sets out too."""

    def __init__(self, before: PrefetchGroup | None) -> None:
        self._before = before if before is None or before.stores else before._before  # type: PrefetchGroup | None
        self.stores: list[weakref.ref[SavedStorage]] = []

    def reach(self) -> None:
        for shelf in (self, self._before):
            while shelf and shelf.stores:
                if store := shelf.stores.pop()():
                    store.prefetch()


class SavedView:
    """One operation's claim on a store."""

    def __init__(self, store: SavedStorage, x: Tensor, shelf: PrefetchGroup) -> None:
        self._store = store
        self._shelf = shelf
        self._dtype = x.dtype
        self._layout = (x.shape, x.stride(), x.storage_offset())

    def get(self) -> Tensor:
        self._shelf.reach()
        if self._store.flat is None:
            with torch.no_grad():
                self._store.fill()
        flat = self._store.flat
        assert flat is not None
        return (flat if flat.dtype == self._dtype else flat.view(self._dtype)).as_strided(*self._layout)


Saved = Tensor | SavedView


def unpack(saved: Saved) -> Tensor:
    return saved.get() if isinstance(saved, SavedView) else saved
