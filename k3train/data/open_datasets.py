"""The datasets that a run has open, and which stretches of them make a row."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from k3train.data.chat.length_index import PackedOrder, Selection
from k3train.data.dataset import Dataset
from k3train.data.manifest import Manifest
from k3train.data.sampler import Sampler, SamplerPhase, Span
from k3train.data.sources import prepared
from k3train.data.state import DataState, SourceWeight
from k3train.data.zarr_io import BlockCache
from k3train.storage import StoragePath


class Row(NamedTuple):
    dataset: Dataset
    spans: Iterable[Span]
    limit: int  # No target comes from here on.


class OpenDatasets:
    def __init__(self, cache: BlockCache) -> None:
        self._cache = cache
        self._by_path: dict[str, Dataset] = {}
        self.by_fingerprint: dict[str, Dataset] = {}
        self._selection = functools.cache(Selection)

    def open(self, path: str) -> Dataset:
        if path not in self._by_path:
            dataset = Dataset(prepared(path), self._cache, guarded=True)
            self._by_path[path] = self.by_fingerprint.setdefault(dataset.manifest.fingerprint, dataset)
        return self._by_path[path]

    def find(self, path: str) -> tuple[StoragePath, Manifest]:
        dataset = self.open(path)
        return dataset.folder, dataset.manifest

    def row(self, history: DataState, step: int, row: int) -> Row:
        share, spans = history.sequence(step, row, self._order)
        return Row(self.by_fingerprint[share.dataset], spans, share.tokens)

    def _order(self, share: SourceWeight, phases: Sequence[SamplerPhase]) -> Sampler | PackedOrder:
        dataset = self.by_fingerprint[share.dataset]
        if not dataset.manifest.chat:
            return Sampler(share.tokens, phases)
        return PackedOrder(self._selection(dataset, share.tokens, after=False), phases)

    def region(self, dataset: Dataset, start: int, seq_len: int) -> ValidationSlice:
        conversations = self._selection(dataset, start, after=True) if dataset.manifest.chat else None
        return ValidationSlice(dataset, start, seq_len, conversations)


class ValidationSlice:
    """The rows of a dataset from token `start` on, in an order that no seed changes."""

    def __init__(self, dataset: Dataset, start: int, seq_len: int, conversations: Selection | None) -> None:
        self._dataset = dataset
        self._seq_len = seq_len
        self._windows = range(start, dataset.manifest.tokens - 1, seq_len)
        self._packed = conversations and PackedOrder(conversations, [SamplerPhase(0, seq_len, 0)])

    def __len__(self) -> int:
        return self._packed.rows if self._packed else len(self._windows)

    def row(self, index: int, count: int) -> Row:
        """Of `count` that stand for all. Any first rows of packed conversations do."""
        limit = self._dataset.manifest.tokens
        if self._packed:
            return Row(self._dataset, self._packed.sequence(index * self._seq_len), limit)
        start = self._windows[index * len(self._windows) // count]
        return Row(self._dataset, [(start, min(start + self._seq_len, limit))], limit)
