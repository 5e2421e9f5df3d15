"""The CPUs and the memory that a job asks of each node."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from k3train.config.slurm import SlurmConfig
from k3train.errors import InputError

Nodes = Sequence[tuple[str, int]]  # As `node_descriptions` gives them.
_CPUS_PER_GPU = 8
_MIB = 1 << 20
_GIB = 1 << 30
# sbatch takes only one of these options, from the script or, before that, from the environment.
_MEMORY_VARIABLES = {
    "mem": "SBATCH_MEM_PER_NODE",
    "mem-per-cpu": "SBATCH_MEM_PER_CPU",
    "mem-per-gpu": "SBATCH_MEM_PER_GPU",
}


def cpus_asked_for(slurm: SlurmConfig, gpus: int, ranks_per_node: int) -> int:
    usual = ranks_per_node * (slurm.cpus_per_rank or (_CPUS_PER_GPU if gpus else 1))
    cpus = str(slurm.sbatch_flags.get("cpus-per-task", usual))
    if not cpus.isdigit():
        raise InputError("slurm.options.cpus-per-task must be a whole number")
    return int(cpus)


def default_memory(slurm: SlurmConfig, gpus: int, nodes: Nodes) -> dict[str, str]:
    """The sbatch option for a GPU job that names no memory, since a site's default is seldom enough.

    It is all of a node's, which is Slurm's 0. A job that leaves GPUs to others asks only for its GPUs' share, or it
    would wait for an empty node and then keep the others off it. ``mem: false`` asks for nothing.
    """
    if not gpus or _given_memory(slurm):
        return {}
    large_enough = [(count, memory) for text, memory in nodes if (count := _gpus_in(text)) >= gpus]
    if slurm.sbatch_flags.get("exclusive") is True or all(count == gpus for count, _ in large_enough):
        return {"mem": "0"}
    share = min(memory * gpus // count for count, memory in large_enough)
    # A site that does not schedule memory declares 1 MiB.
    return {"mem": f"{share // _MIB}M" if share > _GIB else "0"}


def memory_asked_for(slurm: SlurmConfig, gpus: int, ranks_per_node: int, nodes: Nodes) -> int:
    """The bytes that the job gets on a node. Where Slurm decides that, the most that it can be; 0 if unknown."""
    slurm = slurm.resolved()
    whole = max((memory for _, memory in nodes), default=0)
    asked = _given_memory(slurm) or default_memory(slurm, gpus, nodes)
    if "mem" in asked and (size := _bytes(asked["mem"])):
        return size
    if "exclusive" in slurm.sbatch_flags:  # It gets all of a node's CPUs and GPUs, and memory for each.
        return whole
    per_cpu = _bytes(asked.get("mem-per-cpu", "")) * cpus_asked_for(slurm, gpus, ranks_per_node)
    return per_cpu or _bytes(asked.get("mem-per-gpu", "")) * gpus or whole


def _given_memory(slurm: SlurmConfig) -> dict[str, str]:
    exported = {name: os.environ[variable] for name, variable in _MEMORY_VARIABLES.items() if os.environ.get(variable)}
    return exported or {name: value for name, value in slurm.options.items() if name in _MEMORY_VARIABLES}


def _gpus_in(description: str) -> int:
    """Of gres such as ``gpu:8`` or ``gpu:h100:4(S:0-1),gpu:a100:2``."""
    return sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,\s]+:)??(\d+)(?![^(,\s])", description)))


def _bytes(size: str) -> int:
    match = re.fullmatch(r"(\d+)([KMGT]?)B?", size.upper())
    return int(match[1]) << 10 * ("KMGT".index(match[2] or "M") + 1) if match else 0
