"""A rank's float32 gradient shards, from FSDP's reduce-scatter until the optimizer has used them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from k3train.parallel.group import Group
from k3train.parallel.state_offload import StateOffload, row_chunks


class Gradients:
    """The gradients of `parameters`: in their `.grad`, or accumulated in host memory if `offload` says so."""

    def __init__(self, parameters: Mapping[str, Tensor], offload: StateOffload) -> None:
        self._parameters = parameters
        self.offload = offload
        self._has_gradient: set[str] = set()
        self._on_host: dict[str, Tensor] = {}
        if offload.is_host:
            self._on_host = offload.zeros_like({name: local(parameter) for name, parameter in parameters.items()})
            for name, parameter in parameters.items():
                parameter.register_post_accumulate_grad_hook(partial(self._accumulate_on_host, name))

    def clear(self) -> None:
        self._has_gradient.clear()
        for parameter in self._parameters.values():
            parameter.grad = None

    def shards(self) -> dict[str, Tensor]:
        """Returns this rank's shard of each gradient that a backward pass has produced since `clear`."""
        if self.offload.is_host:
            return {name: total for name, total in self._on_host.items() if name in self._has_gradient}
        return {name: local(p.grad) for name, p in self._parameters.items() if p.grad is not None}

    def _accumulate_on_host(self, name: str, parameter: Tensor) -> None:
        """Adds a micro-batch's gradient to the sum on the host, and frees it on the device.

        FSDP calls this hook in the stream of its reduce-scatter, so the copies overlap with the backward pass. The sum
        so far is brought to the device for the addition, because adding on the host would hold up the backward pass.
        """
        assert parameter.grad is not None
        new = local(parameter.grad)
        total = self._on_host[name]
        if name in self._has_gradient:
            for ((_, rows),) in row_chunks({name: total}):
                new[rows].add_(self.offload.fetch(total[rows]))
        self.offload.put_back(total, new)
        self._has_gradient.add(name)
        parameter.grad = None

    def sum_over(self, group: Group, names: Iterable[str]) -> None:
        """All-reduces the gradients of `names` over `group`, in buckets of a bounded size."""
        if group.size == 1:
            return
        shards = self.shards()
        for batch in row_chunks({name: shards[name] for name in names if name in shards}):
            parts = [shards[name][rows].view(-1) for name, rows in batch]
            sizes = [part.numel() for part in parts]
            bucket = torch.empty(sum(sizes), dtype=torch.float32, device=self.offload.device)
            for part, slot in zip(parts, bucket.split(sizes), strict=True):
                slot.copy_(part, non_blocking=True)
            for part, slot in zip(parts, group.all_reduce(bucket).split(sizes), strict=True):
                part.copy_(slot, non_blocking=True)
            del bucket, slot


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a DTensor, or all of a tensor that FSDP leaves alone, outside autograd."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
