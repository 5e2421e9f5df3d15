"""The types that pass from the file readers to the encoder, and the parsing of JSON in records and their fields."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, NoReturn

import numpy as np
import orjson

from k3train.storage import StoragePath
from k3train.text import SURROGATE, replace_surrogates

MAX_RECORD_BYTES = 64 << 20
MAX_IMAGE_BYTES = 256 << 20
MAX_PIXELS = 1 << 27
TOO_LONG = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB"
# An integer that does not fit into 64 bits has at least 19 digits.
_LONG_NUMBER = re.compile(r"\d{19}")


class BrokenRecord(Exception):
    """One record that cannot be used. The rest of its file can."""


class LeftOut(Exception):
    """A valid record that is not to be trained on. The message completes "records that ..."."""


@dataclass(frozen=True, slots=True)
class Record:
    """One record of a file. It is parsed only on demand, so that one that is skipped costs little."""

    place: str  # What follows the file's name in an error: a line, a row or a sample.
    size: int  # In bytes, roughly.
    parse: Callable[[], Any]
    # Guesses by which records that are slow to encode get smaller batches.
    may_name_images: bool = False
    may_name_video: bool = False


class Cells(dict[str, str | None]):
    """A row of a CSV file, in which a number or a list can only be given as text."""


def refuse(reason: str) -> NoReturn:
    """Raises `BrokenRecord`. It serves as the `parse` of a record that is known to be broken."""
    raise BrokenRecord(reason)


@dataclass(frozen=True)
class Frame:
    """An encoded image, alone or as a frame of a video. It is read only on demand."""

    name: str
    read: Callable[[], bytes]


@dataclass(frozen=True)
class VideoFile:
    """An encoded video. It is opened only on demand."""

    name: str
    open: Callable[[], IO[bytes]]


@dataclass(frozen=True)
class Media:
    """An image, a video given as its frames, or a video file. With neither frames nor file, it is a placeholder."""

    frames: list[Frame]
    is_video: bool
    file: VideoFile | None = None

    @property
    def is_placeholder(self) -> bool:
        return not self.frames and self.file is None


@dataclass(frozen=True)
class Untrained:
    """Text or token ids that the model reads, and that the loss leaves out."""

    content: str | np.ndarray


# One piece of a plain document. An array holds token ids.
Segment = str | np.ndarray | Media | Untrained


@dataclass(frozen=True)
class ParseOptions:
    """The options for parsing the records of one file."""

    text: str  # The name of the field with the text, the token ids or the messages.
    images: bool  # Whether images and videos are read.
    folder: StoragePath  # Relative paths of images start here.
    members: dict[str, bytes] | None = None  # Or they name members of the same sample of a tar shard.
    ignored: tuple[str, ...] = ()  # The fields to treat as absent.


def excerpt(value: Any) -> str:
    """Returns the beginning of a value as JSON, for an error message."""
    return json.dumps(value, default=str, ensure_ascii=False)[:50]


def parse_json(line: str | bytes, *, exact: bool = True) -> Any:
    """Parses one JSON value, leniently. Unless it is `exact`, which is slower, an integer beyond 64 bits is rounded."""
    text = line.decode("utf-8-sig", "surrogateescape") if isinstance(line, bytes) else line
    try:
        if not (exact and _LONG_NUMBER.search(text)):
            return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    # Python writes NaN, and web text has lone surrogates. orjson takes neither, so the standard parser gets a try.
    text = text.lstrip("\ufeff")
    check_encoding(text)
    try:
        return _without_surrogates(json.loads(text, strict=False))
    except json.JSONDecodeError as error:
        hint = ". JSON Lines has one whole object on each line" if text.strip() in ("[", "{") else ""
        raise BrokenRecord(f"not valid JSON: {error.msg} (column {error.colno}){hint}") from None
    except (RecursionError, ValueError):
        raise BrokenRecord("not usable JSON: it is nested too deeply, or has an endless number") from None


def parse_if_text(value: Any, what: str) -> Any:
    """Parses a list or an object that a field holds as text: as JSON, or in Python's notation, as pandas writes it.

    A value that is not text is returned as it is. `what` names the field in an error.
    """
    if not isinstance(value, str | bytes):
        return value
    if not value.strip():
        return None
    try:
        return parse_json(value)
    except BrokenRecord as error:
        not_json = BrokenRecord(f"{what} is text, but {error}")
    try:
        literal = _python_literal(value) if isinstance(value, str) else None
        json.dumps(literal, ensure_ascii=False).encode()  # Raises for what JSON cannot hold.
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise not_json from None
    if not isinstance(literal, list | dict):
        raise not_json
    return literal


def _python_literal(text: str) -> Any:
    """Parses Python's notation, also with the line breaks that NumPy prints between objects in place of commas."""
    return ast.literal_eval(re.sub(r"\}\s*\n\s*\{", "}, {", text.strip()))


def as_list(value: Any) -> list[Any]:
    """Returns a list as it is, an empty value as an empty list, and any other value as a list of one."""
    if isinstance(value, list):
        return value
    return [value] if value else []


def check_encoding(text: str) -> None:
    """Raises `BrokenRecord` for text that had bytes that are not UTF-8, which decoding has kept as surrogates."""
    bad = None if text.isascii() else SURROGATE.search(text)
    if bad:
        raise BrokenRecord(f"byte 0x{ord(bad[0]) & 0xFF:02x} is not UTF-8. Convert the file, for instance with iconv")


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_surrogates(item) for item in value]
    return replace_surrogates(value) if isinstance(value, str) else value
