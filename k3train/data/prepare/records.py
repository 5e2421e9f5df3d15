"""The values that pass from a file's reader to the encoder, and the parsing of a record's JSON."""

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

MAX_RECORD_BYTES = 64 << 20
MAX_IMAGE_BYTES = 256 << 20
MAX_PIXELS = 1 << 27
TOO_LONG = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB"
_SURROGATE = re.compile("[\ud800-\udfff]")
_LONG_NUMBER = re.compile(r"\d{19}")


class BrokenRecord(Exception):
    """One record that cannot be used. The rest of its file can."""


class LeftOut(Exception):
    """A sound record that is not to be trained on. The message completes "records that ..."."""


@dataclass(frozen=True, slots=True)
class Record:
    """One record of a file. It is parsed only on demand, so that one that is skipped costs little."""

    place: str  # What follows the file's name in a message: a line, a row or a member.
    size: int
    parse: Callable[[], Any]
    may_name_pictures: bool = False
    may_name_video: bool = False


class Cells(dict[str, str | None]):
    """A row of a CSV file, in which a number or a list can only be given as text."""


def refuse(reason: str) -> NoReturn:
    """The `parse` of a record that is known to be broken."""
    raise BrokenRecord(reason)


@dataclass(frozen=True)
class Frame:
    name: str
    read: Callable[[], bytes]


@dataclass(frozen=True)
class VideoFile:
    name: str
    open: Callable[[], IO[bytes]]


@dataclass(frozen=True)
class Media:
    """A picture, a clip given as its frames, or a video file. With none, it is a placeholder for one of those."""

    frames: list[Frame]
    is_clip: bool
    video: VideoFile | None = None

    @property
    def is_placeholder(self) -> bool:
        return not self.frames and self.video is None


@dataclass(frozen=True)
class Untrained:
    """Text or token ids that the model reads, and that the loss leaves out."""

    content: str | np.ndarray


# An array holds ids that are tokens already.
Segment = str | np.ndarray | Media | Untrained


@dataclass(frozen=True)
class Fields:
    """How to read the records of one file."""

    text: str
    images: bool
    folder: StoragePath  # Relative paths of pictures start here.
    members: dict[str, bytes] | None = None  # Or they name members of the same sample of a tar shard.
    ignored: tuple[str, ...] = ()


def shown(value: Any) -> str:
    """The beginning of a value, for a message."""
    return json.dumps(value, default=str, ensure_ascii=False)[:50]


def parse_json(line: str | bytes, *, exact: bool = True) -> Any:
    """Parses one JSON value. Unless it is `exact`, which is slower, a whole number beyond 64 bits is rounded."""
    text = line.decode("utf-8-sig", "surrogateescape") if isinstance(line, bytes) else line
    try:
        if not (exact and _LONG_NUMBER.search(text)):
            return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    # Python writes NaN, and web text has half surrogate pairs. The strict parser takes neither.
    text = text.lstrip("\ufeff")
    check_encoding(text)
    try:
        return _mended(json.loads(text, strict=False))
    except json.JSONDecodeError as error:
        hint = ". JSON Lines has one whole object on each line" if text.strip() in ("[", "{") else ""
        raise BrokenRecord(f"not valid JSON: {error.msg} (column {error.colno}){hint}") from None
    except (RecursionError, ValueError):
        raise BrokenRecord("not usable JSON: it is nested too deeply, or has an endless number") from None


def unpacked(value: Any, what: str) -> Any:
    """The list or object that a cell holds as text: as JSON, or in Python's notation, as pandas writes it."""
    if not isinstance(value, str | bytes):
        return value
    if not value.strip():
        return None
    try:
        return parse_json(value)
    except BrokenRecord as error:
        fault = BrokenRecord(f"{what} is text, but {error}")
    try:
        literal = _python_literal(value) if isinstance(value, str) else None
        json.dumps(literal, ensure_ascii=False).encode()
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise fault from None
    if not isinstance(literal, list | dict):
        raise fault
    return literal


def _python_literal(text: str) -> Any:
    """Parses Python's notation, also with the line breaks that NumPy prints between objects in place of commas."""
    return ast.literal_eval(re.sub(r"\}\s*\n\s*\{", "}, {", text.strip()))


def as_list(value: Any) -> list[Any]:
    """A list as it is, and one value as a list of one."""
    if isinstance(value, list):
        return value
    return [value] if value else []


def check_encoding(text: str) -> None:
    """Refuses text that was decoded with undecodable bytes kept as surrogates."""
    if not text.isascii() and (bad := _SURROGATE.search(text)):
        raise BrokenRecord(f"byte 0x{ord(bad[0]) & 0xFF:02x} is not UTF-8. Convert the file, for instance with iconv")


def _mended(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mended(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_mended(item) for item in value]
    return _SURROGATE.sub("\ufffd", value) if isinstance(value, str) else value
