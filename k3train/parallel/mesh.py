"""Megatron's rank layout: tensor ranks are neighbours, then context, data and pipeline ranks.

Experts fold over the same ranks of a pipeline stage in an order of their own, with expert ranks as neighbours.
"""

from __future__ import annotations

import math
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from k3train.config.schema import ParallelConfig
from k3train.parallel.group import Group
from k3train.parallel.megatron import RankGenerator

_ORDER = "tp-cp-ep-dp-pp"


class Mesh:
    """This rank's groups. Every rank makes only its own, so start-up does not grow with the job."""

    def __init__(self, parallel: ParallelConfig, device: torch.device) -> None:
        self.device = device
        self._timeout = timedelta(seconds=parallel.timeout_seconds)
        dp = parallel.dp or 1
        tp = parallel.tp
        cp = parallel.cp
        pp = parallel.pp
        ep = parallel.ep
        dense = RankGenerator(tp=tp, ep=1, dp=dp, pp=pp, cp=cp, order=_ORDER)
        folded = RankGenerator(tp=1, ep=ep, dp=dp * tp * cp // ep, pp=pp, cp=1, order=_ORDER)

        self.world = Group(range(dist.get_world_size()), dist.group.WORLD)
        self._known: dict[tuple[int, ...], Any] = {tuple(self.world.ranks): dist.group.WORLD}
        self.tp, self.cp, self.dp, self.pp = (self._group(dense, axis) for axis in ("tp", "cp", "dp", "pp"))
        self.ep = self._group(folded, "ep")
        self.sequence = self._group(dense, "tp-cp", "sequence")  # The ranks that share a row's tokens.
        self.stage = self._group(dense, "tp-cp-dp", "stage")  # The ranks that share a range of layers.
        if device.type == "cuda":
            # All ranks must join the operation in which NCCL makes a communicator, and Muon's involve only some.
            self.stage.all_reduce(torch.zeros(1, device=device))

        self.dense_shards = self._shard_mesh(_mine(dense, "cp-dp"), parallel.replicas)
        self.expert_shards = self._shard_mesh(_mine(folded, "dp"), math.gcd(parallel.replicas, folded.dp))

        # The place along each axis of every rank of the stage, by its rank in `stage`.
        members = np.arange(self.stage.size)
        self.places = {"tp": members % tp, "ep": members % ep}
        for name, index, mesh in (
            ("dense", members // tp, self.dense_shards),
            ("expert", members // ep, self.expert_shards),
        ):
            self.places[name] = index % mesh.size(mesh.ndim - 1)

    def _process_group(self, ranks: list[int]) -> dist.ProcessGroup:
        return dist.new_group(ranks, self._timeout, use_local_synchronization=True)

    def _group(self, generator: RankGenerator, axes: str, name: str | None = None) -> Group:
        """Axes with the same ranks share a communicator. FSDP has its own, so that its transfers overlap these."""
        ranks = _mine(generator, axes)
        if len(ranks) > 1 and tuple(ranks) not in self._known:
            self._known[tuple(ranks)] = self._process_group(ranks)
        return Group(ranks, self._known.get(tuple(ranks)), name or axes)

    def _shard_mesh(self, ranks: list[int], replicas: int) -> DeviceMesh:
        """For FSDP: `ranks` as `replicas` copies, each sharded over neighbours."""
        if replicas == 1:
            return DeviceMesh.from_group(self._process_group(ranks), self.device.type, mesh_dim_names=("shard",))
        grid = torch.tensor(ranks).view(replicas, -1)
        row, column = divmod(ranks.index(dist.get_rank()), grid.shape[1])
        groups = [self._process_group(grid[:, column].tolist()), self._process_group(grid[row].tolist())]
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=("replicate", "shard"))


def _mine(generator: RankGenerator, axes: str) -> list[int]:
    rank = dist.get_rank()
    return next(ranks for ranks in generator.get_ranks(axes) if rank in ranks)
