"""Allocates host memory, and marks it as such.

When the device is a CPU, host and device memory are the same. The mark lets a dry run count them apart.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_thread = threading.local()


@contextmanager
def on_host() -> Iterator[None]:
    """A context in which this thread's allocations count as host memory."""
    before = allocating_on_host()
    _thread.on_host = True
    try:
        yield
    finally:
        _thread.on_host = before


def allocating_on_host() -> bool:
    return getattr(_thread, "on_host", False)


def host_like(x: Tensor) -> Tensor:
    """Returns an empty, contiguous host tensor like `x`. It is pinned if `x` is on a GPU, so copies need not block."""
    with on_host():
        return torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=x.is_cuda)
