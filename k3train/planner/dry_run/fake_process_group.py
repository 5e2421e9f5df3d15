"""The fake process group, whose collectives move nothing and refuse what NCCL would."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch.testing._internal.distributed.fake_pg import FakeStore

from k3train.planner.dry_run import attribution
from k3train.planner.dry_run.measuring_mode import named
from k3train.planner.dry_run.traffic import group_of


def join_fake_group(rank: int, ranks: int) -> None:
    """Makes this process `rank` of a fake job of `ranks` ranks."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    start = dist.all_to_all_single

    @functools.wraps(start)
    def holding(*args: Any, **kwargs: Any) -> Any:
        """Starts an all-to-all that keeps its tensors alive until it is waited for, as a real one does."""
        work = start(*args, **kwargs)
        if not work:
            return work
        return SimpleNamespace(wait=work.wait, tensors=args)

    dist.all_to_all_single = holding


class FakeCollectives:
    """Executes collectives by checking their arguments, and moving nothing.

    `transfers` has the types and shapes that the first micro-batch sends or receives, by kind of action and pipeline
    stage.
    """

    def __init__(self) -> None:
        self.transfers: dict[tuple[str, int], list[str]] = {}

    def __call__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = operator._opname
        arguments = named(operator, args, kwargs)
        _check(name, arguments)
        if name in ("send", "recv_") and (action := attribution.action()) and action.micro == 0:
            tensors = [f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)}" for x in arguments["tensors"]]
            self.transfers.setdefault((action.kind, action.stage), []).extend(tensors)
        work = FakeWork().boxed()
        return work if len(operator._schema.returns) == 1 else (args[0], work)


def _check(name: str, arguments: Mapping[str, Any]) -> None:
    """Raises the error that NCCL would for these arguments, if any."""
    ranks = group_of(arguments).size()
    tensors = [x for x in (*arguments.values(), *arguments.get("tensors", ())) if isinstance(x, Tensor)]
    shapes = " and ".join(str(list(x.shape)) for x in tensors)
    if not all(x.is_contiguous() for x in tensors):
        raise RuntimeError(f"{name.strip('_')} takes only contiguous tensors, which {shapes} are not")
    if name in ("_allgather_base_", "_reduce_scatter_base_"):
        whole, part = tensors if name == "_allgather_base_" else reversed(tensors)
        if whole.numel() != ranks * part.numel() or whole.dtype != part.dtype:
            raise RuntimeError(f"{name.strip('_')} among {ranks} ranks cannot take tensors of shapes {shapes}")
    if name == "alltoall_base_":
        for side in ("input", "output"):
            rows = len(arguments[side])
            split = arguments[f"{side}_split_sizes"]
            fits = (len(split) == ranks and sum(split) == rows) if split else rows % ranks == 0
            if not fits:
                raise RuntimeError(f"an all-to-all of {ranks} ranks cannot split {rows} {side} rows as {split}")
