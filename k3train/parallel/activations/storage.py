"""The objects that autograd holds in place of saved tensors that were rounded, offloaded or dropped.

The unit is a tensor's whole storage. However many operations save it, and through whichever views, it is stored once
and restored once. It is freed with the last of those operations.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from k3train.kernels.registry import ops
from k3train.parallel.activations.offload import HostPages, InFlightCopies, to_device, to_host
from k3train.parallel.activations.window import Sublayer


def flat_storage(x: Tensor) -> Tensor:
    """Returns all of `x`'s storage as a vector, detached from the graph."""
    return x.detach().as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)


class SavedStorage:
    """The storage of a saved tensor, in a form from which it can be restored. Once restored, it is in `flat`."""

    flat: Tensor | None = None

    def prefetch(self) -> None:
        """Starts the part of the restoration that can run in the background."""

    def restore(self) -> None:
        """Finishes the restoration, and sets `flat`."""
        raise NotImplementedError

    def hold(self, flat: Tensor) -> None:
        """Takes `flat` as the restored storage, and frees every other form of it."""
        self.flat = flat


class OffloadedStorage(SavedStorage):
    """A storage that is kept in FP8 (if `rounded`), on the host (after `offload` and `leave_device`), or both."""

    def __init__(self, flat: Tensor, *, rounded: bool) -> None:
        self._length = len(flat)
        self._device = flat.device
        self._rounded = rounded
        self._parts: Sequence[Tensor] = ops.to_fp8(flat) if rounded else (flat,)  # In FP8: values and scales.
        self._on_host: list[HostPages] = []
        self._outgoing: InFlightCopies | None = None
        self._incoming: InFlightCopies | None = None

    def offload(self) -> None:
        """Starts the copy to the host. The device's memory is held until `leave_device`."""
        self._on_host, self._outgoing = to_host(self._parts)

    def leave_device(self) -> None:
        self._outgoing = None  # This makes the device wait for the copy.
        if self._on_host:
            self._parts = ()

    def prefetch(self) -> None:
        # One that is needed before it has left the device stays there, and is not copied back.
        if self._on_host and not self._parts:
            self._incoming = to_device(self._on_host, self._device)
        self._on_host = []

    def restore(self) -> None:
        self.prefetch()
        parts = self._incoming.finish() if self._incoming else self._parts
        self.hold(ops.from_fp8(parts[0], parts[1], self._length) if self._rounded else parts[0])

    def hold(self, flat: Tensor) -> None:
        self.flat = flat
        self._parts = ()
        self._on_host = []
        self._incoming = None


class SavedView:
    """One saved tensor, as a view of a `SavedStorage`."""

    def __init__(self, storage: SavedStorage, x: Tensor, sublayer: Sublayer) -> None:
        self._storage = storage
        self._sublayer = sublayer
        self._dtype = x.dtype
        self._layout = (x.shape, x.stride(), x.storage_offset())

    def get(self) -> Tensor:
        """Returns the tensor, and restores its storage first if no other view has."""
        self._sublayer.begin_backward()
        if self._storage.flat is None:
            with torch.no_grad():
                self._storage.restore()
        flat = self._storage.flat
        assert flat is not None
        return (flat if flat.dtype == self._dtype else flat.view(self._dtype)).as_strided(*self._layout)


Saved = Tensor | SavedView


def unpack(saved: Saved) -> Tensor:
    """The unpack hook for `saved_tensors_hooks`."""
    return saved.get() if isinstance(saved, SavedView) else saved
