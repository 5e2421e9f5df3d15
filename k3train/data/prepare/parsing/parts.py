"""Reads the parts of a message's content, or of a plain document: text, images, videos and thinking."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from k3train.data.prepare.parsing.dialects import (
    PART_BODIES,
    PART_TYPES,
    SOURCE_FIELDS,
    TEXT_FIELDS,
    THOUGHT_TEXT_FIELDS,
    PartKind,
)
from k3train.data.prepare.parsing.media import media_of
from k3train.data.prepare.parsing.tracking import TrackedObject, as_text
from k3train.data.prepare.records import BrokenRecord, Media, ParseOptions, excerpt

_OPENER = "<think>"
_CLOSER = "</think>"


def kind_of(part: TrackedObject) -> PartKind | None:
    """Returns what a part holds, by its type or else by its fields, or None if that is unknown."""
    given = part.get("type")
    if given is not None:
        return PART_TYPES.get(str(given).lower())
    if isinstance(part.peek("thought"), bool) and part.get("thought"):  # Gemini marks thinking this way.
        return PartKind.THINKING
    return next((kind for name, kind in PART_BODIES.items() if part.peek(name) is not None), None)


def body_of(part: TrackedObject, kind: PartKind) -> TrackedObject:
    """Returns the object inside a part that has the details, or the part itself if it has none."""
    bodies = (part.inner(name) for name, of_kind in PART_BODIES.items() if of_kind is kind)
    return next(filter(None, bodies), part)


def text_in(part: TrackedObject) -> str:
    text = as_text(part.get(*TEXT_FIELDS))
    if not isinstance(text, str):
        raise unknown_part(part)
    return text


def unknown_part(part: TrackedObject) -> BrokenRecord:
    return BrokenRecord(f"a part must be text, an image, thinking, a call or a result, not {excerpt(part.values)}")


def thought_in(value: Any, parent: TrackedObject, name: str) -> str:
    """Returns the text of thinking that is a text, a part or a list of parts. It was in `parent`'s field `name`."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list):
        return "\n\n".join(filter(None, (thought_in(item, parent, name) for item in value)))
    if not isinstance(value, dict):
        raise BrokenRecord(f"reasoning must be text, not {excerpt(value)}")
    return thought_of(parent.child(value, name))


def thought_of(part: TrackedObject) -> str:
    """Returns the text of a part that holds thinking."""
    part.mark_read("type")
    name = part.first_filled(*THOUGHT_TEXT_FIELDS, "reasoning_content")
    return "" if name is None else thought_in(part.get(name), part, name)


def media_in(part: TrackedObject, kind: PartKind, fields: ParseOptions) -> list[Media]:
    """Returns a part's image or video, a placeholder if it names none, or nothing under ``--no-images``."""
    source = part.get(*SOURCE_FIELDS)
    is_video = kind is PartKind.VIDEO
    if not fields.images:
        return []
    return [Media([], is_video) if source is None else media_of(source, fields, is_video=is_video)]


def split_thinking(text: str) -> tuple[str, str]:
    """Returns the ``<think>`` section at the start of a text, and the rest.

    The opening tag may be missing, since many servers put it into the prompt. A tag that the text only mentions stays.
    """
    thought, closer, rest = text.partition(_CLOSER)
    if text.lstrip().startswith(_OPENER):
        if not closer:
            raise BrokenRecord(f"{_OPENER} is never closed by {_CLOSER}")
        thought = thought.lstrip().removeprefix(_OPENER)
    elif not closer or _is_mention(thought, rest):
        return "", text
    return thought.strip(), rest.lstrip("\r\n")


def _is_mention(before: str, after: str) -> bool:
    """Returns whether a closing tag between these texts is in a sentence, in quotes or in code."""
    # An odd number of fences means that the tag is inside a code block.
    if _OPENER in before or before.count("```") % 2:
        return True
    if not before.strip():
        # At the very start, it is a mention if a sentence goes on after it in lower case.
        return bool(re.match(r" +[a-z]", after))
    # Elsewhere, it is one if it comes in mid-sentence, after a space, a quote, a bracket or Markdown's emphasis.
    ends_sentence = re.search(r"[\n.!?。][ \t]*\Z", before[-16:])
    return not ends_sentence and before[-1] in " \t`*_\"'“‘(["


def joined_thoughts(thoughts: Iterable[str | None]) -> str | None:
    """Joins all the thinking of a reply into one text. What is given in two ways counts once."""
    kept: dict[str, str] = {}
    for thought in filter(None, thoughts):
        if thought.lstrip().startswith(_OPENER) and thought.rstrip().endswith(_CLOSER):
            thought = split_thinking(thought)[0]
        if thought.strip():
            kept.setdefault(" ".join(thought.split()), thought)
    return "\n\n".join(kept.values()) or None
