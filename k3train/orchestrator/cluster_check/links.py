"""Measures each kind of link, with all ranks using it at once as in training, and checks the data that arrives."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from k3train.model.safetensors_io import as_bytes
from k3train.orchestrator.cluster_check.group import CheckGroup
from k3train.parallel.host_memory import host_like
from k3train.rundir.cluster_check import Finding

_VALUES = {"cuda": 1 << 26, "cpu": 1 << 21}  # The float32 values in one transfer, by type of device.
_REPEATS = 5


class _LinkResult(NamedTuple):
    rate: float  # In bytes a second.
    who: str  # The rank and its node.
    intact: bool  # Whether the right data arrived.


def check_links(group: CheckGroup) -> None:
    """Checks and reports the links within a node, between nodes, to the GPU, and to the shared file system."""
    for name, check in (
        ("within a node", _within_a_node),
        ("between nodes", _between_nodes),
        ("host and device", _host_and_device),
        ("the shared file system", _file_system),
    ):
        with group.together(f"the check of the link: {name}"):
            check(group)


def _pattern(group: CheckGroup, rank: int) -> Tensor:
    """Returns the test data of `rank`: small whole numbers, whose sums are exact."""
    return ((torch.arange(_VALUES[group.device.type], device=group.device) + rank) % 251).float()


def _seconds(group: CheckGroup, transfer: Callable[[], object], repeats: int = _REPEATS) -> float:
    """Returns the mean time of `transfer`. With repeats, an untimed call comes first, which sets up the link."""
    if repeats > 1:
        transfer()
    group.wait_for_all()
    began = time.perf_counter()
    for _ in range(repeats):
        transfer()
    if group.device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / repeats


def _report(group: CheckGroup, name: str, how: str, rate: float, intact: bool) -> None:
    """Reports the slowest rank's `rate` in bytes a second, since a step waits for that rank, or any wrong data."""
    results = [_LinkResult(*result) for result in group.share(_LinkResult(rate, group.me, intact))]
    slowest, who, _ = min(results)
    median = statistics.median(result.rate for result in results)
    if damaged := [result.who for result in results if not result.intact]:
        group.report(Finding("link", name, "failed", f"{damaged[0]} got wrong data", slowest))
    else:
        detail = f"{how}; slowest is {who}, at {slowest / median:.0%} of the median"
        group.report(Finding("link", name, "passed", detail, slowest))


def _within_a_node(group: CheckGroup) -> None:
    count = group.per_node
    if count == 1:
        group.report(Finding("link", "within a node", "skipped", "a node has one rank"))
        return
    ranks = [rank for rank in range(group.size) if rank // count == group.rank // count]
    process_group = dist.new_group(ranks, use_local_synchronization=True)
    values = _pattern(group, group.rank)
    dist.all_reduce(values, group=process_group)
    intact = torch.equal(values, sum((_pattern(group, rank) for rank in ranks[1:]), _pattern(group, ranks[0])))
    seconds = _seconds(group, lambda: dist.all_reduce(values, group=process_group))
    # The rate is the bus bandwidth: in an all-reduce among n ranks, each sends 2(n − 1)/n times the buffer.
    _report(group, "within a node", "all-reduce", 2 * (count - 1) / count * values.nbytes / seconds, intact)


def _between_nodes(group: CheckGroup) -> None:
    """Has each rank swap data with its counterpart on the other node. The check always runs on two nodes."""
    peer = (group.rank + group.per_node) % group.size
    leaving = _pattern(group, group.rank)
    arriving = torch.zeros_like(leaving)

    def swap() -> None:
        for work in dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, leaving, peer), dist.P2POp(dist.irecv, arriving, peer)]
        ):
            work.wait()

    rate = leaving.nbytes / _seconds(group, swap)
    _report(group, "between nodes", "each way", rate, torch.equal(arriving, _pattern(group, peer)))


def _host_and_device(group: CheckGroup) -> None:
    values = _pattern(group, group.rank)
    host = host_like(values)
    back = torch.zeros_like(values)
    down = _seconds(group, lambda: host.copy_(values, non_blocking=True))
    up = _seconds(group, lambda: back.copy_(host, non_blocking=True))
    how = "pinned memory" if values.is_cuda else "no GPU, so a copy in memory"
    _report(group, "host to device", how, values.nbytes / up, torch.equal(back, host.to(group.device)))
    _report(group, "device to host", how, values.nbytes / down, torch.equal(host, values.cpu()))


def _file_system(group: CheckGroup) -> None:
    """Has each rank write a file, and read one that another node wrote, so that it cannot be in the page cache."""
    peer = (group.rank + group.per_node) % group.size
    mine, theirs = (group.reporter.run.path / f"probe-{rank}" for rank in (group.rank, peer))
    values = _pattern(group, group.rank).cpu()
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
        _report(group, "shared files, write", "with fsync", values.nbytes / _seconds(group, write, 1), True)
        rate = values.nbytes / _seconds(group, read_back, 1)
        _report(group, "shared files, read", "another node's", rate, torch.equal(read, _pattern(group, peer).cpu()))
    finally:
        mine.unlink(missing_ok=True)
