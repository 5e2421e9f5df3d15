"""The process groups of a layout, in Megatron's rank order: tp varies fastest, then cp, dp and pp.

Expert parallelism reuses the ranks of a pipeline stage in an order of its own, in which ep varies fastest.
"""

from __future__ import annotations

import math
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from k3train.config.parallel import ParallelConfig
from k3train.parallel.expert.deepep import DeepEP
from k3train.parallel.group import Group
from k3train.parallel.megatron import RankGenerator
from k3train.parallel.nodes import detect_ranks_per_node

_ORDER = "tp-cp-ep-dp-pp"


class Mesh:
    """This rank's groups. Every rank creates only its own, so start-up time does not grow with the job.

    Attributes:
        world, tp, cp, dp, pp, ep: The whole job, and this rank's group along each axis.
        ep_in_node, ep_across_nodes: The ranks of `ep` in this rank's node, and those at its index in every node.
        deepep: DeepEP's buffer for `ep`, if the run uses it. `connections.connect` makes it.
        sequence: The tp × cp ranks that share the tokens of a sequence.
        stage: The tp × cp × dp ranks that share a pipeline stage's layers.
        expert_shards, dense_shards: FSDP's meshes, for the routed experts and for all other weights.
        places: For each of "tp", "ep", "dense" and "expert", the coordinate of every rank of `stage` on that axis.
    """

    def __init__(self, parallel: ParallelConfig, device: torch.device) -> None:
        self.device = device
        self._timeout = timedelta(seconds=parallel.timeout_seconds)
        dp = parallel.dp or 1
        tp = parallel.tp
        cp = parallel.cp
        pp = parallel.pp
        ep = parallel.ep
        dense = RankGenerator(tp=tp, ep=1, dp=dp, pp=pp, cp=cp, order=_ORDER)
        # The same ranks as the routed experts see them: tp and cp are folded into ep and the experts' own dp.
        folded = RankGenerator(tp=1, ep=ep, dp=dp * tp * cp // ep, pp=pp, cp=1, order=_ORDER)

        self.world = Group(range(dist.get_world_size()), dist.group.WORLD)
        self._process_groups: dict[tuple[int, ...], Any] = {tuple(self.world.ranks): dist.group.WORLD}
        self._ranks_per_node = parallel.ranks_per_node or detect_ranks_per_node(self.world, device)
        self.tp, self.cp, self.dp, self.pp = (self._group(dense, axis) for axis in ("tp", "cp", "dp", "pp"))
        self.ep = self._group(folded, "ep")
        in_node = math.gcd(ep, self._ranks_per_node)
        # `ep` as a grid, with the generator's fastest axis, tp, for the ranks of one node.
        by_node = RankGenerator(tp=in_node, ep=ep // in_node, dp=folded.dp, pp=pp, cp=1, order=_ORDER)
        self.ep_in_node = self._group(by_node, "tp", "ep")
        self.ep_across_nodes = self._group(by_node, "ep")
        self.deepep: DeepEP | None = None
        self.sequence = self._group(dense, "tp-cp", "sequence")
        self.stage = self._group(dense, "tp-cp-dp", "stage")
        if device.type == "cuda":
            # NCCL makes a communicator in a group's first operation, which all its ranks must join. Muon's sends and
            # receives in this group involve only some ranks, so they must not be the first.
            self.stage.all_reduce(torch.zeros(1, device=device))

        self.dense_shards = self._shard_mesh(_own_ranks(dense, "cp-dp"), parallel.replicas)
        self.expert_shards = self._shard_mesh(_own_ranks(folded, "dp"), math.gcd(parallel.replicas, folded.dp))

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
        """Returns this rank's group along `axes`.

        Axes with the same ranks share a communicator. FSDP has its own, so that its transfers can overlap theirs.
        """
        ranks = _own_ranks(generator, axes)
        if len(ranks) > 1 and tuple(ranks) not in self._process_groups:
            self._process_groups[tuple(ranks)] = self._process_group(ranks)
        node = self._ranks_per_node
        spans_nodes = any(group[0] // node != group[-1] // node for group in generator.get_ranks(axes))
        return Group(ranks, self._process_groups.get(tuple(ranks)), name or axes, spans_nodes=spans_nodes)

    def _shard_mesh(self, ranks: list[int], replicas: int) -> DeviceMesh:
        """Returns FSDP's mesh: `ranks` in `replicas` groups of neighbours, each sharding a full copy (HSDP)."""
        if replicas == 1:
            return DeviceMesh.from_group(self._process_group(ranks), self.device.type, mesh_dim_names=("shard",))
        grid = torch.tensor(ranks).view(replicas, -1)
        row, column = divmod(ranks.index(dist.get_rank()), grid.shape[1])
        groups = [self._process_group(grid[:, column].tolist()), self._process_group(grid[row].tolist())]
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=("replicate", "shard"))


def _own_ranks(generator: RankGenerator, axes: str) -> list[int]:
    """Returns the global ranks of this rank's group along `axes`."""
    rank = dist.get_rank()
    return next(ranks for ranks in generator.get_ranks(axes) if rank in ranks)
