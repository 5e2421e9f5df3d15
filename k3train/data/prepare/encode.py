"""Turns records into tokens, a loss mask and image patches.

It runs on worker threads, which suffices because the tokenizers and Pillow release the GIL.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from k3train.data.chat.system_prompts import DEFAULT_WORDING
from k3train.data.chat.template import Conversation, RenderedChat, check_chat_tokens
from k3train.data.dataset import MediaItem
from k3train.data.prepare.files.webdataset import Sample, read_sample
from k3train.data.prepare.parsing.documents import Document, read_document
from k3train.data.prepare.records import BrokenRecord, LeftOut, Media, ParseOptions, Record, Segment, Untrained
from k3train.data.prepare.vision.spool import Spool, SpooledItem
from k3train.data.selection import LengthLimits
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

_Piece = str | np.ndarray | MediaItem | SpooledItem  # Text to tokenize, token ids, or patches.
_Marked = list[tuple[_Piece, bool]]  # A document's pieces, each with whether the loss covers it.
# Keys of `Encoded.chat`. They count trained tokens, documents in the chat format, and documents with thinking.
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


@dataclass(slots=True)
class _Run:
    """The token ids of one piece of a document."""

    ids: np.ndarray
    trained: bool
    item: MediaItem | SpooledItem | None = None  # What the ids stand in for, if they are placeholders.


@dataclass
class Encoded:
    """The tokens of some records, end to end, and what was found while they were read."""

    tokens: np.ndarray
    ends: list[int] = field(default_factory=list)  # Where each document ends in `tokens`.
    # The position of each media item's first token, and the item.
    items: list[tuple[int, MediaItem | SpooledItem]] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)  # The place and the error of each record that cannot be used.
    left_out: Counter[str] = field(default_factory=Counter)  # Valid records that give no document, by the reason.
    left_out_tokens: Counter[str] = field(default_factory=Counter)  # The tokens of those left out for their length.
    unread: set[str] = field(default_factory=set)  # The names of the fields that had no effect.
    trained: np.ndarray = field(default_factory=lambda: np.empty(0, bool))  # The loss mask. Empty for plain text.
    # Counts under TRAINED, IN_CHAT_FORMAT and THINKING, and under each option message's name, the documents with it.
    chat: Counter[str] = field(default_factory=Counter)


def parse_record(record: Record, fields: ParseOptions) -> Document:
    """Parses a record of any file format into a document.

    Raises `LeftOut` for a record that has nothing to train on, and `BrokenRecord` for one that cannot be read.
    """
    value = record.parse()
    if isinstance(value, Document):
        document = value
    elif isinstance(value, Sample):
        document = read_sample(value, fields)
    else:
        document = read_document(value, fields)
    if isinstance(document.content, list):
        if all(map(_is_blank, document.content)):
            raise LeftOut("have no text")
        if all(isinstance(segment, Untrained) for segment in document.content):
            raise LeftOut("have every token masked")
    return document


class Encoder:
    """Encodes the documents of one `kind` of dataset, and prompts for generation.

    Images are shrunk to `max_patches`. `wording` has the texts of the option messages, which are the system messages
    that declare a conversation's tools, thinking effort and the like. Documents outside `limits` are left out.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_patches: int,
        kind: DatasetKind,
        wording: dict[str, str] = DEFAULT_WORDING,
        limits: LengthLimits | None = None,
    ) -> None:
        self._limits = limits
        self._tokenizer = tokenizer
        self._max_patches = max_patches
        self._kind = kind
        self._wording = wording
        self.dtype = np.min_scalar_type(tokenizer.info.vocab_size - 1)
        self._specials = {number: np.array([number]) for number in tokenizer.special.values()}
        if kind is DatasetKind.CHAT:
            check_chat_tokens(tokenizer)

    def __call__(self, records: Sequence[Record], fields: ParseOptions) -> Encoded:
        """Encodes a batch of records. Those that are broken or left out are noted in the result."""
        result = Encoded(np.empty(0, self.dtype))
        documents = []
        chat_counts = []
        for record in records:
            try:
                document = parse_record(record, fields)
                counts: Counter[str] = Counter()
                documents.append(self._document_pieces(document, counts))
                chat_counts.append(counts)
                result.unread.update(document.unread)
            except LeftOut as reason:
                result.left_out[str(reason)] += 1
            except BrokenRecord as error:
                result.broken.append(f"{record.place}: {error}")
        selected = []
        tokenized = self._tokenize(documents, add_eos=self._kind is DatasetKind.TEXT)
        for runs, counts in zip(tokenized, chat_counts, strict=True):
            length = sum(len(run.ids) for run in runs) if self._limits else 0
            if self._limits and (reason_against := self._limits.reason_against(length)):
                result.left_out[reason_against] += 1
                result.left_out_tokens[reason_against] += length
            else:
                selected.append(runs)
                result.chat.update(counts)
        return self._join(selected, result)

    def prompt(self, conversation: Conversation) -> Encoded:
        """Encodes a conversation up to where the generation of the next reply starts."""
        result = Encoded(np.empty(0, self.dtype))
        return self._join(
            self._tokenize([self._chat_pieces(conversation, result.chat, prompt=True)], add_eos=False), result
        )

    def text(self, segments: Sequence[Segment]) -> Encoded:
        """Encodes the beginning of a plain document."""
        return self._join(
            self._tokenize([self._plain_pieces(segments)], add_eos=False), Encoded(np.empty(0, self.dtype))
        )

    def _document_pieces(self, document: Document, counts: Counter[str]) -> _Marked:
        """Splits a document into pieces, and refuses one of another kind. `counts` is its part of `Encoded.chat`."""
        kind = DatasetKind.of(document)
        is_fully_trained = kind is DatasetKind.TEXT and self._kind is DatasetKind.MASKED
        if kind is not self._kind and not is_fully_trained:
            raise BrokenRecord(
                f"this is {kind.value}, but the dataset began with {self._kind.value}. "
                "Prepare the two kinds apart, and mix them in data.sources"
            )
        if isinstance(document.content, Conversation):
            return self._chat_pieces(document.content, counts, prompt=False)
        marked = self._plain_pieces(document.content)
        if self._kind is DatasetKind.MASKED:
            if any(isinstance(piece, str) for piece, _ in marked):
                # A document of text gets an end id, trained on if its last piece is. One of token ids gets none.
                _, ends_trained = marked[-1]
                marked.append((np.array([self._tokenizer.info.eos_id]), ends_trained))
            else:
                counts.update(self._detect_chat_format(marked))
        return marked

    def _plain_pieces(self, segments: Sequence[Segment]) -> _Marked:
        return [
            (piece, not isinstance(segment, Untrained))
            for segment in segments
            for piece in self._segment_pieces(segment)
        ]

    def _detect_chat_format(self, marked: _Marked) -> Iterator[str]:
        """Yields IN_CHAT_FORMAT if a document of token ids is in K3's chat format, and THINKING if it thinks."""
        special = self._tokenizer.special
        ids = np.concatenate([piece for piece, _ in marked if isinstance(piece, np.ndarray)])
        if {OPEN, SEPARATOR, END_OF_MESSAGE} <= special.keys() and special[END_OF_MESSAGE] in ids:
            yield IN_CHAT_FORMAT
            think = np.array([special[OPEN], *self._tokenizer.encode(["think"])[0], special[SEPARATOR]], ids.dtype)
            # `think` is the tag that opens the thinking. NumPy cannot search for a run of ids, but bytes can.
            if think.tobytes() in ids.tobytes():
                yield THINKING

    def _chat_pieces(self, conversation: Conversation, counts: Counter[str], *, prompt: bool) -> _Marked:
        """Renders a conversation into pieces, and counts it in `counts`."""
        rendered = RenderedChat(conversation, self._tokenizer.special, self._wording, prompt=prompt)
        marked: _Marked = []
        for part, trained in rendered.pieces:
            if isinstance(part, Media):
                marked += [(piece, trained) for piece in self._segment_pieces(part)]
            else:
                marked.append((part if isinstance(part, str) else self._specials[part], trained))
        counts.update([IN_CHAT_FORMAT, *rendered.options])
        if conversation.thinks:
            counts[THINKING] += 1
        return marked

    def _tokenize(self, documents: Sequence[_Marked], *, add_eos: bool) -> Iterator[list[_Run]]:
        """Yields each document's runs of ids. With `add_eos`, each is made to end in the end id."""
        info = self._tokenizer.info
        # Tags and attributes recur thousands of times, so each distinct text is tokenized once.
        texts = list(dict.fromkeys(piece for pieces in documents for piece, _ in pieces if isinstance(piece, str)))
        ids_by_text = dict(zip(texts, self._tokenizer.encode(texts), strict=True))
        end = _Run(np.array([info.eos_id]), True)
        for pieces in documents:
            runs = []
            for piece, trained in pieces:
                if isinstance(piece, MediaItem | SpooledItem):
                    # The item takes up a run of placeholder ids, which its embeddings will replace.
                    runs.append(_Run(np.broadcast_to(info.media_id or 0, piece.tokens), trained, piece))
                elif len(ids := ids_by_text[piece] if isinstance(piece, str) else piece):
                    runs.append(_Run(ids, trained))
            if runs and add_eos and runs[-1].ids[-1] != info.eos_id:
                runs.append(end)
            yield runs

    def _join(self, documents: Iterable[list[_Run]], result: Encoded) -> Encoded:
        """Puts the documents end to end into `result`."""
        runs = [_Run(result.tokens, False)]
        length = 0
        for document in filter(None, documents):
            for run in document:
                if run.item is not None:
                    result.items.append((length, run.item))
                length += len(run.ids)
            runs += document
            result.ends.append(length)
        result.tokens = np.concatenate([run.ids for run in runs], dtype=self.dtype, casting="unsafe")
        if self._kind is not DatasetKind.TEXT:
            result.trained = np.repeat([run.trained for run in runs], [len(run.ids) for run in runs])
            result.chat[TRAINED] = int(result.trained.sum())
        return result

    def _segment_pieces(self, segment: Segment) -> list[_Piece]:
        """Returns the pieces of one segment, and refuses token ids outside the vocabulary."""
        if isinstance(segment, Untrained):
            segment = segment.content
        if isinstance(segment, str):
            return [segment]
        if isinstance(segment, Media):
            return self._media_pieces(segment)
        info = self._tokenizer.info
        outside = segment[(segment < 0) | (segment >= info.vocab_size)]
        if len(outside):
            raise BrokenRecord(
                f"token id {outside[0]} is outside the vocabulary of {info.name}, which has {info.vocab_size} ids"
            )
        return [segment]

    def _media_pieces(self, media: Media) -> list[_Piece]:
        """Returns the patches of an image or a video, between the tokens that K3 puts around them."""
        from k3train.data.prepare.vision.images import preprocess

        special = self._tokenizer.special
        if missing := [name for name in (MEDIA_BEGIN, MEDIA_CONTENT, MEDIA_END, MEDIA_PAD) if name not in special]:
            raise BrokenRecord(
                f"an image needs the token {missing[0]}, which {self._tokenizer.info.name} lacks; see --no-images"
            )
        begin = self._specials[special[MEDIA_BEGIN]]
        content = self._specials[special[MEDIA_CONTENT]]
        end = self._specials[special[MEDIA_END]]
        spool = Spool() if media.is_video else None
        pieces: list[_Piece] = []
        for group in preprocess(media, self._max_patches):
            width, height = group.size
            label = f"{'video' if media.is_video else 'image'} {width}x{height}"
            pieces += [group.timestamp, begin, label, content, spool.keep(group.item) if spool else group.item, end]
        return pieces


def _is_blank(segment: Segment) -> bool:
    content = segment.content if isinstance(segment, Untrained) else segment
    if isinstance(content, Media):
        return False
    return not len(content) or (isinstance(content, str) and content.isspace())
