"""Asynchronous copies to the host and back. On a GPU each direction has a stream, so they overlap with compute."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from k3train.parallel.host_memory import host_like
from k3train.parallel.overlap.script import Link
from k3train.parallel.overlap.turns import begin_transfer

# torch rounds a pinned buffer up to a power of two, and reuses it only for that size. Pages waste next to nothing.
PAGE_BYTES = 16 << 20
HostPages = list[Tensor]  # The consecutive rows of one tensor, in pinned memory.


@functools.cache
def _side_stream(device: torch.device, to_host: bool) -> Any:
    return torch.get_device_module(device).Stream(device)


def _begin_copies(
    targets: Sequence[Tensor], sources: Sequence[Tensor], device: torch.device, *, to_host: bool
) -> Callable[[], None]:
    """Starts the copies, and returns a call that makes the current stream wait for them. The host never waits."""
    module = torch.get_device_module(device)  # A CPU's streams and events do nothing.
    side = _side_stream(device, to_host)
    side.wait_stream(module.current_stream(device))
    with module.stream(side):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)
    done = side.record_event()
    return lambda: module.current_stream(device).wait_event(done)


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


def _pages(tensors: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
    return [x.split(PAGE_BYTES // (math.prod(x.shape[1:]) * x.element_size())) for x in tensors]


def to_host(tensors: Sequence[Tensor]) -> tuple[list[HostPages], InFlightCopies]:
    """Starts copying `tensors` to pinned host memory. Returns each one's pages there, and the copies under way."""
    sources = _pages(tensors)
    copies = [[host_like(page) for page in pages] for pages in sources]
    wait = _begin_copies([*chain(*copies)], [*chain(*sources)], tensors[0].device, to_host=True)
    return copies, InFlightCopies(tensors, wait)


def to_device(copies: Sequence[HostPages], device: torch.device) -> InFlightCopies:
    """Starts copying the results of `to_host` to `device`. The result's `finish` returns the tensors."""
    tensors = [
        torch.empty(sum(map(len, pages)), *pages[0].shape[1:], dtype=pages[0].dtype, device=device) for pages in copies
    ]
    wait = _begin_copies([*chain(*_pages(tensors))], [*chain(*copies)], device, to_host=False)
    return InFlightCopies(tensors, wait)


def read_later(x: Tensor) -> Callable[[], Tensor]:
    """Starts copying `x` to the host. Returns a call that waits for that copy, but not for later work, and gives it."""
    copy = host_like(x).copy_(x, non_blocking=True)
    done = torch.get_device_module(x.device).Event()
    done.record()
    # The device's queue would run dry while the host waits, unless the overlapped schedule's other pass adds to it.
    let_other_pass_run = begin_transfer(Link.HOST, 0)

    def read() -> Tensor:
        let_other_pass_run()
        done.synchronize()
        return copy

    return read
