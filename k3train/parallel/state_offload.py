"""Gradients and optimizer state, which live on the device or on the host and are always computed with on the device.

Every copy joins the current stream, in order with the kernels that use it, so none needs an event. The host may
read what was put back once that stream has been waited for, as the end of every step does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from k3train.config.memory import Place
from k3train.kernels.pinning import pin
from k3train.parallel.host_memory import on_host

CHUNK_VALUES = 1 << 25


class StateOffload:
    """Where one kind of state stays between its uses."""

    def __init__(self, place: Place, device: torch.device) -> None:
        self.is_host = place == "host"
        self.device = device

    def zeros_like(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """In float32."""
        if not self.is_host:
            return {name: torch.zeros_like(x, dtype=torch.float32) for name, x in tensors.items()}
        sizes = [x.numel() for x in tensors.values()]
        with on_host():
            memory = torch.zeros(sum(sizes), dtype=torch.float32, device="cpu")
        if self.device.type == "cuda" and memory.numel():
            pin(memory)
        return {name: part.view(x.shape) for (name, x), part in zip(tensors.items(), memory.split(sizes), strict=True)}

    def fetch(self, x: Tensor) -> Tensor:
        """`x` itself, or a copy of it on the device."""
        return x.to(self.device, non_blocking=True, copy=True) if self.is_host else x

    def put_back(self, x: Tensor, fetched: Tensor) -> None:
        if self.is_host:
            x.copy_(fetched, non_blocking=True)


def chunks(tensors: Mapping[str, Tensor]) -> Iterator[list[tuple[str, slice]]]:
    """All their rows, in batches of at most `CHUNK_VALUES` values, or of one row.

    Work is cut alike wherever its tensors live, so that it rounds alike.
    """
    batch: list[tuple[str, slice]] = []
    room = CHUNK_VALUES
    for name, x in tensors.items():
        width = math.prod(x.shape[1:])
        if not x.numel():
            continue
        step = max(1, CHUNK_VALUES // width)
        for start in range(0, x.shape[0], step):
            values = min(step, x.shape[0] - start) * width
            if batch and values > room:
                yield batch
                batch = []
                room = CHUNK_VALUES
            batch.append((name, slice(start, start + step)))
            room -= values
    if batch:
        yield batch
