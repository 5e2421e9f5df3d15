"""Turns a run of records into tokens and patches. Runs on worker threads: the tokenizers and Pillow free the GIL."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from k3train.data.dataset import Item
from k3train.data.prepare.readers import Record
from k3train.data.prepare.records import BrokenRecord, Media, Segment
from k3train.data.tokenizer import MEDIA_BEGIN, MEDIA_CONTENT, MEDIA_END, MEDIA_PAD, Tokenizer

_Piece = str | np.ndarray | Item


@dataclass
class Encoded:
    tokens: np.ndarray
    ends: list[int] = field(default_factory=list)  # Of each document, in `tokens`.
    items: list[tuple[int, Item]] = field(default_factory=list)  # Each with its first token.
    broken: list[str] = field(default_factory=list)  # The place and the fault of each record left out.


class Encoder:
    def __init__(self, tokenizer: Tokenizer, max_patches: int) -> None:
        self._tokenizer, self._max_patches = tokenizer, max_patches
        self.dtype = np.min_scalar_type(tokenizer.info.vocab_size - 1)

    def __call__(self, records: Sequence[Record]) -> Encoded:
        result, documents = Encoded(np.empty(0, self.dtype)), []
        for record in records:
            try:
                segments = record.parse()
                if not all(map(_is_blank, segments)):
                    documents.append([piece for segment in segments for piece in self._pieces(segment)])
            except BrokenRecord as error:
                result.broken.append(f"{record.place}: {error}")

        info = self._tokenizer.info
        texts = iter(
            self._tokenizer.encode([piece for pieces in documents for piece in pieces if isinstance(piece, str)])
        )
        end, runs, length = np.array([info.eos_id]), [result.tokens], 0
        for pieces in documents:
            start = length
            for piece in pieces:
                if isinstance(piece, Item):
                    result.items.append((length, piece))
                    piece = np.full(piece.tokens, info.media_id)
                ids = next(texts) if isinstance(piece, str) else piece
                if len(ids):
                    runs.append(ids)
                    length += len(ids)
            if length > start:
                if runs[-1][-1] != info.eos_id:
                    runs.append(end)
                    length += 1
                result.ends.append(length)
        result.tokens = np.concatenate(runs, dtype=self.dtype, casting="unsafe")
        return result

    def _pieces(self, segment: Segment) -> list[_Piece]:
        if isinstance(segment, str):
            return [segment]
        tokenizer = self._tokenizer
        if not isinstance(segment, Media):
            if len(outside := segment[(segment < 0) | (segment >= tokenizer.info.vocab_size)]):
                raise BrokenRecord(
                    f"token id {outside[0]} is outside the vocabulary of {tokenizer.info.name}, "
                    f"which has {tokenizer.info.vocab_size} ids"
                )
            return [segment]

        from k3train.data.prepare.images import preprocess

        if missing := [
            name for name in (MEDIA_BEGIN, MEDIA_CONTENT, MEDIA_END, MEDIA_PAD) if name not in tokenizer.special
        ]:
            raise BrokenRecord(
                f"a picture needs the token {missing[0]}, which {tokenizer.info.name} lacks; see --no-images"
            )
        begin, content, end = (np.array([tokenizer.special[name]]) for name in (MEDIA_BEGIN, MEDIA_CONTENT, MEDIA_END))
        (width, height), items = preprocess(segment, self._max_patches)
        label = f"{'video' if segment.is_clip else 'image'} {width}x{height}"
        return [piece for item in items for piece in (begin, label, content, item, end)]


def _is_blank(segment: Segment) -> bool:
    return not isinstance(segment, Media) and (not len(segment) or (isinstance(segment, str) and segment.isspace()))
