"""A rank's float32 pieces of the gradient, from FSDP's reduce-scatter until the optimizer has used them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from k3train.parallel.group import Group
from k3train.parallel.state_offload import StateOffload, chunks


class Gradients:
    def __init__(self, parameters: Mapping[str, Tensor], home: StateOffload) -> None:
        self._parameters = parameters
        self.home = home
        self._begun: set[str] = set()
        self._on_host: dict[str, Tensor] = {}
        if home.is_host:
            self._on_host = home.zeros_like({name: local(parameter) for name, parameter in parameters.items()})
            for name, parameter in parameters.items():
                parameter.register_post_accumulate_grad_hook(partial(self._send_home, name))

    def clear(self) -> None:
        self._begun.clear()
        for parameter in self._parameters.values():
            parameter.grad = None

    def pieces(self) -> dict[str, Tensor]:
        if self.home.is_host:
            return {name: total for name, total in self._on_host.items() if name in self._begun}
        return {name: local(p.grad) for name, p in self._parameters.items() if p.grad is not None}

    def _send_home(self, name: str, parameter: Tensor) -> None:
        """FSDP calls this in the stream of its reduce-scatter, so the copies run beside the backward pass.

        The sum so far comes to the device for the addition: on the host it would hold up the backward pass.
        """
        assert parameter.grad is not None
        new = local(parameter.grad)
        total = self._on_host[name]
        if name in self._begun:
            for ((_, rows),) in chunks({name: total}):
                new[rows].add_(self.home.fetch(total[rows]))
        self.home.put_back(total, new)
        self._begun.add(name)
        parameter.grad = None

    def sum_over(self, group: Group, names: Iterable[str]) -> None:
        if group.size == 1:
            return
        pieces = self.pieces()
        for batch in chunks({name: pieces[name] for name in names if name in pieces}):
            parts = [pieces[name][rows].view(-1) for name, rows in batch]
            sizes = [part.numel() for part in parts]
            bucket = torch.empty(sum(sizes), dtype=torch.float32, device=self.home.device)
            for part, slot in zip(parts, bucket.split(sizes), strict=True):
                slot.copy_(part, non_blocking=True)
            for part, slot in zip(parts, group.all_reduce(bucket).split(sizes), strict=True):
                part.copy_(slot, non_blocking=True)
            del bucket, slot


def local(tensor: Tensor) -> Tensor:
    assert isinstance(tensor, DTensor)
    with torch.no_grad():
        return tensor.to_local().detach()
