"""Chooses the CPUs and the memory that a job asks of each node."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from k3train.config import Config
from k3train.config.slurm import SlurmConfig
from k3train.errors import InputError
from k3train.launch.slurm.client import NodeKind

USUAL_GPUS = 8  # The GPUs that a node is assumed to have where Slurm cannot be asked.
_CPUS_PER_GPU = 8
_MIB = 1 << 20
_GIB = 1 << 30
# sbatch takes only one of these.
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")


def node_gpus(config: Config) -> int:
    """Returns the GPUs that a job asks of each node."""
    slurm = config.slurm.resolved()
    gpus = slurm.gres_gpus or slurm.gpus_per_node
    if gpus is None:
        return 0 if config.train.device == "cpu" else slurm.ranks_per_node or USUAL_GPUS
    return gpus


@dataclass(frozen=True)
class NodeRequest:
    """What a job with `gpus` and `ranks` on each node asks of a partition with these `kinds` of node.

    There are no `kinds` where Slurm cannot be asked. `needed_bytes` gives the memory that a node's processes need.
    """

    slurm: SlurmConfig  # As `SlurmConfig.resolved` returns it.
    gpus: int
    ranks: int
    kinds: Sequence[NodeKind]
    needed_bytes: Callable[[], float]

    @property
    def _usable(self) -> list[NodeKind]:
        """The kinds of node that have enough GPUs."""
        return [kind for kind in self.kinds if _gpus_in(kind.description) >= self.gpus]

    @property
    def _takes_all_gpus(self) -> bool:
        if not self._usable:
            return self.gpus >= USUAL_GPUS
        return self.gpus > 0 and all(_gpus_in(kind.description) == self.gpus for kind in self._usable)

    def _share(self, kind: NodeKind) -> float:
        """Returns the fraction of such a node's GPUs that the job takes."""
        return self.gpus / _gpus_in(kind.description)

    @property
    def cpus(self) -> int:
        """The CPUs to ask for. By default eight for each GPU, or the GPUs' share of a node if that is less."""
        if given := self.slurm.sbatch_flags.get("cpus-per-task"):
            if not str(given).isdigit():
                raise InputError("slurm.options.cpus-per-task must be a whole number")
            return int(given)
        if self.slurm.cpus_per_rank or not self.gpus:
            return self.ranks * (self.slurm.cpus_per_rank or 1)
        shares = [int(kind.cpus * self._share(kind)) for kind in self._usable]
        return max(self.ranks, min([self.ranks * _CPUS_PER_GPU, *shares]))

    def defaults(self) -> dict[str, str | bool]:
        """Returns values for sbatch's ``exclusive`` and ``mem``, unless the config sets them or gives them as false.

        A job with all of a node's GPUs takes the whole node. Beside a neighbour, Slurm can hide some of them from it.
        """
        options = self.slurm.options
        is_whole = self._takes_all_gpus and not {"exclusive", "oversubscribe"} & options.keys()
        found: dict[str, str | bool] = {"exclusive": True} if is_whole else {}
        memory = None if any(name in options for name in _MEMORY_OPTIONS) else self._default_memory()
        if memory:
            found["mem"] = memory
        return found

    def _default_memory(self) -> str | None:
        """Returns the value for ``--mem``, where 0 is all of a node's. A site's own default is seldom enough."""
        is_exclusive = self.slurm.sbatch_flags.get("exclusive") is True
        is_node_unknown = self.gpus > 0 and not self._usable
        if is_exclusive or self._takes_all_gpus or is_node_unknown:
            return "0"
        most = max((kind.memory for kind in self._usable), default=None)
        if most is not None and most <= _GIB:  # A site that does not schedule memory declares 1 MiB.
            return "0" if self.gpus else None
        share = min(kind.memory * self._share(kind) for kind in self._usable) if self.gpus else 0
        wanted = max(share, self.needed_bytes())
        return f"{int(min(wanted, most or wanted)) // _MIB}M"

    def memory(self) -> int:
        """Returns the bytes that the job gets on a node: the most possible where Slurm decides, and 0 if unknown."""
        whole = max((kind.memory for kind in self.kinds), default=0)
        asked = self.slurm.sbatch_flags | self.defaults()
        if size := _bytes(asked.get("mem")):
            return size
        if "exclusive" in asked:  # It gets all of a node's CPUs and GPUs, and memory for each.
            cpus = max((kind.cpus for kind in self.kinds), default=0)
            gpus = max((_gpus_in(kind.description) for kind in self.kinds), default=0)
        else:
            cpus = self.cpus
            gpus = self.gpus
        return _bytes(asked.get("mem-per-cpu")) * cpus or _bytes(asked.get("mem-per-gpu")) * gpus or whole


def _gpus_in(description: str) -> int:
    """Counts the GPUs in gres such as ``gpu:8`` or ``gpu:h100:4(S:0-1),gpu:a100:2``."""
    # The type after "gpu:" is optional. The count is the number that "(", a comma, a space or the end follows.
    return sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,\s]+:)??(\d+)(?![^(,\s])", description)))


def _bytes(size: object) -> int:
    """Parses a size of Slurm's, such as ``64G``. The default unit is MiB. Anything else gives 0."""
    match = re.fullmatch(r"(\d+)([KMGT]?)B?", str(size).upper())
    return int(match[1]) << 10 * ("KMGT".index(match[2] or "M") + 1) if match else 0
