"""Keeps a run's datasets open, and finds the spans of them that make a training or validation row."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from k3train.data.chat.length_index import LengthIndex, PackedSampler
from k3train.data.dataset import Dataset
from k3train.data.manifest import Manifest
from k3train.data.sampler import Sampler, SamplerPhase, Span
from k3train.data.sources import prepared
from k3train.data.state import DataState, SourceWeight
from k3train.data.zarr_io import BlockCache
from k3train.storage import StoragePath


class Row(NamedTuple):
    """What `Batch.fill` needs in order to read one row."""

    dataset: Dataset
    spans: Iterable[Span]
    limit: int  # No target is taken from this position or a later one.


class OpenDatasets:
    """The datasets that a run has opened, each guarded against change.

    Paths that hold the same content, and so have the same fingerprint, share one `Dataset`.
    """

    def __init__(self, cache: BlockCache) -> None:
        self._cache = cache
        self._by_path: dict[str, Dataset] = {}
        self.by_fingerprint: dict[str, Dataset] = {}
        self._length_index = functools.cache(LengthIndex)

    def open(self, path: str) -> Dataset:
        if path not in self._by_path:
            dataset = Dataset(prepared(path), self._cache, guarded=True)
            self._by_path[path] = self.by_fingerprint.setdefault(dataset.manifest.fingerprint, dataset)
        return self._by_path[path]

    def find(self, path: str) -> tuple[StoragePath, Manifest]:
        """Opens a dataset, and returns its folder and manifest. It serves as a `mixture.Finder`."""
        dataset = self.open(path)
        return dataset.folder, dataset.manifest

    def row(self, state: DataState, step: int, row: int) -> Row:
        """Returns a row of a step's global batch. Its dataset must be open."""
        source, spans = state.sequence(step, row, self._sampler)
        return Row(self.by_fingerprint[source.dataset], spans, source.tokens)

    def _sampler(self, source: SourceWeight, phases: Sequence[SamplerPhase]) -> Sampler | PackedSampler:
        dataset = self.by_fingerprint[source.dataset]
        if not dataset.manifest.chat:
            return Sampler(source.tokens, phases)
        return PackedSampler(self._length_index(dataset, source.tokens, after=False), phases)

    def validation_slice(self, dataset: Dataset, start: int, seq_len: int) -> ValidationSlice:
        """Returns the validation rows of a dataset from token `start` on."""
        conversations = self._length_index(dataset, start, after=True) if dataset.manifest.chat else None
        return ValidationSlice(dataset, start, seq_len, conversations)


class ValidationSlice:
    """The validation rows of a dataset from token `start` on, in an order that does not depend on the run's seed."""

    def __init__(self, dataset: Dataset, start: int, seq_len: int, conversations: LengthIndex | None) -> None:
        self._dataset = dataset
        self._seq_len = seq_len
        # Where each row of plain text begins. The last token begins none, since it has no target.
        self._windows = range(start, dataset.manifest.tokens - 1, seq_len)
        # Conversations are packed from offset 0, with the fixed seed 0.
        self._packed = conversations and PackedSampler(conversations, [SamplerPhase(0, seq_len, 0)])

    def __len__(self) -> int:
        return self._packed.rows if self._packed else len(self._windows)

    def row(self, index: int, count: int) -> Row:
        """Returns row `index` of a sample of `count` rows.

        Plain text is sampled at even distances. Packed conversations are shuffled already, so their first rows serve.
        """
        limit = self._dataset.manifest.tokens
        if self._packed:
            return Row(self._dataset, self._packed.sequence(index * self._seq_len), limit)
        start = self._windows[index * len(self._windows) // count]
        return Row(self._dataset, [(start, min(start + self._seq_len, limit))], limit)
