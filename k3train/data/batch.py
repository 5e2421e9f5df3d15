"""Stretches of datasets packed into rows, with their targets, document edges and pictures."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from k3train.data.dataset import Dataset, MediaItem
from k3train.data.sampler import Span

NO_TARGET = -100


@dataclass(frozen=True)
class MediaSpan:
    """Tokens `skip` to `skip + count` of an item lie at `column` of `row`. A row's edge may cut an item."""

    item: MediaItem
    row: int
    column: int
    skip: int
    count: int


@dataclass(frozen=True)
class Batch:
    ids: np.ndarray  # [rows, T]
    targets: np.ndarray  # [rows, T]: the next token of the same document, or NO_TARGET.
    starts: np.ndarray  # [rows, T]: true where a document, or a cut-off piece of one, begins.
    media: list[MediaSpan]

    @classmethod
    def empty(cls, rows: int, seq_len: int) -> Batch:
        """Padding only, which has no targets."""
        shape = rows, seq_len
        return cls(np.zeros(shape, np.int64), np.full(shape, NO_TARGET, np.int64), np.zeros(shape, bool), [])

    def fill(self, row: int, dataset: Dataset, spans: Iterable[Span], limit: int) -> None:
        """Packs `spans` into a row. Targets may come from just after a span of plain text, but not from `limit` on."""
        tokenizer = dataset.manifest.tokenizer
        chat = dataset.manifest.chat
        column = 0
        for start, stop in spans:
            tokens = dataset.tokens(start, stop if chat else min(stop + 1, limit))
            length = stop - start
            end = column + length
            self.ids[row, column:end] = tokens[:length]
            targets = self.targets[row, column : column + len(tokens) - 1]
            targets[:] = tokens[1:]
            self.starts[row, column] = True
            if chat:
                targets[~dataset.trained(start + 1, stop)] = NO_TARGET
            else:
                closes = tokens[:-1] == tokenizer.eos_id
                targets[closes] = NO_TARGET
                self.starts[row, column + 1 : end] = closes[: length - 1]
            if dataset.manifest.media and (tokens == tokenizer.media_id).any():
                targets[targets == tokenizer.media_id] = NO_TARGET
                for position, item in dataset.items(start, stop):
                    first = max(position, start)
                    last = min(position + item.tokens, stop)
                    self.media.append(MediaSpan(item, row, column + first - start, first - position, last - first))
            column = end
        self.starts[row, column : column + 1] = True
        if chat:
            # Padding is routed too. One id throughout would load a few experts, and mislead the balancing.
            text = self.ids[row, :column][self.ids[row, :column] != tokenizer.media_id]
            self.ids[row, column:] = np.resize(text[::-1], self.ids.shape[1] - column)

    def rows(self, start: int, stop: int) -> Batch:
        media = [replace(placed, row=placed.row - start) for placed in self.media if start <= placed.row < stop]
        media.sort(key=lambda placed: (placed.row, placed.column))
        return Batch(self.ids[start:stop], self.targets[start:stop], self.starts[start:stop], media)

    def second_targets(self) -> np.ndarray:
        """The token after the next, where all three are in one document: what the MTP layer predicts."""
        second = np.full_like(self.targets, NO_TARGET)
        second[:, :-1] = np.where(self.starts[:, 1:], NO_TARGET, self.targets[:, 1:])
        return second

    def hash_terms(self, first_row: int) -> list[int]:
        """Two sums over rows. Added over all ranks, they identify the global batch in any layout."""
        hashes = [xxhash.xxh3_64(ids.data, seed=first_row + row) for row, ids in enumerate(self.ids)]
        for row_hash, starts in zip(hashes, self.starts, strict=True):
            row_hash.update(starts.data)
        for placed in sorted(self.media, key=lambda placed: placed.column):
            hashes[placed.row].update(placed.item.patches.data)
        values = [row_hash.intdigest() for row_hash in hashes]
        return [sum(value >> 32 for value in values), sum(value & 0xFFFFFFFF for value in values)]


def batch_hash(high: int, low: int) -> str:
    return f"{high & 0xFFFFFFFF:08x}{low & 0xFFFFFFFF:08x}"
