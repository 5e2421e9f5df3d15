"""Warms up NCCL: uses each of a rank's groups once in every way that training will, before the model is built.

NCCL connects a peer or an algorithm when it is first used, and takes GPU memory for it then. In the middle of a step,
torch's caching allocator may hold all of that memory, and NCCL cannot make torch free it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import torch
import torch.distributed as dist

from k3train.config import Config
from k3train.config.parameters import parameter_specs
from k3train.config.phases import phases_of
from k3train.parallel.expert.deepep import DeepEP
from k3train.parallel.fsdp import replicas_of, shards_of
from k3train.parallel.group import Group
from k3train.parallel.mesh import Mesh
from k3train.parallel.rank_grid import RankGrid
from k3train.parallel.sharding import gathered_size

_MAX_MESSAGE_VALUES = 1 << 28  # 1 GiB of float32.
_SIZE_RATIO = 8  # Between one warm-up message's size and the next.


def connect(config: Config, mesh: Mesh) -> None:
    """Connects the collectives and the peers of a run. All ranks call it together."""
    device = mesh.device
    sizes = _message_sizes(config, mesh)
    sharded = [mesh.dense_shards, mesh.expert_shards]

    for group in (mesh.world, mesh.stage, mesh.dp, mesh.tp, *map(replicas_of, sharded)):
        _connect_all_reduce(group, sizes, device)
    if mesh.world.size > 1:
        dist.broadcast(torch.zeros(1, device=device), 0)
    for group in (mesh.tp, mesh.cp, *map(shards_of, sharded)):
        _connect_all_gather(group, sizes, device)
        _connect_reduce_scatter(group, sizes, device)

    # The counts of a dispatch, in int32: of rows for each node and rank, of pairs for each expert, or of both.
    rows = mesh.ep_across_nodes.size + mesh.ep.size
    pairs = config.model.num_experts
    _connect_all_gather(mesh.ep, [mesh.ep.size * counts for counts in (rows, pairs, rows + pairs)], device)
    _connect_all_to_all(mesh.ep_across_nodes, device)
    _connect_all_to_all(mesh.ep_in_node, device)
    if config.parallel.dispatcher == "deepep" and mesh.ep.size > 1:
        mesh.deepep = DeepEP(config, mesh.ep)
    _connect_all_to_all(mesh.cp, device)
    if config.model.vision or config.model.num_nextn_predict_layers:
        _connect_all_to_all(mesh.sequence, device)

    _connect_peers(mesh.pp, _pipeline_neighbours(mesh.pp, config.parallel.virtual_stages), device)
    # Muon's peers. Which of them it uses depends on the frozen weights, and those can change during a run.
    _connect_peers(mesh.stage, RankGrid.of(mesh.stage.size).peers(mesh.stage.rank), device)
    if config.rl.tasks:
        _connect_all_gather(mesh.world, sizes, device)
        world = mesh.world
        for hop in doubling_hops(world.size):
            ahead = (world.rank + hop) % world.size
            behind = (world.rank - hop) % world.size
            world.send_and_receive({ahead: torch.zeros(1, device=device)}, {behind: torch.empty(1, device=device)})


def doubling_hops(ranks: int) -> list[int]:
    """Returns the distances 1, 2, 4, … over which RL's rollouts are sent among `ranks` ranks."""
    return [1 << bit for bit in range((ranks - 1).bit_length())]


def _largest_fsdp_unit(config: Config, mesh: Mesh) -> int:
    """Returns about the most values that FSDP gathers at once: a layer, its experts, the head or the vision tower."""
    sizes: Counter[tuple[str, bool]] = Counter()
    for name, spec in parameter_specs(config.model).items():
        first, second, *_ = name.split(".")
        module = f"{first}.{second}" if first in ("layers", "mtp") else first
        sizes[module, spec.is_expert_stack] += gathered_size(spec, mesh)
    return max(sizes.values())


def _message_sizes(config: Config, mesh: Mesh) -> list[int]:
    """Returns message sizes, in values, from a few up to about the run's largest message.

    NCCL chooses an algorithm by a message's size, and connects all of that algorithm's channels at once.
    """
    weights = _largest_fsdp_unit(config, mesh)
    tokens = max(phase.micro_batch * phase.seq_len for phase in phases_of(config))
    sizes = [min(_MAX_MESSAGE_VALUES, max(weights, tokens * config.model.hidden_size))]
    while sizes[0] >= _SIZE_RATIO:
        sizes.insert(0, sizes[0] // _SIZE_RATIO)
    return sizes


def _sizes_per_rank(group: Group, sizes: Iterable[int]) -> list[int]:
    """Returns one rank's part of each message size, without repeats. A group of one rank has none."""
    return sorted({max(1, size // group.size) for size in sizes}) if group.size > 1 else []


def _connect_all_reduce(group: Group, sizes: Iterable[int], device: torch.device) -> None:
    if group.size == 1:
        return
    for size in sizes:
        group.all_reduce(torch.zeros(size, device=device))


def _connect_all_gather(group: Group, sizes: Iterable[int], device: torch.device) -> None:
    for part in _sizes_per_rank(group, sizes):
        group.stack(torch.zeros(part, device=device))


def _connect_reduce_scatter(group: Group, sizes: Iterable[int], device: torch.device) -> None:
    for part in _sizes_per_rank(group, sizes):
        group.sum_and_split(torch.zeros(group.size, part, device=device))


def _connect_all_to_all(group: Group, device: torch.device) -> None:
    one_each = [1] * group.size
    _, wait = group.begin_all_to_all(torch.zeros(group.size, device=device), one_each, one_each)
    wait()


def _connect_peers(group: Group, peers: list[int], device: torch.device) -> None:
    """Connects both directions. One value is enough: NCCL connects all of a peer's channels whatever the size."""
    leaving = torch.zeros(len(peers), 1, device=device)
    arriving = torch.empty_like(leaving)
    group.send_and_receive(dict(zip(peers, leaving, strict=True)), dict(zip(peers, arriving, strict=True)))


def _pipeline_neighbours(group: Group, virtual_stages: int) -> list[int]:
    """Returns the ranks of the stages before and after this rank's. With virtual stages, they form a ring."""
    neighbours = {group.rank - 1, group.rank + 1}
    if virtual_stages > 1:
        neighbours = {rank % group.size for rank in neighbours}
    return sorted(rank for rank in neighbours if 0 <= rank < group.size and rank != group.rank)
