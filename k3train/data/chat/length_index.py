"""Finds a dataset's conversations by their lengths, which is how `packing` refers to them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from k3train.data.chat.packing import Packing
from k3train.data.dataset import Dataset
from k3train.data.sampler import SamplerPhase, Span


class LengthIndex:
    """Looks up the conversations that begin before token `edge`, or with `after`, those that begin from it on.

    `counts` maps each length to the number of those conversations that have it. `edge` is normally where the dataset's
    held-out validation tokens begin. Unless it is 0, the document boundaries after it are read into memory, so they
    should be few.
    """

    def __init__(self, dataset: Dataset, edge: int, *, after: bool) -> None:
        self.dataset = dataset
        table = dataset.index("lengths")
        lengths, counts = table.read(0, len(table)).reshape(-1, 2).T
        counts_after = counts
        if edge:
            lengths_after = np.diff(dataset.edges_from(edge))
            counts_after = np.bincount(np.searchsorted(lengths, lengths_after), minlength=len(lengths))
        # ``by_length`` lists the conversations of one length by position, so those after `edge` come last.
        firsts = np.cumsum(counts) - (counts_after if after else counts)
        sizes = counts_after if after else counts - counts_after
        # For each length, its first entry in the array ``by_length``.
        self._firsts = dict(zip(lengths.tolist(), firsts.tolist(), strict=True))
        self.counts = {length: size for length, size in zip(self._firsts, sizes.tolist(), strict=True) if size}

    def spans(self, row: Sequence[tuple[int, int]]) -> Iterator[Span]:
        """Yields the span of each conversation of a row, given as its length and its number among those of that length.

        It reads lazily, so that the I/O happens on the loader's reader threads.
        """
        for length, number in row:
            entry = self._firsts[length] + number
            start = int(self.dataset.index("by_length").read(entry, entry + 1)[0])
            yield start, start + length


class PackedSampler:
    """Finds the rows of a source of conversations, as `Sampler` finds the sequences of plain text."""

    def __init__(self, index: LengthIndex, phases: Sequence[SamplerPhase]) -> None:
        self._index = index
        self._packing = Packing(index.counts, phases)
        self.rows = self._packing.rows  # The number of rows in an epoch.

    def sequence(self, offset: int) -> Iterator[Span]:
        """Yields the spans of the row that comes after `offset` tokens of rows, padding included."""
        return self._index.spans(self._packing.row(offset))
