"""Counts the bytes that a rank sends to other ranks, assuming the best algorithm for large messages.

Among n ranks: an all-gather sends its own part n − 1 times, a reduce-scatter (n − 1)/n of its input, an all-reduce
twice that, and an all-to-all all but the rows that stay.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed as dist

AXES = ("dp", "tp", "cp", "ep", "pp", "sequence", "optimizer", "other")


class Key(NamedTuple):
    """A kind of collective on one parallel axis, among a number of ranks."""

    axis: str
    kind: str
    ranks: int


def group_of(arguments: Mapping[str, Any]) -> Any:
    """Returns the process group among the arguments of an operation of `torch.ops.c10d`."""
    return dist.ProcessGroup.unbox(arguments["process_group"])


def sent(operation: str, arguments: Mapping[str, Any]) -> tuple[str, int] | None:
    """Returns the kind and the bytes of an operation of `torch.ops.c10d`, or None if it sends nothing."""
    group = group_of(arguments)
    others = group.size() - 1
    if not others or operation in ("recv_", "barrier"):
        return None
    if operation == "_allgather_base_":
        return "all_gather", arguments["input_tensor"].nbytes * others
    if operation == "allgather_":
        return "all_gather", sum(x.nbytes for x in arguments["input_tensors"]) * others
    if operation == "_reduce_scatter_base_":
        return "reduce_scatter", arguments["output_tensor"].nbytes * others
    if operation == "alltoall_base_":
        x = arguments["input"]
        rows = arguments["input_split_sizes"]
        staying = rows[group.rank()] if rows else len(x) // group.size()
        return "all_to_all", x.nbytes - x.nbytes // max(len(x), 1) * staying
    size = sum(x.nbytes for x in arguments["tensors"])
    if operation == "allreduce_":
        return "all_reduce", 2 * size * others // group.size()
    return operation.strip("_"), size


def peers(operation: str, arguments: Mapping[str, Any]) -> set[int]:
    """Returns the other ranks that NCCL connects for a send, a receive or an all-to-all.

    For an all-to-all that is its whole group, whatever the sizes. Other collectives use rings and trees, and give none.
    """
    if operation == "send":
        return {dist.get_global_rank(group_of(arguments), arguments["dst"])}
    if operation == "recv_":
        return {dist.get_global_rank(group_of(arguments), arguments["src"])}
    if operation in ("alltoall_", "alltoall_base_"):
        return set(dist.get_process_group_ranks(group_of(arguments))) - {dist.get_rank()}
    return set()


class Traffic:
    """The number and the bytes of a rank's collectives, and the ranks that it exchanges with directly."""

    def __init__(self) -> None:
        self.peers: set[int] = set()
        self.counts: Counter[Key] = Counter()
        self.bytes: Counter[Key] = Counter()

    def add(self, key: Key, size: int) -> None:
        self.counts[key] += 1
        self.bytes[key] += size

    def extend(self, fewer: Traffic, apart: int, more: int) -> None:
        """Extrapolates to a step with `more` further micro-batches. `fewer` is the traffic with `apart` fewer."""
        for own, other in ((self.counts, fewer.counts), (self.bytes, fewer.bytes)):
            for key in own:
                own[key] += (own[key] - other[key]) * more // apart

    def by_axis(self) -> dict[str, dict[str, Any]]:
        """Returns the totals and the collectives of each parallel axis, as JSON values."""
        axes: dict[str, dict[str, Any]] = {axis: {"count": 0, "bytes": 0, "collectives": []} for axis in AXES}
        for key in sorted(self.counts):
            axis = axes[key.axis]
            count = self.counts[key]
            size = self.bytes[key]
            axis["count"] += count
            axis["bytes"] += size
            axis["collectives"].append({"kind": key.kind, "ranks": key.ranks, "count": count, "bytes": size})
        return axes
