"""The bandwidth of each link, with all ranks using it at once as in training, and whether it delivers what it got."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from k3train.model.safetensors_io import as_bytes
from k3train.orchestrator.cluster_check.group import CheckGroup
from k3train.parallel.host_memory import host_like
from k3train.rundir.cluster_check import Finding

_VALUES = {"cuda": 1 << 26, "cpu": 1 << 21}
_REPEATS = 5


def check_links(team: CheckGroup) -> None:
    for name, check in (
        ("within a node", _within_a_node),
        ("between nodes", _between_nodes),
        ("host and device", _host_and_device),
        ("the shared file system", _file_system),
    ):
        with team.together(f"the check of the link: {name}"):
            check(team)


def _pattern(team: CheckGroup, rank: int) -> Tensor:
    """Small whole numbers, whose sums are exact."""
    return ((torch.arange(_VALUES[team.device.type], device=team.device) + rank) % 251).float()


def _seconds(team: CheckGroup, transfer: Callable[[], object], repeats: int = _REPEATS) -> float:
    """If it is repeated, the first time is left out: that one also connects."""
    if repeats > 1:
        transfer()
    team.wait_for_all()
    began = time.perf_counter()
    for _ in range(repeats):
        transfer()
    if team.device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / repeats


def _report(team: CheckGroup, name: str, how: str, rate: float, intact: bool) -> None:
    """The figure is the slowest rank's, since a step waits for that one."""
    ranks = team.share([rate, team.me, intact])
    (slowest, who, _) = min(ranks)
    median = statistics.median(rank[0] for rank in ranks)
    if damaged := [rank[1] for rank in ranks if not rank[2]]:
        team.report(Finding("link", name, "failed", f"{damaged[0]} got wrong data", slowest))
    else:
        detail = f"{how}; slowest is {who}, at {slowest / median:.0%} of the median"
        team.report(Finding("link", name, "passed", detail, slowest))


def _within_a_node(team: CheckGroup) -> None:
    count = team.per_node
    if count == 1:
        team.report(Finding("link", "within a node", "skipped", "a node has one rank"))
        return
    ranks = [rank for rank in range(team.size) if rank // count == team.rank // count]
    group = dist.new_group(ranks, use_local_synchronization=True)
    values = _pattern(team, team.rank)
    dist.all_reduce(values, group=group)
    intact = torch.equal(values, sum((_pattern(team, rank) for rank in ranks[1:]), _pattern(team, ranks[0])))
    seconds = _seconds(team, lambda: dist.all_reduce(values, group=group))
    _report(team, "within a node", "all-reduce", 2 * (count - 1) / count * values.nbytes / seconds, intact)


def _between_nodes(team: CheckGroup) -> None:
    peer = (team.rank + team.per_node) % team.size
    leaving = _pattern(team, team.rank)
    arriving = torch.zeros_like(leaving)

    def swap() -> None:
        for work in dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, leaving, peer), dist.P2POp(dist.irecv, arriving, peer)]
        ):
            work.wait()

    rate = leaving.nbytes / _seconds(team, swap)
    _report(team, "between nodes", "each way", rate, torch.equal(arriving, _pattern(team, peer)))


def _host_and_device(team: CheckGroup) -> None:
    values = _pattern(team, team.rank)
    host = host_like(values)
    back = torch.zeros_like(values)
    down = _seconds(team, lambda: host.copy_(values, non_blocking=True))
    up = _seconds(team, lambda: back.copy_(host, non_blocking=True))
    how = "pinned memory" if values.is_cuda else "no GPU, so a copy in memory"
    _report(team, "host to device", how, values.nbytes / up, torch.equal(back, host.to(team.device)))
    _report(team, "device to host", how, values.nbytes / down, torch.equal(host, values.cpu()))


def _file_system(team: CheckGroup) -> None:
    """A rank reads what the other node wrote, so that no cache of its own has it."""
    peer = (team.rank + team.per_node) % team.size
    mine, theirs = (team.link.run.path / f"probe-{rank}" for rank in (team.rank, peer))
    values = _pattern(team, team.rank).cpu()
    read = torch.full_like(values, -1)

    def write() -> None:
        with open(mine, "wb") as file:
            file.write(as_bytes(values))
            file.flush()
            os.fsync(file.fileno())

    def read_back() -> None:
        with open(theirs, "rb") as file:
            file.readinto(as_bytes(read))

    try:
        _report(team, "shared files, write", "with fsync", values.nbytes / _seconds(team, write, 1), True)
        rate = values.nbytes / _seconds(team, read_back, 1)
        _report(team, "shared files, read", "another node's", rate, torch.equal(read, _pattern(team, peer).cpu()))
    finally:
        mine.unlink(missing_ok=True)
