"""A batch: spans of datasets packed into rows, with their targets, document boundaries and images."""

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
    """The place of an image's tokens in a batch.

    Tokens `skip` to `skip + count` of `item` lie in `row`, from `column` on. They are fewer than all where the end of a
    row cuts the image.
    """

    item: MediaItem
    row: int
    column: int
    skip: int
    count: int


@dataclass(frozen=True)
class Batch:
    """Token ids and next-token targets, as NumPy arrays. Each row is one sequence of T tokens."""

    ids: np.ndarray  # [rows, T]
    targets: np.ndarray  # [rows, T]: the next token of the same document, or NO_TARGET.
    starts: np.ndarray  # [rows, T]: true where a document, or the rest of one that was cut, begins.
    media: list[MediaSpan]

    @classmethod
    def empty(cls, rows: int, seq_len: int) -> Batch:
        """Returns a batch of padding, which has no targets."""
        shape = rows, seq_len
        return cls(np.zeros(shape, np.int64), np.full(shape, NO_TARGET, np.int64), np.zeros(shape, bool), [])

    def fill(self, row: int, dataset: Dataset, spans: Iterable[Span], limit: int) -> None:
        """Reads `spans`, which are (start, stop) ranges of the dataset's tokens, into `row`, one after another.

        In plain text, the target of a span's last token is the token after the span, unless that lies at `limit` or
        later, where the held-out tokens begin. In a dataset with a loss mask, each span is one whole document.
        """
        tokenizer = dataset.manifest.tokenizer
        has_mask = dataset.manifest.chat is not None
        column = 0
        for start, stop in spans:
            tokens = dataset.tokens(start, stop if has_mask else min(stop + 1, limit))
            length = stop - start
            end = column + length
            self.ids[row, column:end] = tokens[:length]
            targets = self.targets[row, column : column + len(tokens) - 1]
            targets[:] = tokens[1:]
            self.starts[row, column] = True
            if has_mask:
                targets[~dataset.trained(start + 1, stop)] = NO_TARGET
            else:
                ends_document = tokens[:-1] == tokenizer.eos_id
                targets[ends_document] = NO_TARGET
                self.starts[row, column + 1 : end] = ends_document[: length - 1]
            if dataset.manifest.media and (tokens == tokenizer.media_id).any():
                # An image's placeholder tokens are inputs only, and are never predicted.
                targets[targets == tokenizer.media_id] = NO_TARGET
                for position, item in dataset.items(start, stop):
                    first = max(position, start)
                    last = min(position + item.tokens, stop)
                    self.media.append(MediaSpan(item, row, column + first - start, first - position, last - first))
            column = end
        self.starts[row, column : column + 1] = True  # Any padding is a document of its own.
        if has_mask:
            # Padding goes through the MoE router too. A single id would overload a few experts and mislead the load
            # balancing, so the padding repeats the row's own tokens.
            text = self.ids[row, :column][self.ids[row, :column] != tokenizer.media_id]
            self.ids[row, column:] = np.resize(text[::-1], self.ids.shape[1] - column)

    def rows(self, start: int, stop: int) -> Batch:
        """Returns rows `start` to `stop` as a batch that shares this one's arrays."""
        media = [replace(span, row=span.row - start) for span in self.media if start <= span.row < stop]
        media.sort(key=lambda span: (span.row, span.column))
        return Batch(self.ids[start:stop], self.targets[start:stop], self.starts[start:stop], media)

    def second_targets(self) -> np.ndarray:
        """Returns the targets of the multi-token prediction (MTP) layer, [rows, T].

        Each is the token after the next, where all three tokens are in one document, and NO_TARGET elsewhere.
        """
        second = np.full_like(self.targets, NO_TARGET)
        second[:, :-1] = np.where(self.starts[:, 1:], NO_TARGET, self.targets[:, 1:])
        return second

    def hash_terms(self, first_row: int) -> list[int]:
        """Returns the sums of the high and of the low 32 bits of the rows' hashes.

        `first_row` is the place of this batch in the global batch. Summed over all data-parallel ranks, the two terms
        identify the global batch in any parallel layout. Each row's hash is seeded by its global index, so the order of
        the rows still counts.
        """
        hashes = [xxhash.xxh3_64(ids.data, seed=first_row + row) for row, ids in enumerate(self.ids)]
        for row_hash, starts in zip(hashes, self.starts, strict=True):
            row_hash.update(starts.data)
        for span in sorted(self.media, key=lambda span: span.column):
            hashes[span.row].update(span.item.patches.data)
        values = [row_hash.intdigest() for row_hash in hashes]
        return [sum(value >> 32 for value in values), sum(value & 0xFFFFFFFF for value in values)]


def batch_hash(high: int, low: int) -> str:
    """Formats the summed `Batch.hash_terms` as the ``batch_hash`` of the metrics log."""
    return f"{high & 0xFFFFFFFF:08x}{low & 0xFFFFFFFF:08x}"
