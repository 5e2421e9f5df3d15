"""Decides which of the visible GPUs a rank takes."""

from __future__ import annotations

import os
from collections.abc import Mapping


def shares_gpu(environment: Mapping[str, str] = os.environ) -> bool:
    """Whether several ranks may use one GPU. That is for testing a layout: they take turns, and talk over sockets."""
    return environment.get("K3_SHARE_GPU") == "1"


def gpu_index(local_rank: int, visible: int, environment: Mapping[str, str] = os.environ) -> int:
    """Returns the index of this rank's GPU. It is `visible` or more if the rank has none."""
    if not visible:
        return 0
    if shares_gpu(environment):
        return local_rank % visible
    if not _is_bound(local_rank, environment):
        return local_rank
    # Slurm lists the GPUs that it gave the task. If CUDA finds fewer, the rank must not move to a neighbour's.
    return local_rank % max(visible, len(_listed_gpus(environment)))


def _listed_gpus(environment: Mapping[str, str]) -> list[str]:
    return [name for name in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]


def _is_bound(local_rank: int, environment: Mapping[str, str]) -> bool:
    """Returns whether the rank is a Slurm task that sees only some of its node's GPUs."""
    if environment.get("SLURM_LOCALID", str(local_rank)) != str(local_rank):
        return False  # It is one of several ranks within a task, and they all see the task's GPUs.
    binding = environment.get("SLURM_GPU_BIND") or environment.get("SLURM_TRES_BIND", "").partition("gpu:")[2]
    if binding:
        # The value is [verbose,]<type>, and "+" starts the binding of another resource. Any type but "none" binds.
        return binding.removeprefix("verbose,").partition("+")[0] != "none"
    if environment.get("SLURM_GPUS_PER_TASK") or environment.get("SLURM_NTASKS_PER_GPU"):
        return True
    if "gpu" in environment.get("SLURM_TRES_PER_TASK", ""):
        return True
    # Otherwise a wrapper script may have given each task one of the node's GPUs.
    on_node = int(environment.get("SLURM_GPUS_ON_NODE") or 0)
    return "SLURM_LOCALID" in environment and len(_listed_gpus(environment)) == 1 and local_rank < on_node
