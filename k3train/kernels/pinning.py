"""Pins existing host memory in place. torch's own pinned allocator would round its size up to a power of two."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor


def pin(memory: Tensor) -> None:
    """Registers `memory` with CUDA until its storage is freed."""
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
    # Nothing needs unregistering when the process exits, so the finalizer does not run then.
    weakref.finalize(memory.untyped_storage(), runtime.cudaHostUnregister, memory.data_ptr()).atexit = False
