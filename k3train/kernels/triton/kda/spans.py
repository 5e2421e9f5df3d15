"""Cuts packed rows into *spans* of chunks, which KDA's scans go through in parallel.

No state crosses the start of a document. So the state that leaves a chunk with such a start does not depend on the
state that enters it, and their gradients are as independent. Two spans share that chunk. The one that reaches it with
the true state, or gradient, writes the chunk's results. The other begins there, from zero, only to get what it carries
on. The results have the same bits as those of one scan over the whole row.
"""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.kernels.triton.kda.tiles import CHUNK

_FEWEST_CHUNKS = 8  # In a span, so that the shared chunks add little work.


class Spans(NamedTuple):
    """The spans of all rows, the longest first, so that the short ones fill the GPU at the end."""

    table: Tensor  # [spans, 3], on the device: the row, the first chunk, and one past the last chunk.
    longest: int  # The most chunks in a span.


_known: WeakKeyDictionary[Documents, Spans | None] = WeakKeyDictionary()  # All layers share their documents.


def spans_of(documents: Documents | None) -> Spans | None:
    """Returns the spans, or None if no row is cut."""
    if documents is None or not documents.packed:
        return None
    if documents not in _known:
        _known[documents] = _cut(documents)
    return _known[documents]


def _cut(documents: Documents) -> Spans | None:
    rows, length = documents.offsets.shape
    chunks = -(-length // CHUNK.value)
    spans = []
    for row, offsets in enumerate(documents.offsets):
        first = 0
        for chunk in ((offsets == 0).nonzero()[:, 0] // CHUNK.value).tolist():
            # Only a row's first span begins at chunk 0, and only its last one ends with the row.
            if first + _FEWEST_CHUNKS <= chunk < chunks - _FEWEST_CHUNKS:
                spans.append((row, first, chunk + 1))
                first = chunk
        spans.append((row, first, chunks))
    if len(spans) == rows:
        return None
    spans.sort(key=lambda span: span[1] - span[2])
    table = torch.tensor(spans, dtype=torch.int32).to(documents.device, non_blocking=True)
    return Spans(table, spans[0][2] - spans[0][1])
