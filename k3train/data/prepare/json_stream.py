"""The records of a JSON file that is not one to a line: an array of them, or objects laid out over many lines."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import IO

from k3train.data.prepare.messages import lists_messages
from k3train.data.prepare.records import MAX_RECORD_BYTES

HEAD = 1 << 16
_BETWEEN = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(strict=False)
_OPENING = re.compile(r"\s*(\{[ \t]*\n|\[\s*(?=\{|\[\s*\{))")
_FIRST_KEY = re.compile(r'\{\s*"(role|from|content|value)"')


class BrokenJson(Exception):
    """Its arguments are the line and the fault. Nothing after it can be read."""


def layout(head: str) -> str:
    """``array``, ``values`` or ``lines``, by a file's beginning. A list of messages is one record, and no array."""
    if not (match := _OPENING.match(head)):
        return "lines"
    if not match[1].startswith("["):
        return "values"
    try:
        messages = lists_messages([_DECODER.raw_decode(head, match.end())[0]])
    except (ValueError, RecursionError):
        messages = bool(_FIRST_KEY.match(head, match.end()))
    return "array" if not messages else "values" if "\n" in match[1] else "lines"


def values(stream: IO[str], *, array: bool) -> Iterator[tuple[int, str]]:
    """The first line and the text of each."""
    text = ""
    line = 1
    ended = False
    inside = False
    counted = at = 0
    while True:
        at = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        line = line + text.count("\n", counted, at)
        counted = at
        if array and text[at : at + 1] == ("]" if inside else "["):
            at = at + 1
            inside = not inside
            continue
        if ended and at == len(text):
            if inside:
                raise BrokenJson(line, "the array is never closed; is the file cut short?")
            return
        try:
            end = _DECODER.raw_decode(text, at)[1]
        except json.JSONDecodeError as error:
            # The fault may be only that the rest has not been read yet.
            if ended or len(text) - at > MAX_RECORD_BYTES:
                reason = f"{error.msg} (column {error.colno})" if ended else f"{error.msg}, or a record is too large"
                raise BrokenJson(line + text.count("\n", at, error.pos), f"not valid JSON: {reason}") from None
            more = stream.read(max(HEAD, min(len(text) - at, MAX_RECORD_BYTES + 1 - (len(text) - at))))
            text = text[at:] + more
            ended = not more
            counted = 0
            at = 0
            continue
        except (RecursionError, ValueError):
            raise BrokenJson(line, "not usable JSON: it is nested too deeply, or has an endless number") from None
        yield line, text[at:end]
        at = end
