"""Turns a run of records into tokens and patches. Runs on worker threads: the tokenizers and Pillow free the GIL."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from k3train.data.chat.system_prompts import OUR_WORDING
from k3train.data.chat.template import Conversation, RenderedChat, check_chat_tokens
from k3train.data.dataset import MediaItem
from k3train.data.prepare.documents import Document, read_document
from k3train.data.prepare.records import BrokenRecord, Fields, LeftOut, Media, Record, Segment, Untrained
from k3train.data.prepare.spool import Spool, SpooledItem
from k3train.data.prepare.webdataset import Sample, read_sample
from k3train.data.tokenizer import (
    END_OF_MESSAGE,
    MEDIA_BEGIN,
    MEDIA_CONTENT,
    MEDIA_END,
    MEDIA_PAD,
    OPEN,
    SEPARATOR,
    Tokenizer,
)

_Piece = str | np.ndarray | MediaItem | SpooledItem
_Marked = list[tuple[_Piece, bool]]  # Each with whether the loss covers it.
# What is counted of documents with a mask: their trained tokens, and those that are in the chat format and that think.
TRAINED = "trained tokens"
IN_CHAT_FORMAT = "chat format"
THINKING = "thinking"


class DatasetKind(Enum):
    """What a dataset holds. Each value completes "this is ..."."""

    TEXT = "plain text"
    CHAT = "a conversation"
    MASKED = "a document with a mask"

    @classmethod
    def of(cls, document: Document) -> DatasetKind:
        if isinstance(document.content, Conversation):
            return cls.CHAT
        return cls.MASKED if any(isinstance(segment, Untrained) for segment in document.content) else cls.TEXT


@dataclass
class Encoded:
    tokens: np.ndarray
    ends: list[int] = field(default_factory=list)  # Of each document, in `tokens`.
    items: list[tuple[int, MediaItem | SpooledItem]] = field(default_factory=list)  # Each with its first token.
    broken: list[str] = field(default_factory=list)  # The place and the fault of each record that cannot be used.
    left_out: Counter[str] = field(default_factory=Counter)  # Sound records that give no document, by the reason.
    unread: set[str] = field(default_factory=set)  # Fields.
    trained: np.ndarray = field(default_factory=lambda: np.empty(0, bool))  # For each token, unless all are.
    # TRAINED, and the documents IN_CHAT_FORMAT, with THINKING and with each option message.
    chat: Counter[str] = field(default_factory=Counter)


def document_of(record: Record, fields: Fields) -> Document:
    """Raises `LeftOut` for a record that has nothing to train on, and `BrokenRecord` for one that cannot be read."""
    value = record.parse()
    if isinstance(value, Document):
        document = value
    else:
        document = read_sample(value, fields) if isinstance(value, Sample) else read_document(value, fields)
    if isinstance(document.content, list):
        if all(map(_is_blank, document.content)):
            raise LeftOut("have no text")
        if all(isinstance(segment, Untrained) for segment in document.content):
            raise LeftOut("have every token masked")
    return document


class Encoder:
    """Encodes the documents of one kind of dataset. Conversations get the option messages of `wording`."""

    def __init__(
        self, tokenizer: Tokenizer, max_patches: int, kind: DatasetKind, wording: dict[str, str] = OUR_WORDING
    ) -> None:
        self._tokenizer = tokenizer
        self._max_patches = max_patches
        self._kind = kind
        self._wording = wording
        self.dtype = np.min_scalar_type(tokenizer.info.vocab_size - 1)
        self._specials = {number: np.array([number]) for number in tokenizer.special.values()}
        if kind is DatasetKind.CHAT:
            check_chat_tokens(tokenizer)

    def __call__(self, records: Sequence[Record], fields: Fields) -> Encoded:
        result = Encoded(np.empty(0, self.dtype))
        documents = []
        for record in records:
            try:
                document = document_of(record, fields)
                documents.append(self._marked(document, result))
                result.unread.update(document.unread)
            except LeftOut as reason:
                result.left_out[str(reason)] += 1
            except BrokenRecord as error:
                result.broken.append(f"{record.place}: {error}")
        return self._tokenize(documents, result, closes=self._kind is DatasetKind.TEXT)

    def prompt(self, conversation: Conversation) -> Encoded:
        """Encodes a conversation up to where the generation of the next reply starts."""
        result = Encoded(np.empty(0, self.dtype))
        return self._tokenize([self._rendered(conversation, result, prompt=True)], result, closes=False)

    def text(self, segments: Sequence[Segment]) -> Encoded:
        """Encodes the beginning of a plain document."""
        return self._tokenize([self._plain(segments)], Encoded(np.empty(0, self.dtype)), closes=False)

    def _marked(self, document: Document, result: Encoded) -> _Marked:
        kind = DatasetKind.of(document)
        if kind is not self._kind and (kind, self._kind) != (DatasetKind.TEXT, DatasetKind.MASKED):
            raise BrokenRecord(
                f"this is {kind.value}, but the dataset began with {self._kind.value}. "
                "Prepare the two kinds apart, and mix them in data.sources"
            )
        if isinstance(document.content, Conversation):
            return self._rendered(document.content, result, prompt=False)
        marked = self._plain(document.content)
        if self._kind is DatasetKind.MASKED:
            if any(isinstance(piece, str) for piece, _ in marked):
                marked.append((np.array([self._tokenizer.info.eos_id]), marked[-1][1]))
            else:
                result.chat.update(self._chat_marks(marked))
        return marked

    def _plain(self, segments: Sequence[Segment]) -> _Marked:
        return [(piece, not isinstance(segment, Untrained)) for segment in segments for piece in self._pieces(segment)]

    def _chat_marks(self, marked: _Marked) -> Iterator[str]:
        """Tells whether a document of token ids is a conversation in K3's format, and whether that thinks."""
        special = self._tokenizer.special
        ids = np.concatenate([piece for piece, _ in marked if isinstance(piece, np.ndarray)])
        if {OPEN, SEPARATOR, END_OF_MESSAGE} <= special.keys() and special[END_OF_MESSAGE] in ids:
            yield IN_CHAT_FORMAT
            think = np.array([special[OPEN], *self._tokenizer.encode(["think"])[0], special[SEPARATOR]], ids.dtype)
            if think.tobytes() in ids.tobytes():
                yield THINKING

    def _rendered(self, conversation: Conversation, result: Encoded, *, prompt: bool) -> _Marked:
        rendering = RenderedChat(conversation, self._tokenizer.special, self._wording, prompt=prompt)
        marked: _Marked = []
        for part, trained in rendering.pieces:
            if isinstance(part, Media):
                marked += [(piece, trained) for piece in self._pieces(part)]
            else:
                marked.append((part if isinstance(part, str) else self._specials[part], trained))
        result.chat.update([IN_CHAT_FORMAT, *rendering.options])
        if conversation.thinks:
            result.chat[THINKING] += 1
        return marked

    def _tokenize(self, documents: Sequence[_Marked], result: Encoded, *, closes: bool) -> Encoded:
        """Puts the documents' tokens into `result`. If it `closes` them, each ends in the end id."""
        info = self._tokenizer.info
        # Tags and attributes come thousands of times.
        texts = list(dict.fromkeys(piece for pieces in documents for piece, _ in pieces if isinstance(piece, str)))
        known = dict(zip(texts, self._tokenizer.encode(texts), strict=True))
        end = np.array([info.eos_id])
        runs = [result.tokens]
        marks = [False]
        length = 0
        for pieces in documents:
            start = length
            for piece, trained in pieces:
                if isinstance(piece, MediaItem | SpooledItem):
                    result.items.append((length, piece))
                    piece = np.broadcast_to(info.media_id or 0, piece.tokens)
                ids = known[piece] if isinstance(piece, str) else piece
                if len(ids):
                    runs.append(ids)
                    marks.append(trained)
                    length += len(ids)
            if length > start:
                if closes and runs[-1][-1] != info.eos_id:
                    runs.append(end)
                    length += 1
                result.ends.append(length)
        result.tokens = np.concatenate(runs, dtype=self.dtype, casting="unsafe")
        if self._kind is not DatasetKind.TEXT:
            result.trained = np.repeat(marks, list(map(len, runs)))
            result.chat[TRAINED] = int(result.trained.sum())
        return result

    def _pieces(self, segment: Segment) -> list[_Piece]:
        if isinstance(segment, Untrained):
            segment = segment.content
        if isinstance(segment, str):
            return [segment]
        if isinstance(segment, Media):
            return self._media_pieces(segment)
        info = self._tokenizer.info
        if len(outside := segment[(segment < 0) | (segment >= info.vocab_size)]):
            raise BrokenRecord(
                f"token id {outside[0]} is outside the vocabulary of {info.name}, which has {info.vocab_size} ids"
            )
        return [segment]

    def _media_pieces(self, media: Media) -> list[_Piece]:
        from k3train.data.prepare.images import preprocess

        special = self._tokenizer.special
        if missing := [name for name in (MEDIA_BEGIN, MEDIA_CONTENT, MEDIA_END, MEDIA_PAD) if name not in special]:
            raise BrokenRecord(
                f"a picture needs the token {missing[0]}, which {self._tokenizer.info.name} lacks; see --no-images"
            )
        begin, content, end = (self._specials[special[name]] for name in (MEDIA_BEGIN, MEDIA_CONTENT, MEDIA_END))
        spool = Spool() if media.is_clip else None
        pieces: list[_Piece] = []
        for group in preprocess(media, self._max_patches):
            width, height = group.size
            label = f"{'video' if media.is_clip else 'image'} {width}x{height}"
            pieces += [group.timestamp, begin, label, content, spool.keep(group.item) if spool else group.item, end]
        return pieces


def _is_blank(segment: Segment) -> bool:
    content = segment.content if isinstance(segment, Untrained) else segment
    if isinstance(content, Media):
        return False
    return not len(content) or (isinstance(content, str) and content.isspace())
