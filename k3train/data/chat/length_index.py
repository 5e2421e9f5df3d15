"""The conversations in a stretch of a dataset, found by their lengths."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from k3train.data.chat.packing import Packing
from k3train.data.dataset import Dataset
from k3train.data.sampler import SamplerPhase, Span


class Selection:
    """Those that begin before token `edge`, or else those `after` it. Few may lie after an edge other than 0."""

    def __init__(self, dataset: Dataset, edge: int, *, after: bool) -> None:
        self.dataset = dataset
        table = dataset.index("lengths")
        lengths, counts = table.read(0, len(table)).reshape(-1, 2).T
        later = counts
        if edge:
            later = np.bincount(np.searchsorted(lengths, np.diff(dataset.edges_from(edge))), minlength=len(lengths))
        # Within a length the index is in the dataset's order, so the later ones come last.
        firsts = np.cumsum(counts) - (later if after else counts)
        sizes = later if after else counts - later
        self._firsts = dict(zip(lengths.tolist(), firsts.tolist(), strict=True))
        self.counts = {length: size for length, size in zip(self._firsts, sizes.tolist(), strict=True) if size}

    def spans(self, row: Sequence[tuple[int, int]]) -> Iterator[Span]:
        """It reads only when it is iterated, which a reader thread does."""
        for length, number in row:
            place = self._firsts[length] + number
            start = int(self.dataset.index("by_length").read(place, place + 1)[0])
            yield start, start + length


class PackedOrder:
    """As `Order` is for plain text."""

    def __init__(self, selection: Selection, phases: Sequence[SamplerPhase]) -> None:
        self._selection = selection
        self._packing = Packing(selection.counts, phases)
        self.rows = self._packing.rows

    def sequence(self, offset: int) -> Iterator[Span]:
        return self._selection.spans(self._packing.row(offset))
