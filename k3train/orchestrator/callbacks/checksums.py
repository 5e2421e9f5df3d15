"""Checksums of many float32 tensors, on their device and in few kernels."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

_ROW = 1024
_JOINED_VALUES = 1 << 20  # Small tensors are copied together, up to this many values.
_ODD = -0x61C8864680B583EB


class Checksums:
    """A sum of the bit patterns of each `_ROW` values. No change of one value leaves it the same."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self._device = device
        self._batches: list[list[Tensor]] = []  # Each has a whole number of rows.
        self._stretches: list[tuple[str, int, int]] = []  # In the order of their rows: a name, its first value, rows.
        zeros = torch.zeros(_ROW, dtype=torch.int32, device=device)
        small = []
        for name, tensor in tensors.items():
            bits = tensor.view(-1).view(torch.int32) if tensor.numel() else zeros[:0]
            if whole := len(bits) // _ROW * _ROW if len(bits) > _JOINED_VALUES // 16 else 0:
                self._batches.append([bits[:whole]])
                self._stretches.append((name, 0, whole // _ROW))
            small += [(name, whole, bits[whole:])] if len(bits) > whole else []
        room = 0
        for name, first, bits in small:
            if len(bits) > room:
                room = _JOINED_VALUES
                self._batches.append([])
            padding = -len(bits) % _ROW
            self._batches[-1] += [bits, zeros[:padding]] if padding else [bits]
            self._stretches.append((name, first, (len(bits) + padding) // _ROW))
            room -= len(bits) + padding
        self._rows = [sum(map(len, batch)) // _ROW for batch in self._batches]
        self._starts = [0, *itertools.accumulate(rows for _, _, rows in self._stretches)]

    def take(self) -> Tensor:
        """It does not wait for the device."""
        sums = torch.empty(self._starts[-1], dtype=torch.int32, device=self._device)
        for batch, out in zip(self._batches, sums.split(self._rows) if self._rows else (), strict=True):
            bits = torch.cat(batch) if batch[1:] else batch[0]
            torch.sum(bits.view(-1, _ROW), 1, dtype=torch.int32, out=out)
        return sums

    def place(self, row: int) -> tuple[str, int]:
        """The tensor that one of the sums is of, and its first value."""
        index = bisect.bisect_right(self._starts, row) - 1
        name, first, _ = self._stretches[index]
        return name, first + (row - self._starts[index]) * _ROW


def digest(sums: Tensor) -> Tensor:
    """64 bits for all of them, in which their order counts."""
    return (sums * (torch.arange(1, 2 * len(sums) + 1, 2, device=sums.device) * _ODD)).sum()
