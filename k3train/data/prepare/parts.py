"""Reads one typed part of a message's content, or of a plain document."""

from __future__ import annotations

from typing import Any

from k3train.data.prepare.dialects import (
    PART_BODIES,
    PART_TYPES,
    SOURCE_FIELDS,
    TEXT_FIELDS,
    THOUGHT_TEXT_FIELDS,
    PartKind,
)
from k3train.data.prepare.media import media_of
from k3train.data.prepare.records import BrokenRecord, Fields, Media, shown
from k3train.data.prepare.tracking import TrackedObject, as_text


def kind_of(part: TrackedObject) -> PartKind | None:
    """What a part holds, by its type or else by its fields."""
    if (given := part.get("type")) is not None:
        return PART_TYPES.get(str(given).lower())
    if isinstance(part.peek("thought"), bool) and part.get("thought"):  # Gemini's mark on a text.
        return PartKind.THINKING
    return next((kind for name, kind in PART_BODIES.items() if part.peek(name) is not None), None)


def body_of(part: TrackedObject, kind: PartKind) -> TrackedObject:
    """The object inside a part that has the details, or the part itself."""
    bodies = (part.inner(name) for name, of_kind in PART_BODIES.items() if of_kind is kind)
    return next(filter(None, bodies), part)


def text_in(part: TrackedObject) -> str:
    text = as_text(part.get(*TEXT_FIELDS))
    if not isinstance(text, str):
        raise unknown_part(part)
    return text


def unknown_part(part: TrackedObject) -> BrokenRecord:
    return BrokenRecord(f"a part must be text, a picture, thinking, a call or a result, not {shown(part.values)}")


def thought_in(value: Any, parent: TrackedObject, name: str) -> str:
    """The text of some thinking, which may be a text, a part or a list of parts. It was found in `parent`'s `name`."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list):
        return "\n\n".join(filter(None, (thought_in(item, parent, name) for item in value)))
    if not isinstance(value, dict):
        raise BrokenRecord(f"reasoning must be text, not {shown(value)}")
    return thought_of(parent.child(value, name))


def thought_of(part: TrackedObject) -> str:
    """The text of a part that holds thinking."""
    part.get("type")
    name = part.first_filled(*THOUGHT_TEXT_FIELDS, "reasoning_content")
    return "" if name is None else thought_in(part.get(name), part, name)


def media_in(part: TrackedObject, kind: PartKind, fields: Fields) -> list[Media]:
    """The picture or clip of a part; a placeholder if it names none; nothing if pictures are not wanted."""
    source = part.get(*SOURCE_FIELDS)
    is_clip = kind is PartKind.CLIP
    if not fields.images:
        return []
    return [Media([], is_clip) if source is None else media_of(source, fields, is_clip=is_clip)]
