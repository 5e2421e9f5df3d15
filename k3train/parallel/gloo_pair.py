"""An all-gather and a reduce-scatter for two ranks on gloo, each as one message each way.

gloo's own all-gather copies its result, and its reduce-scatter is an all-reduce of a copy. They take two to three times
as long. The message is an all-to-all, because gloo's flight recorder notes that and not a send.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_gloo_pair(ranks: int, on_cpu: bool) -> bool:
    return ranks == 2 and on_cpu


def _begin_swap(arriving: Tensor, leaving: Tensor, group: Any) -> Any:
    sizes = [0 if rank == group.rank() else len(leaving) for rank in range(2)]
    return dist.all_to_all_single(arriving, leaving, sizes, sizes, group, async_op=True)


def begin_all_gather(whole: Tensor, part: Tensor, group: Any) -> Any:
    """Starts gathering the vector `part` into `whole`, and returns torch's `Work`."""
    halves = whole.view(2, -1)
    work = _begin_swap(halves[1 - group.rank()], part, group)
    halves[group.rank()].copy_(part)
    return work


class ReduceScatterWork:
    """Starts summing the ranks' vectors `whole`. After `wait`, `part` has this rank's half of the sum."""

    def __init__(self, part: Tensor, whole: Tensor, group: Any) -> None:
        halves = whole.view(2, -1)
        self._part = part
        self._own = halves[group.rank()]
        self._work = _begin_swap(part, halves[1 - group.rank()], group)

    def wait(self) -> None:
        self._work.wait()
        self._part.add_(self._own)


class _ForFSDP:
    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class FSDPAllGather(_ForFSDP):
    """The all-gather, for `FSDPModule.set_custom_all_gather`."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        begin_all_gather(output_tensor, input_tensor, group).wait()


class FSDPReduceScatter(_ForFSDP):
    """The reduce-scatter, for `FSDPModule.set_custom_reduce_scatter`."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any) -> None:
        assert op == dist.ReduceOp.SUM
        ReduceScatterWork(output_tensor, input_tensor, group).wait()
