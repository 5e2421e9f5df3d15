"""Uses each of a rank's groups once in every way that training will, before the model is built.

NCCL connects a peer or an algorithm when it is first used, and takes GPU memory for it then. In the middle of a step
torch's cache may hold all of that memory, and NCCL cannot make torch free it.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist

from k3train.config import Config
from k3train.config.parallel_checks import uses_ulysses
from k3train.config.phases import stages_of
from k3train.parallel.fsdp import replicas_of, shards_of
from k3train.parallel.group import Group
from k3train.parallel.mesh import Mesh
from k3train.parallel.rank_grid import RankGrid
from k3train.planner.activation_model.weights import units_of

_MOST_VALUES = 1 << 28  # 1 GiB of float32.
_SIZE_RATIO = 8


def connect(config: Config, mesh: Mesh) -> None:
    """Connects the collectives and the peers of a run. All ranks call it together."""
    device = mesh.device
    sizes = _message_sizes(config)
    sharded = [mesh.dense_shards, mesh.expert_shards]

    for group in (mesh.world, mesh.stage, mesh.dp, mesh.tp, *map(replicas_of, sharded)):
        _connect_all_reduce(group, sizes, device)
    if mesh.world.size > 1:
        dist.broadcast(torch.zeros(1, device=device), 0)
    for group in (mesh.tp, mesh.cp, *map(shards_of, sharded)):
        _connect_all_gather(group, sizes, device)
        _connect_reduce_scatter(group, sizes, device)

    _connect_all_gather(mesh.ep, [mesh.ep.size * 2 * config.model.num_experts], device)  # Counts, in int64.
    _connect_all_to_all(mesh.ep, device)
    if uses_ulysses(config):
        _connect_all_to_all(mesh.cp, device)
    if config.model.vision or config.model.num_nextn_predict_layers:
        _connect_all_to_all(mesh.sequence, device)

    _connect_peers(mesh.pp, _pipeline_neighbours(mesh.pp, config.parallel.virtual_stages), device)
    # Which of these Muon uses depends on the weights that are frozen, and those can change during a run.
    _connect_peers(mesh.stage, RankGrid.of(mesh.stage.size).peers(mesh.stage.rank), device)
    if config.rl.tasks:
        _connect_all_gather(mesh.dp, sizes, device)
        for hop in doubling_hops(mesh.dp.size):
            ahead = (mesh.dp.rank + hop) % mesh.dp.size
            behind = (mesh.dp.rank - hop) % mesh.dp.size
            mesh.dp.send_and_receive({ahead: torch.zeros(1, device=device)}, {behind: torch.empty(1, device=device)})


def doubling_hops(ranks: int) -> list[int]:
    """The distances 1, 2, 4, … by which RL's rollouts travel among `ranks` ranks."""
    return [1 << bit for bit in range((ranks - 1).bit_length())]


def _message_sizes(config: Config) -> list[int]:
    """Numbers of values, from a few to about the run's largest message.

    NCCL chooses an algorithm by a message's size, and connects all of that algorithm's channels at once.
    """
    weights = max(unit.whole for unit in units_of(config).everything)
    tokens = max(stage.micro_batch * stage.seq_len for stage in stages_of(config))
    sizes = [min(_MOST_VALUES, max(weights, tokens * config.model.hidden_size))]
    while sizes[0] >= _SIZE_RATIO:
        sizes.insert(0, sizes[0] // _SIZE_RATIO)
    return sizes


def _parts(group: Group, sizes: Iterable[int]) -> list[int]:
    """One rank's part of each message, without repeats. A group of one sends none."""
    return sorted({max(1, size // group.size) for size in sizes}) if group.size > 1 else []


def _connect_all_reduce(group: Group, sizes: Iterable[int], device: torch.device) -> None:
    for size in sizes if group.size > 1 else ():
        group.all_reduce(torch.zeros(size, device=device))


def _connect_all_gather(group: Group, sizes: Iterable[int], device: torch.device) -> None:
    for part in _parts(group, sizes):
        group.stack(torch.zeros(part, device=device))


def _connect_reduce_scatter(group: Group, sizes: Iterable[int], device: torch.device) -> None:
    for part in _parts(group, sizes):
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
    """The ranks of the stages before and after this rank's. With virtual stages, the first follows the last."""
    neighbours = {group.rank - 1, group.rank + 1}
    if virtual_stages > 1:
        neighbours = {rank % group.size for rank in neighbours}
    return sorted(rank for rank in neighbours if 0 <= rank < group.size and rank != group.rank)
