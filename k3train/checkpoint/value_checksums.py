"""Checksums of tensors that are the same in every layout, since those of a tensor's shards add up to its own."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist

from k3train.model.shard import TensorShard

_MODULUS = 1 << 40  # Small enough for the ranks' sum to fit in 64 bits.
_VALUES_AT_ONCE = 1 << 22
# Odd multipliers, from SplitMix64. Products wrap around.
_BY_POSITION = -0x61C8864680B583EB
_MIX = -0x40A7B892E31B1A47
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _checksum(shard: TensorShard) -> int:
    """Returns the sum, over the shard, of a hash of each value's bits and its position in the whole tensor."""
    bits = shard.data.detach().view(_INTEGERS[shard.data.element_size()])
    device = bits.device
    positions = torch.zeros((), dtype=torch.int64, device=device)  # Within one index of the first dimension.
    for start, length, whole in list(zip(shard.offset, bits.shape, shard.shape, strict=True))[1:]:
        positions = positions[..., None] * whole + torch.arange(start, start + length, device=device)
    positions = positions.flatten()
    total = torch.zeros((), dtype=torch.int64, device=device)
    step = max(1, _VALUES_AT_ONCE // len(positions))
    for first in range(0, len(bits), step):
        part = bits[first : first + step]
        rows = torch.arange(len(part), device=device) + shard.offset[0] + first
        hashes = (rows[:, None] * math.prod(shard.shape[1:]) + positions).mul_(_BY_POSITION)
        hashes.add_(part.reshape(len(part), -1)).mul_(_MIX)
        total += hashes.bitwise_xor_(hashes >> 32).sum()
    return int(total) % _MODULUS


class ValueChecksums:
    """Adds up the checksums of the tensors called `names`, shard by shard."""

    def __init__(self, names: Iterable[str]) -> None:
        self._sums = dict.fromkeys(names, 0)
        self._counts = dict.fromkeys(self._sums, 0)
        self._sizes = dict.fromkeys(self._sums, 0)

    def add(self, name: str, shard: TensorShard) -> None:
        """Counts a shard, unless another rank has the primary copy of it."""
        self._sizes[name] = math.prod(shard.shape)
        if shard.primary and shard.data.numel():
            self._sums[name] = (self._sums[name] + _checksum(shard)) % _MODULUS
            self._counts[name] += shard.data.numel()

    def take(self, name: str) -> int | None:
        """Returns a tensor's checksum if all of it has been added, and then starts it afresh."""
        if not self._counts[name] or self._counts[name] < self._sizes[name]:
            return None
        self._counts[name] = 0
        checksum = self._sums[name] % _MODULUS
        self._sums[name] = 0
        return checksum

    def take_all(self, device: torch.device) -> dict[str, int]:
        """Does `take` for every tensor. In a job, all ranks call it together, and all their shards count."""
        if dist.is_initialized():
            sums = torch.tensor([list(self._sums.values()), list(self._counts.values())], device=device)
            sizes = torch.tensor(list(self._sizes.values()), device=device)
            dist.all_reduce(sums)
            dist.all_reduce(sizes, dist.ReduceOp.MAX)
            for table, values in zip((self._sums, self._counts, self._sizes), (*sums, sizes), strict=True):
                table.update(zip(table, values.tolist(), strict=True))
        found = {name: checksum for name in self._sums if (checksum := self.take(name)) is not None}
        self._sums = dict.fromkeys(self._sums, 0)
        self._counts = dict.fromkeys(self._sums, 0)
        return found
