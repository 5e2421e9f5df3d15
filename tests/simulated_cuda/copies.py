"""Copies between the host and the device.

A copy to or from pinned memory is in flight until the host has waited for it. Until then the host finds poison where
a download will arrive, and may not change what an upload will read.
"""

import ctypes
import functools
from dataclasses import dataclass

import numpy as np
import torch

from tests.simulated_cuda import streams
from tests.simulated_cuda.findings import Kind, call_site, report
from tests.simulated_cuda.memory import POISON, Access, host_view, launch, view_like

# Beside the views, the operators that do not touch a tensor's values themselves, by the start of their names.
_UNREAD = ("empty", "new_", "zeros_like", "ones_like", "full_like", "is_", "set_", "result_type", "_to_copy")


class PinnedStorage:
    """Pinned memory as the device sees it, beside what the host sees."""

    def __init__(self, storage):
        size = storage.nbytes()
        self.address = storage.data_ptr()
        self.host = np.ctypeslib.as_array((ctypes.c_ubyte * size).from_address(self.address))
        self.device = np.zeros(size, np.uint8)
        # For each byte, how many copies are in flight, and how many of them write it.
        self._copies = np.zeros(size, np.uint16)
        self._downloads = np.zeros(size, np.uint16)

    def begin(self, access, site):
        """Brings the device's view up to date for one more copy."""
        part = slice(access.start, access.stop)
        self._check_unchanged(part, site)
        np.copyto(self.device[part], self.host[part], where=self._copies[part] == 0)
        self._copies[part] += 1
        if access.writes:
            self._downloads[part] += 1
            self.host[part] = POISON

    def end(self, access, site):
        part = slice(access.start, access.stop)
        self._check_unchanged(part, site)
        self._copies[part] -= 1
        if access.writes:
            self._downloads[part] -= 1
            self.host[part] = self._shown(part)

    def _shown(self, part):
        return np.where(self._downloads[part] > 0, np.uint8(POISON), self.device[part])

    def _check_unchanged(self, part, site):
        if ((self.host[part] != self._shown(part)) & (self._copies[part] > 0)).any():
            report(Kind.COPY_IN_FLIGHT, f"the host wrote to the pinned memory of the copy at {site} before its end")


@dataclass(frozen=True)
class Transfer:
    tensor: torch.Tensor  # It keeps the memory, as torch's allocator of pinned memory would.
    pinned: PinnedStorage
    access: Access
    operation: streams.Operation


_in_flight = []


def copy(target, source, non_blocking=False):
    """`aten::copy_`, where either side is on the device."""
    if not isinstance(source, torch.Tensor):
        source = torch.tensor(source, dtype=target.dtype, device="cpu")
    if not target.numel():
        return target
    if target.is_cuda and source.is_cuda:
        launch([source], [target])
        host_view(target).copy_(host_view(source))
        return target
    on_host = source if target.is_cuda else target
    # Torch stages any other host tensor in pageable memory, which the host fills or empties during the call.
    direct = non_blocking and on_host.is_contiguous() and on_host.is_pinned()
    if direct:
        _begin_transfer(target, source, on_host)
    elif target.is_cuda:
        launch([], [target])
        if not non_blocking:
            streams.current().synchronize()
        host_view(target).copy_(source)
    else:
        launch([source], [])
        streams.current().synchronize()
        target.copy_(host_view(source))
    return target


def _begin_transfer(target, source, on_host):
    storage = on_host.untyped_storage()
    with streams.lock:
        if not hasattr(storage, "pinned"):
            storage.pinned = PinnedStorage(storage)
        access = Access.to(on_host, writes=on_host is target)
        operation = launch([source], [target])
        storage.pinned.begin(access, operation.site)
        for_device = view_like(on_host, storage.pinned.device.ctypes.data)
        if access.writes:
            for_device.copy_(host_view(source))
        else:
            host_view(target).copy_(for_device)
        _in_flight.append(Transfer(on_host, storage.pinned, access, operation))


def end_finished_transfers():
    finished = [transfer for transfer in _in_flight if transfer.operation.is_over()]
    _in_flight[:] = [transfer for transfer in _in_flight if not transfer.operation.is_over()]
    for transfer in finished:
        transfer.pinned.end(transfer.access, transfer.operation.site)


def check_host_access(qualified_name, address, size):
    """Reports an operator on the host that is given memory which a download has yet to fill."""
    name = qualified_name.decode().removeprefix("aten::")
    is_read = name == "resolve_neg" or not (name.startswith(_UNREAD) or _is_view(name))  # `tolist` calls the first.
    if not is_read:
        return
    for transfer in list(_in_flight):
        start = address - transfer.pinned.address
        if transfer.access.conflicts_with(Access(start, start + size, writes=False)):
            site = transfer.operation.site
            report(Kind.COPY_IN_FLIGHT, f"{name} at {call_site()} does not wait for the copy at {site}")


@functools.cache
def _is_view(name):
    operator = getattr(torch.ops.aten, name, None)
    return operator is not None and any(getattr(operator, overload).is_view for overload in operator.overloads())
