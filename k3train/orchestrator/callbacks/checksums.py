"""Checksums of many tensors, on their device and in few kernels."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

_ROW = 1024  # Each checksum covers this many values.
_JOINED_VALUES = 1 << 20  # Small tensors are copied together, up to this many values.
_ODD = -0x61C8864680B583EB  # An odd 64-bit multiplier, so that no product with it loses a bit.


class _Span(NamedTuple):
    """Consecutive values of one tensor, which `rows` checksums cover."""

    tensor: str
    first_value: int
    rows: int


class Checksums:
    """Computes a checksum for each *row* of `_ROW` consecutive values of some tensors.

    A checksum is the sum of the values' bit patterns as int32, which wraps around, so any change of one value shows.
    Narrower values are read four bytes at a time, so up to three bytes at a tensor's end may not count.
    """

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self._device = device
        self._batches: list[list[Tensor]] = []  # Each is concatenated and summed at once, and is whole rows long.
        self._spans: list[_Span] = []  # In the order of their checksums.
        self._values_per_word: dict[str, int] = {}
        zeros = torch.zeros(_ROW, dtype=torch.int32, device=device)
        small = []
        for name, tensor in tensors.items():
            self._values_per_word[name] = per_word = max(1, 4 // tensor.element_size())
            count = tensor.numel() // per_word * per_word
            bits = tensor.view(-1)[:count].view(torch.int32) if count else zeros[:0]
            # The whole rows of a large tensor are summed in place. All else is copied together with other tensors.
            is_large = len(bits) > _JOINED_VALUES // 16
            whole = len(bits) // _ROW * _ROW if is_large else 0
            if whole:
                self._batches.append([bits[:whole]])
                self._spans.append(_Span(name, 0, whole // _ROW))
            if len(bits) > whole:
                small.append((name, whole, bits[whole:]))
        room = 0
        for name, first, bits in small:
            if len(bits) > room:
                room = _JOINED_VALUES
                self._batches.append([])
            padding = -len(bits) % _ROW
            self._batches[-1] += [bits, zeros[:padding]] if padding else [bits]
            self._spans.append(_Span(name, first, (len(bits) + padding) // _ROW))
            room -= len(bits) + padding
        self._rows = [sum(map(len, batch)) // _ROW for batch in self._batches]
        self._starts = [0, *itertools.accumulate(span.rows for span in self._spans)]

    def take(self) -> Tensor:
        """Computes the checksums of the tensors' present values, without waiting for the device."""
        sums = torch.empty(self._starts[-1], dtype=torch.int32, device=self._device)
        for batch, out in zip(self._batches, sums.split(self._rows) if self._rows else (), strict=True):
            bits = torch.cat(batch) if len(batch) > 1 else batch[0]
            torch.sum(bits.view(-1, _ROW), 1, dtype=torch.int32, out=out)
        return sums

    def locate(self, row: int) -> tuple[str, int]:
        """Returns the tensor that checksum number `row` covers, and the index of its first value there."""
        index = bisect.bisect_right(self._starts, row) - 1
        span = self._spans[index]
        word = span.first_value + (row - self._starts[index]) * _ROW
        return span.tensor, word * self._values_per_word[span.tensor]


def digest(sums: Tensor) -> Tensor:
    """Combines checksums into one 64-bit number, which depends on their order."""
    # Checksum i is multiplied by the odd number (2i + 1)·_ODD, and the sum wraps around.
    return (sums * (torch.arange(1, 2 * len(sums) + 1, 2, device=sums.device) * _ODD)).sum()
