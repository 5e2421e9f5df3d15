"""Copies to the host and back. On a GPU they have a stream of their own, so they overlap with the layers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from k3train.parallel.host_memory import host_like


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _begin_copies(targets: Sequence[Tensor], sources: Sequence[Tensor], device: torch.device) -> Callable[[], None]:
    """The returned call makes the device's own stream wait for the copies. The host never waits."""
    if device.type != "cuda":
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
        return lambda: None
    side = _side_stream(device)
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)
    done = side.record_event()
    return lambda: torch.cuda.current_stream(device).wait_event(done)


class InFlightCopies:
    """Tensors on the device that a copy is still reading or writing. Their memory is not reused before its end."""

    def __init__(self, on_device: Sequence[Tensor], wait: Callable[[], None]) -> None:
        self._on_device = on_device
        self._wait = wait

    def finish(self) -> Sequence[Tensor]:
        self._wait()
        self._wait = lambda: None
        return self._on_device

    def __del__(self) -> None:
        self._wait()


def to_host(tensors: Sequence[Tensor]) -> tuple[list[Tensor], InFlightCopies]:
    copies = [host_like(x) for x in tensors]
    return copies, InFlightCopies(tensors, _begin_copies(copies, tensors, tensors[0].device))


def to_device(tensors: Sequence[Tensor], device: torch.device) -> InFlightCopies:
    copies = [torch.empty(x.shape, dtype=x.dtype, device=device) for x in tensors]
    return InFlightCopies(copies, _begin_copies(copies, tensors, device))


def read_later(x: Tensor) -> Callable[[], Tensor]:
    """The returned call waits for `x` alone, and not for what the device is given in the meantime."""
    if not x.is_cuda:
        return x.cpu
    copy = host_like(x).copy_(x, non_blocking=True)
    done = torch.cuda.current_stream(x.device).record_event()

    def read() -> Tensor:
        done.synchronize()
        return copy

    return read
