"""Decodes a row of a batch into documents and text, for ``k3 data show``."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from k3train.data.batch import Batch
from k3train.data.dataset import Dataset
from k3train.data.sampler import Span
from k3train.data.tokenizer import Tokenizer


def row_contents(row: Batch, dataset: Dataset, spans: Sequence[Span], tokenizer: Tokenizer) -> dict[str, Any]:
    """Describes `row`, a batch of one row that was filled from `spans`, as JSON values.

    A document's ``start`` is how many of its tokens lie before this piece of it, since a row may begin in the middle of
    a plain document.
    """
    ids = row.ids[0]
    documents = []
    column = 0
    # A token is trained on if it is the target of the position before it.
    trained = np.append(False, row.targets[0, :-1] >= 0) if dataset.manifest.chat else np.ones(len(ids), bool)
    if dataset.manifest.media:
        trained &= ids != tokenizer.info.media_id
    for start, stop in spans:
        end = column + stop - start
        edges = [*(column + np.flatnonzero(row.starts[0, column:end])), end]
        for first, last in itertools.pairwise(edges):
            segments = marked_texts(ids[first:last].tolist(), trained[first:last].tolist(), tokenizer)
            position = int(start + first - column)
            number, document_start = dataset.document_at(position)
            documents.append(
                {
                    "document": number,
                    "start": position - document_start,
                    "tokens": int(last - first),
                    "targets": int((row.targets[0, first:last] >= 0).sum()),
                    "text": "".join(segment["text"] for segment in segments),
                    "segments": segments,
                    "ids": ids[first:last].tolist(),
                }
            )
        column = end
    return {"source": str(dataset.folder), "padding": len(ids) - column, "documents": documents}


def marked_texts(ids: list[int], trained: list[bool], tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """Splits tokens where the loss mask changes, and returns each run's ``text`` and whether it is ``trained`` on."""
    runs = itertools.groupby(zip(ids, trained, strict=True), lambda pair: pair[1])
    return [
        {"text": _decode_briefly([token for token, _ in run], tokenizer), "trained": is_trained}
        for is_trained, run in runs
    ]


def _decode_briefly(ids: list[int], tokenizer: Tokenizer) -> str:
    """Decodes tokens, and writes a run of media tokens as one token and their count."""
    text = ""
    for is_media, run in itertools.groupby(ids, lambda token: token == tokenizer.info.media_id):
        tokens = list(run)
        text += f"{tokenizer.decode(tokens[:1])}×{len(tokens)}" if is_media else tokenizer.decode(tokens)
    return text
