"""Reads the records of JSON files: JSON Lines, an array of records, or objects laid out over many lines."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import IO, Literal

from k3train.data.prepare.files.compression import decompressed
from k3train.data.prepare.files.reading import FileReading
from k3train.data.prepare.parsing.media import may_name_video
from k3train.data.prepare.parsing.messages import lists_messages
from k3train.data.prepare.records import MAX_RECORD_BYTES, TOO_LONG, Record, parse_json
from k3train.errors import InputError
from k3train.text import open_text

HEAD = 1 << 16  # How many characters tell a file's layout, and the fewest that are read at a time.
# What may stand between two values.
_BETWEEN = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(strict=False)
# How a file that may not be JSON Lines begins: a brace alone on its line, or an array of objects or of lists of them.
_OPENING = re.compile(r"\s*(\{[ \t]*\n|\[\s*(?=\{|\[\s*\{))")
# An object that begins like a message. It decides if the first object is too long or too broken to be parsed.
_FIRST_KEY = re.compile(r'\{\s*"(role|from|content|value)"')


class BrokenJson(Exception):
    """A syntax error in a file that is not JSON Lines, after which no further record can be found."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"{line}: {reason}")


def json_records(stream: IO[bytes], reading: FileReading) -> Iterator[Record]:
    """Yields the records of a JSON file in any of the three layouts."""
    text = open_text(decompressed(stream))

    def record(number: int, line: str) -> Record:
        parse = partial(parse_json, line, exact=reading.exact)
        # The last two arguments guess, without parsing, whether the record names images or a video.
        return Record(f":{number}", len(line), parse, '"image' in line, may_name_video(line))

    with reading.file.location.open() as again:
        layout = _layout(open_text(decompressed(again)).read(HEAD))
    if layout != "lines":
        try:
            for number, value in _split_values(text, array=layout == "array"):
                yield record(number, value)
        except BrokenJson as error:
            raise InputError(f"{reading.file.location}:{error}") from None
        return
    for number, line in enumerate(iter(partial(text.readline, MAX_RECORD_BYTES + 1), ""), 1):
        if len(line) > MAX_RECORD_BYTES:
            yield reading.too_large(f":{number}", len(line), TOO_LONG)
            while line and not line.endswith("\n"):
                line = text.readline(MAX_RECORD_BYTES)
        elif not line.isspace():
            yield record(number, line)


def _layout(head: str) -> Literal["lines", "array", "values"]:
    """Tells from a file's beginning whether it has a record on each line, one array of them, or multi-line values.

    A list of messages is one record, and not an array of records.
    """
    match = _OPENING.match(head)
    if not match:
        return "lines"
    opening = match[1]
    if not opening.startswith("["):
        return "values"
    try:
        is_message_list = lists_messages([_DECODER.raw_decode(head, match.end())[0]])
    except (ValueError, RecursionError):
        is_message_list = bool(_FIRST_KEY.match(head, match.end()))
    if not is_message_list:
        return "array"
    return "values" if "\n" in opening else "lines"


def _split_values(stream: IO[str], *, array: bool) -> Iterator[tuple[int, str]]:
    """Yields the first line number and the text of each value of a stream, or with `array`, of each element."""
    text = ""  # A window of the stream.
    line = 1
    ended = False
    in_array = False
    at = 0  # Where the next value begins in the window.
    counted = 0  # Up to where `line` has counted the window's line breaks.
    while True:
        at = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", counted, at)
        counted = at
        if array and text[at : at + 1] == ("]" if in_array else "["):
            at += 1
            in_array = not in_array
            continue
        if ended and at == len(text):
            if in_array:
                raise BrokenJson(line, "the array is never closed; is the file cut short?")
            return
        try:
            end = _DECODER.raw_decode(text, at)[1]
        except json.JSONDecodeError as error:
            # The error may be only that the rest has not been read yet.
            if ended or len(text) - at > MAX_RECORD_BYTES:
                reason = f"{error.msg} (column {error.colno})" if ended else f"{error.msg}, or a record is too large"
                raise BrokenJson(line + text.count("\n", at, error.pos), f"not valid JSON: {reason}") from None
            # Doubling the window keeps the repeated parsing linear.
            held = len(text) - at
            more = stream.read(max(HEAD, min(held, MAX_RECORD_BYTES + 1 - held)))
            text = text[at:] + more
            ended = not more
            counted = 0
            at = 0
            continue
        except (RecursionError, ValueError):
            raise BrokenJson(line, "not usable JSON: it is nested too deeply, or has an endless number") from None
        yield line, text[at:end]
        at = end
