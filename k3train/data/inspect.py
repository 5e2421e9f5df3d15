"""A row of a batch, as a person would read it."""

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
    """`row` is a batch of one, filled from `spans`. A row's edge may cut a plain document, so `start` may not be 0."""
    ids = row.ids[0]
    documents = []
    column = 0
    trained = np.append(False, row.targets[0, :-1] >= 0) if dataset.manifest.chat else np.ones(len(ids), bool)
    if dataset.manifest.media:
        trained &= ids != tokenizer.info.media_id
    for start, stop in spans:
        edges = [*(column + np.flatnonzero(row.starts[0, column : column + stop - start])), column + stop - start]
        for first, last in itertools.pairwise(edges):
            segments = marked_texts(ids[first:last].tolist(), trained[first:last].tolist(), tokenizer)
            number, begins = dataset.document_at(position := int(start + first - column))
            documents.append(
                {
                    "document": number,
                    "start": position - begins,
                    "tokens": int(last - first),
                    "targets": int((row.targets[0, first:last] >= 0).sum()),
                    "text": "".join(segment["text"] for segment in segments),
                    "segments": segments,
                    "ids": ids[first:last].tolist(),
                }
            )
        column += stop - start
    return {"source": str(dataset.folder), "padding": len(ids) - column, "documents": documents}


def marked_texts(ids: list[int], trained: list[bool], tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """The `text` of each run of tokens, with whether it is `trained` on."""

    def text(run: list[int]) -> str:
        kinds = itertools.groupby(run, lambda token: token == tokenizer.info.media_id)
        return "".join(
            f"{tokenizer.decode(tokens[:1])}×{len(tokens)}" if media else tokenizer.decode(tokens)
            for media, tokens in ((media, list(tokens)) for media, tokens in kinds)
        )

    runs = itertools.groupby(zip(ids, trained, strict=True), lambda pair: pair[1])
    return [{"text": text([token for token, _ in run]), "trained": mark} for mark, run in runs]
