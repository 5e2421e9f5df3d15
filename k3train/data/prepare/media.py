"""Finds the pictures and clips that a record names, and their places in its text."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from k3train.data.prepare.dialects import CLIP_FIELDS, PICTURE_FIELDS
from k3train.data.prepare.records import (
    MAX_IMAGE_BYTES,
    BrokenRecord,
    Fields,
    Frame,
    Media,
    VideoFile,
    as_list,
    shown,
    unpacked,
)
from k3train.data.prepare.tracking import TrackedObject, folded
from k3train.storage import StoragePath, locate

PICTURE_NAME = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|ppm|avif)$", re.IGNORECASE)
VIDEO_NAME = re.compile(r"\.(mp4|m4v|mov|webm|mkv|avi|mpe?g|ogv|flv|3gp)$", re.IGNORECASE)
_PICTURE_TAGS = ("<image>", "<|kimi_image_placeholder|>")
_CLIP_TAG = "<video>"
_EMBEDDED = "(embedded)"


def may_name_video(line: str) -> bool:
    """A quick guess from a record's JSON, by which a record that may take long gets a worker to itself."""
    return '"video' in line


def has_clip_column(names: Iterable[str]) -> bool:
    return any(folded(name) in CLIP_FIELDS for name in names)


def media_of(value: Any, fields: Fields, *, is_clip: bool = False) -> Media:
    """The picture or video file that a value names, or the clip whose frames it lists."""
    if isinstance(value, list):
        if not value:
            raise BrokenRecord("a clip must have at least one frame")
        return Media([_frame(*_source(item, fields)) for item in value], is_clip=True)
    name, content = _source(value, fields)
    is_still = PICTURE_NAME.search(name) and not name.lower().endswith(".gif")
    if not (VIDEO_NAME.search(name) or (is_clip and not is_still)):
        return Media([_frame(name, content)], is_clip=False)
    video = VideoFile(name, content.open if isinstance(content, StoragePath) else lambda: io.BytesIO(content))
    return Media([], is_clip=True, video=video)


def _source(value: Any, fields: Fields) -> tuple[str, bytes | StoragePath]:
    """The name of one file, with its bytes or its place."""
    if isinstance(value, dict):
        if isinstance(value.get("data"), str):
            return _EMBEDDED, _decoded(value["data"])
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return _EMBEDDED, value
    if not isinstance(value, str):
        raise BrokenRecord(f"a picture must be given by its path, not by {shown(value)}")
    if value.startswith("data:"):
        return _EMBEDDED, _decoded(value.partition(",")[2])
    if fields.members is not None:
        matches = [data for name, data in fields.members.items() if f".{name}".endswith(f".{value}")]
        if not matches:
            raise BrokenRecord(f"the sample has no member {value}")
        return value, matches[0]
    if re.match(r"(?!s3:)\w+://", value):
        raise BrokenRecord(f"{value[:80]} is not downloaded: give a path, or use --no-images")
    path = value.replace("\\", "/")
    if not path.startswith(("/", "s3://")):
        path = str(fields.folder / path.removeprefix("./"))
    return value, locate(path)


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise BrokenRecord(f"an embedded picture is not valid base64: {error}") from None


def _frame(name: str, content: bytes | StoragePath) -> Frame:
    def read() -> bytes:
        if isinstance(content, bytes):
            return content
        if content.size() > MAX_IMAGE_BYTES:
            raise BrokenRecord(f"{name} is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")
        return content.read_bytes() if content.is_file() else b""

    return Frame(name, read)


def _values(record: TrackedObject, name: str) -> list[Any]:
    value = record.get(name)
    if isinstance(value, str) and re.match(r"""\[\s*[]["']""", value):
        value = unpacked(value, name)
    # A list under the singular is one clip's frames.
    return [value] if name == "video" and value else as_list(value)


class ListedMedia:
    """The pictures and clips that a record lists beside its text. Each placeholder takes the next of its kind.

    A tag is a placeholder only if the record lists something of its kind. So ``<video>`` beside a picture is text.
    """

    def __init__(self, record: TrackedObject, fields: Fields, texts: Iterable[str]) -> None:
        self._pictures: list[Media] = []
        self._clips: list[Media] = []
        for name in (*PICTURE_FIELDS, *CLIP_FIELDS):
            if not fields.images:
                record.get(name)
                continue
            listed = self._clips if name in CLIP_FIELDS else self._pictures
            listed += [media_of(value, fields, is_clip=name in CLIP_FIELDS) for value in _values(record, name)]
        self.count = len(self.left)
        self.placed = 0
        tags = []
        has_clip = bool(self._clips) or any(media.is_clip for media in self._pictures)
        if has_clip:
            tags.append(_CLIP_TAG)
        # Some datasets mark a clip with the tag of a picture.
        if self._pictures or (has_clip and not any(_CLIP_TAG in text for text in texts)):
            tags += _PICTURE_TAGS
        self._tag = re.compile(f"({'|'.join(map(re.escape, tags))})") if tags else None

    @property
    def left(self) -> list[Media]:
        return self._pictures + self._clips

    def with_placeholders(self, content: Sequence[Any]) -> list[Any]:
        """The content with a placeholder in place of each tag in its texts."""
        pieces: list[Any] = []
        for part in content:
            if not (self._tag and isinstance(part, str)):
                pieces.append(part)
                continue
            for index, piece in enumerate(self._tag.split(part)):
                pieces.append(Media([], is_clip=piece == _CLIP_TAG) if index % 2 else piece)
        return pieces

    def filled(self, content: Sequence[Any]) -> list[Any]:
        """The content with the next of the listed in place of each placeholder."""
        return [self._next(part) if is_placeholder(part) else part for part in content]

    def _next(self, placeholder: Media) -> Media:
        if not self.left:
            raise BrokenRecord(f"there is no picture for a placeholder: the record lists {self.count}")
        self.placed += 1
        if placeholder.is_clip:
            return (self._clips or self._pictures).pop(0)
        return (self._pictures or self._clips).pop(0)


def is_placeholder(part: Any) -> bool:
    return isinstance(part, Media) and part.is_placeholder
