"""Keeps gradients or optimizer state on the device or in host memory. Arithmetic on them is always on the device.

Every copy is queued on the current stream, in order with the kernels that use it, so none needs an event. The host may
read what was put back once that stream has been synchronized, as it is at the end of every step.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from k3train.config.memory import Place
from k3train.kernels.pinning import pin
from k3train.model.shard import TensorShard
from k3train.parallel.host_memory import on_host

CHUNK_VALUES = 1 << 25


class StateOffload:
    """Allocates one kind of state in its `place`, and brings it to `device` and back.

    If the place is the device itself, fetching and putting back copy nothing.
    """

    def __init__(self, place: Place, device: torch.device) -> None:
        self.is_host = place == "host"
        self.device = device

    def zeros_like(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns float32 zeros in the shapes of `tensors`. On the host they share one pinned buffer."""
        if not self.is_host:
            return {name: torch.zeros_like(x, dtype=torch.float32) for name, x in tensors.items()}
        sizes = [x.numel() for x in tensors.values()]
        with on_host():
            memory = torch.zeros(sum(sizes), dtype=torch.float32, device="cpu")
        if self.device.type == "cuda" and memory.numel():
            pin(memory)
        return {name: part.view(x.shape) for (name, x), part in zip(tensors.items(), memory.split(sizes), strict=True)}

    def zero_shards(self, shards: Mapping[str, TensorShard]) -> dict[str, TensorShard]:
        """Returns new state for `shards`: float32 zeros that are sharded as they are."""
        zeros = self.zeros_like({name: shard.data for name, shard in shards.items()})
        return {name: shard.holding(zeros[name]) for name, shard in shards.items()}

    def fetch(self, x: Tensor) -> Tensor:
        """Returns `x` on the device: a copy if it is kept on the host, and otherwise `x` itself."""
        return x.to(self.device, non_blocking=True, copy=True) if self.is_host else x

    def fetch_scaled(self, x: Tensor, scale: float) -> Tensor:
        """Returns ``scale * x`` on the device. It may overwrite `x`, so call it once a step for each part."""
        fetched = self.fetch(x)
        return fetched if scale == 1 else fetched.mul_(scale)

    def put_back(self, x: Tensor, fetched: Tensor) -> None:
        """Writes the changes to `fetched` back to `x`."""
        if self.is_host:
            x.copy_(fetched, non_blocking=True)


def row_chunks(tensors: Mapping[str, Tensor]) -> Iterator[list[tuple[str, slice]]]:
    """Yields all rows of `tensors` as lists of (name, rows), each of at most `CHUNK_VALUES` values or one row.

    The chunks do not depend on where the tensors are kept, so neither does the rounding of sums over them.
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
