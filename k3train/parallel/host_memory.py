"""Host memory beside a device's. Where the device is a CPU the two are one, so a count of them needs this mark."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_thread = threading.local()


@contextmanager
def on_host() -> Iterator[None]:
    """What this thread allocates within is the host's."""
    before = allocating_on_host()
    _thread.on_host = True
    try:
        yield
    finally:
        _thread.on_host = before


def allocating_on_host() -> bool:
    return getattr(_thread, "on_host", False)


def host_like(x: Tensor) -> Tensor:
    """Empty and contiguous. It is pinned if `x` is on a GPU, so that copies need not block."""
    with on_host():
        return torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=x.is_cuda)
