"""Sets up and ends `torch.distributed` in a rank: its device, its process groups, and a clean exit."""

from __future__ import annotations

import ctypes
import os
import platform
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from k3train.config import Config
from k3train.errors import InputError
from k3train.orchestrator.allocator import cap_allocator, default_to_expandable_segments
from k3train.orchestrator.devices import gpu_index, shares_gpu
from k3train.parallel.connections import connect
from k3train.parallel.mesh import Mesh

# Options for `mallopt`. M_TRIM_THRESHOLD (-1) is -1, so the heap never shrinks. M_MMAP_MAX (-4) is 0, so even large
# allocations come from the heap.
_MALLOC_OPTIONS = {-1: -1, -4: 0}


def choose_device(config: Config, local_rank: int) -> torch.device:
    """Returns this rank's device according to ``train.device``, and makes a GPU the current one."""
    wanted = config.train.device
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index = gpu_index(local_rank, visible)
    if index >= visible:
        raise InputError(
            f"train.device={wanted} needs GPU {index} of this node, but torch {torch.__version__} sees {visible} CUDA "
            "GPUs. Install a CUDA build of torch, use fewer ranks a node, or set train.device=cpu."
        )
    default_to_expandable_segments()
    torch.cuda.set_device(index)
    # Packed documents give attention new shapes all the time, and cuDNN would compile a plan for each.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", index)


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory, for training on a CPU.

    Otherwise it gives each large tensor's pages back, and faults them in again for the next tensor.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def join(config: Config, device: torch.device, store: dist.Store, rank: int, world_size: int) -> None:
    """Initializes the default process group: NCCL on a GPU, and gloo on a CPU."""
    if device.type == "cpu":
        keep_freed_memory()
    elif shares_gpu():
        # NCCL refuses two ranks on one GPU of one host, so each process passes for a host of its own.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"
    if config.train.deterministic:
        # cuBLAS is deterministic only with a fixed workspace, here 8 buffers of 4096 KiB.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=config.parallel.timeout_seconds),
    )


def connected_mesh(config: Config, device: torch.device) -> Mesh:
    """Builds the process groups after `join`.

    On a GPU it also uses each group once, so that NCCL allocates its buffers now, and then limits torch to the memory
    that is left.
    """
    mesh = Mesh(config.parallel, device)
    if device.type == "cuda":
        connect(config, mesh)
        cap_allocator(mesh)
    return mesh


def leave_together(device: torch.device, store: dist.Store, rank: int, world_size: int) -> None:
    """Returns once every rank has finished its work. Rank 0, which serves the store, returns last.

    The ranks meet in the store, since a collective cannot show that all have finished: NCCL's kernel may end while its
    last bytes are still to be sent.
    """
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    if store.add("leaving/finished", 1) == world_size:
        store.set("leaving/all finished", "yes")
    store.wait(["leaving/all finished"])
    if store.add("leaving/left", 1) == world_size:
        store.set("leaving/all left", "yes")
    if rank == 0:
        store.wait(["leaving/all left"])
