"""Configures torch's GPU memory allocator."""

from __future__ import annotations

import os
import zlib

import torch

from k3train.orchestrator.devices import shares_gpu
from k3train.parallel.mesh import Mesh

# torch reads the first of these that is set, when CUDA starts.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# GPU memory that is kept from torch, for what allocates outside it later: the code and stacks of kernels, which load at
# their first launch, cuBLAS's handles, and the buffers of any NCCL algorithm that the warm-up of the process groups
# (`parallel.connections.connect`) did not use.
RESERVED_BYTES = 1 << 30


def _settings() -> str | None:
    """Returns the allocator settings in the environment, if the user has made any."""
    return next((os.environ[name] for name in _VARIABLES if name in os.environ), None)


def default_to_expandable_segments() -> None:
    """Lets the allocator grow its segments, unless the user has configured it. Call it before CUDA starts.

    The experts' tensors have new sizes in every layer, which would fragment segments of fixed sizes.
    """
    if _settings() is None:
        os.environ[_VARIABLES[0]] = "expandable_segments:True"


def cap_allocator(mesh: Mesh) -> None:
    """Limits torch to the GPU memory that is free now, less `RESERVED_BYTES`. All ranks call it together.

    When torch reaches this limit, it frees its cached blocks. Without a limit, its cache could fill the GPU, and other
    libraries, such as NCCL, would run out of memory.
    """
    device = mesh.device
    sharers = _ranks_on_this_gpu(mesh)
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    _barrier(mesh)  # Other ranks may take memory on this GPU until they have warmed up NCCL.
    free, total = torch.cuda.mem_get_info(device)
    _barrier(mesh)  # Ranks that share a GPU all measure it before any builds its model.
    room = free // sharers - RESERVED_BYTES
    if room <= 0:
        raise torch.OutOfMemoryError(
            f"CUDA out of memory before the model is built: GPU {device.index} has {free / 2**30:.1f} of "
            f"{total / 2**30:.1f} GiB free for {sharers} rank(s). See what holds the rest with nvidia-smi."
        )
    if "per_process_memory_fraction" not in (_settings() or ""):
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(device) + room) / total, device)


def _barrier(mesh: Mesh) -> None:
    mesh.world.all_reduce(torch.zeros(1, device=mesh.device)).item()


def _ranks_on_this_gpu(mesh: Mesh) -> int:
    """Counts the ranks that use this rank's GPU. There are several only under ``K3_SHARE_GPU``."""
    if not shares_gpu():
        return 1
    identity = zlib.crc32(str(torch.cuda.get_device_properties(mesh.device).uuid).encode())
    return mesh.world.stack(torch.tensor(identity, device=mesh.device)).tolist().count(identity)
