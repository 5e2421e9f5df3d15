"""Reads a record that is not a conversation: its text or token ids, and where its images and videos go."""

from __future__ import annotations

import re
from typing import Any

from k3train.data.prepare.parsing.dialects import IMAGE_FIELDS, VIDEO_FIELDS, PartKind
from k3train.data.prepare.parsing.masks import mask_of, masked_ids
from k3train.data.prepare.parsing.media import ListedMedia, is_placeholder, media_of
from k3train.data.prepare.parsing.parts import kind_of, media_in, text_in
from k3train.data.prepare.parsing.tracking import TrackedObject, as_text, is_empty
from k3train.data.prepare.records import BrokenRecord, ParseOptions, Segment, Untrained, excerpt, parse_if_text
from k3train.errors import did_you_mean

# A list of two or more token ids, as a CSV cell spells it.
_IDS_AS_TEXT = re.compile(r"\[\d+(?:, ?\d+)+\]")


def read_segments(record: TrackedObject, fields: ParseOptions) -> list[Segment]:
    """Returns the record's texts, token ids and media, in order. docs/data.md lists the forms."""
    name = fields.text
    if name == "text" and is_empty(record.peek(name)):
        if isinstance(record.peek("texts"), list):
            return _read_interleaved(record, fields)
        if isinstance(record.peek("content"), list):
            name = "content"
    body = as_text(record.get(name))
    if record.has_only_text and name != "text" and _IDS_AS_TEXT.fullmatch(body or ""):
        body = parse_if_text(body, name)
    if isinstance(body, list):
        if body and all(type(item) is int for item in body):
            outer, dot, _ = name.partition(".")
            return masked_ids(body, (record.inner(outer) if dot else None) or record)
        return _place_media(
            [piece for part in body for piece in _read_part(part, record, name, fields)], record, fields
        )
    if body is None and not _has_null(record, name):
        raise _no_field(record, name)
    if not isinstance(body, str | None):
        raise BrokenRecord(f"the field {name!r} must hold text, not {excerpt(body)}")
    return _place_media([body or ""], record, fields)


def _has_null(record: TrackedObject, name: str) -> bool:
    """Returns whether a name, which may be dotted, ends at a field that is null or passes through one."""
    outer, _, rest = name.partition(".")
    if record.key(name):
        return True
    if record.key(outer) is None:
        return False
    inner = record.inner(outer)
    return _has_null(inner, rest) if inner else record.peek(outer) is None


def _no_field(record: TrackedObject, name: str) -> BrokenRecord:
    names = [str(key) for key in record.values]
    return BrokenRecord(
        f"no field {name!r}; the record has {', '.join(names[:12]) or 'no fields'}."
        f"{did_you_mean(name, names)} Choose the field of its text or its messages with --text-field"
    )


def _read_interleaved(record: TrackedObject, fields: ParseOptions) -> list[Segment]:
    """Reads ``texts`` and ``images``: two lists of one length, with null in one where the other has an entry."""
    texts = record.get("texts")
    images = record.get("images")
    if images is None or not fields.images:
        images = [None] * len(texts)
    if not isinstance(images, list) or len(images) != len(texts) or not all(isinstance(t, str | None) for t in texts):
        raise BrokenRecord(
            "'texts' and 'images' must be lists of one length, of texts and of paths, with null for gaps"
        )
    pairs = [
        (None if image is None else media_of(image, fields), text) for image, text in zip(images, texts, strict=True)
    ]
    return [segment for pair in pairs for segment in pair if segment is not None]


def _read_part(given: Any, record: TrackedObject, name: str, fields: ParseOptions) -> list[Segment]:
    """Reads one entry of a list of parts, which is in the record's field `name`."""
    if isinstance(given, str):
        return [given]
    if isinstance(given, dict):
        part = record.child(given, name)
        kind = kind_of(part)
        if kind in (PartKind.IMAGE, PartKind.VIDEO):
            return [*media_in(part, kind, fields)]
        if kind is PartKind.TEXT:
            text = text_in(part)
            mask = mask_of(part)
            if mask is None:
                return [text]
            # An `Untrained` segment, even an empty one, marks the document as one with a loss mask.
            return [Untrained(""), text] if mask else [Untrained(text)]
    raise BrokenRecord(f"a part must have 'text', 'image' or 'video'; got {excerpt(given)}")


def _place_media(content: list[Segment], record: TrackedObject, fields: ParseOptions) -> list[Segment]:
    """Puts the record's images and videos at the content's placeholders. With no placeholder, they come first."""
    if not (any(map(record.key, (*IMAGE_FIELDS, *VIDEO_FIELDS))) or any(map(is_placeholder, content))):
        return content
    listed = ListedMedia(record, fields, [part for part in content if isinstance(part, str)])
    content = listed.with_placeholders(content)
    placeholders = sum(map(is_placeholder, content))
    if not placeholders:
        return [*listed.unplaced, *content]
    if placeholders != listed.count:
        raise BrokenRecord(f"the text has {placeholders} placeholders for {listed.count} images and videos")
    return listed.filled(content)
