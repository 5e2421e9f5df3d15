"""Asynchronous copies to the host and back. On a GPU they have a stream of their own, so they overlap with compute."""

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
    """Starts the copies, and returns a call that makes the current stream wait for them. The host never waits."""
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
    """Holds the device tensors that copies are still reading or writing, so that their memory is not reused.

    Dropping this object makes the current stream wait for the copies.
    """

    def __init__(self, on_device: Sequence[Tensor], wait: Callable[[], None]) -> None:
        self._on_device = on_device
        self._wait = wait

    def finish(self) -> Sequence[Tensor]:
        """Makes the current stream wait for the copies, and returns the device tensors."""
        self._wait()
        self._wait = lambda: None
        return self._on_device

    def __del__(self) -> None:
        self._wait()


def to_host(tensors: Sequence[Tensor]) -> tuple[list[Tensor], InFlightCopies]:
    """Starts copying `tensors` to pinned host memory. Returns the host tensors and the copies under way."""
    copies = [host_like(x) for x in tensors]
    return copies, InFlightCopies(tensors, _begin_copies(copies, tensors, tensors[0].device))


def to_device(tensors: Sequence[Tensor], device: torch.device) -> InFlightCopies:
    """Starts copying `tensors` to `device`. The result's `finish` returns the new tensors."""
    copies = [torch.empty(x.shape, dtype=x.dtype, device=device) for x in tensors]
    return InFlightCopies(copies, _begin_copies(copies, tensors, device))


def read_later(x: Tensor) -> Callable[[], Tensor]:
    """Starts copying `x` to the host. Returns a call that waits for that copy, but not for later work, and gives it."""
    if not x.is_cuda:
        return x.cpu
    copy = host_like(x).copy_(x, non_blocking=True)
    done = torch.cuda.current_stream(x.device).record_event()

    def read() -> Tensor:
        done.synchronize()
        return copy

    return read
