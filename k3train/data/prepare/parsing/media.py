"""Finds the images and videos that a record names, and their places in its text."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from k3train.data.prepare.parsing.dialects import IMAGE_FIELDS, VIDEO_FIELDS
from k3train.data.prepare.parsing.tracking import TrackedObject, folded
from k3train.data.prepare.records import (
    MAX_IMAGE_BYTES,
    BrokenRecord,
    Frame,
    Media,
    ParseOptions,
    VideoFile,
    as_list,
    excerpt,
    parse_if_text,
)
from k3train.storage import StoragePath, locate

IMAGE_NAME = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|ppm|avif)$", re.IGNORECASE)
VIDEO_NAME = re.compile(r"\.(mp4|m4v|mov|webm|mkv|avi|mpe?g|ogv|flv|3gp)$", re.IGNORECASE)
_IMAGE_TAGS = ("<image>", "<|kimi_image_placeholder|>")
_VIDEO_TAG = "<video>"
EMBEDDED = "(embedded)"  # The name, in errors, of an image whose bytes are in the record itself.


def may_name_video(line: str) -> bool:
    """Guesses from a record's JSON text whether it has a video, which is slow enough to get a batch to itself."""
    return '"video' in line


def has_video_column(names: Iterable[str]) -> bool:
    return any(folded(name) in VIDEO_FIELDS for name in names)


def media_of(value: Any, fields: ParseOptions, *, is_video: bool = False) -> Media:
    """Returns the image or the video file that a value names, or the video whose frames it lists.

    `is_video` says that the value stood where a video is expected. A file name's ending overrules it.
    """
    if isinstance(value, list):
        if not value:
            raise BrokenRecord("a video must have at least one frame")
        return Media([_frame(*_source(item, fields)) for item in value], is_video=True)
    name, content = _source(value, fields)
    is_still = IMAGE_NAME.search(name) and not name.lower().endswith(".gif")
    if not (VIDEO_NAME.search(name) or (is_video and not is_still)):
        return Media([_frame(name, content)], is_video=False)
    file = VideoFile(name, content.open if isinstance(content, StoragePath) else lambda: io.BytesIO(content))
    return Media([], is_video=True, file=file)


def _source(value: Any, fields: ParseOptions) -> tuple[str, bytes | StoragePath]:
    """Returns the name of the file that a value gives, and its bytes if they are at hand, or else its path."""
    if isinstance(value, dict):
        if isinstance(value.get("data"), str):
            return EMBEDDED, _decode_base64(value["data"])
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return EMBEDDED, value
    if not isinstance(value, str):
        raise BrokenRecord(f"an image must be given by its path, not by {excerpt(value)}")
    if value.startswith("data:"):
        return EMBEDDED, _decode_base64(value.partition(",")[2])
    if fields.members is not None:
        # In a tar shard, the value is the name of one of the sample's members, or that name's ending.
        matches = [data for name, data in fields.members.items() if f".{name}".endswith(f".{value}")]
        if not matches:
            raise BrokenRecord(f"the sample has no member {value}")
        return value, matches[0]
    # Any URL but one of S3 is refused.
    if re.match(r"(?!s3:)\w+://", value):
        raise BrokenRecord(f"{value[:80]} is not downloaded: give a path, or use --no-images")
    return value, media_path(value, fields.folder)


def media_path(given: str, folder: StoragePath) -> StoragePath:
    """Returns the file that a record means by the path `given`. A relative one starts at `folder`."""
    path = given.replace("\\", "/")
    return locate(path if path.startswith(("/", "s3://")) else str(folder / path.removeprefix("./")))


def _decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise BrokenRecord(f"an embedded image is not valid base64: {error}") from None


def _frame(name: str, content: bytes | StoragePath) -> Frame:
    def read() -> bytes:
        if isinstance(content, bytes):
            return content
        if content.size() > MAX_IMAGE_BYTES:
            raise BrokenRecord(f"{name} is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")
        return content.read_bytes() if content.is_file() else b""

    return Frame(name, read)


def _values(record: TrackedObject, name: str) -> list[Any]:
    """Returns the entries of one of the record's media fields, each an image or a video."""
    value = record.get(name)
    # A text that begins like a list of strings, or like an empty list, is parsed. Any other is a path.
    if isinstance(value, str) and re.match(r"""\[\s*[]["']""", value):
        value = parse_if_text(value, name)
    # A list under "video", in the singular, is the frames of one video.
    return [value] if name == "video" and value else as_list(value)


class ListedMedia:
    """The images and videos that a record lists beside its text. Each placeholder takes the next of its kind.

    A tag in the text, such as ``<image>``, is a placeholder only if the record lists something of its kind. So
    ``<video>`` beside an image is text.
    """

    def __init__(self, record: TrackedObject, fields: ParseOptions, texts: Iterable[str]) -> None:
        self._images: list[Media] = []
        self._videos: list[Media] = []
        for name in (*IMAGE_FIELDS, *VIDEO_FIELDS):
            if not fields.images:
                record.mark_read(name)
                continue
            listed = self._videos if name in VIDEO_FIELDS else self._images
            listed += [media_of(value, fields, is_video=name in VIDEO_FIELDS) for value in _values(record, name)]
        self.count = len(self.unplaced)
        self.placed = 0
        tags = []
        has_video = bool(self._videos) or any(media.is_video for media in self._images)
        if has_video:
            tags.append(_VIDEO_TAG)
        # Some datasets mark a video with the tag of an image.
        if self._images or (has_video and not any(_VIDEO_TAG in text for text in texts)):
            tags += _IMAGE_TAGS
        self._tag = re.compile(f"({'|'.join(map(re.escape, tags))})") if tags else None

    @property
    def unplaced(self) -> list[Media]:
        """The images and videos that no placeholder has taken yet."""
        return self._images + self._videos

    def with_placeholders(self, content: Sequence[Any]) -> list[Any]:
        """Returns the content with a placeholder `Media` in place of each tag in its texts."""
        pieces: list[Any] = []
        for part in content:
            if not (self._tag and isinstance(part, str)):
                pieces.append(part)
                continue
            for index, piece in enumerate(self._tag.split(part)):
                is_tag = index % 2 == 1
                pieces.append(Media([], is_video=piece == _VIDEO_TAG) if is_tag else piece)
        return pieces

    def filled(self, content: Sequence[Any]) -> list[Any]:
        """Returns the content with the next unplaced image or video in place of each placeholder."""
        return [self._take_next(part) if is_placeholder(part) else part for part in content]

    def _take_next(self, placeholder: Media) -> Media:
        if not self.unplaced:
            raise BrokenRecord(f"there is no image for a placeholder: the record lists {self.count}")
        self.placed += 1
        if placeholder.is_video:
            return (self._videos or self._images).pop(0)
        return (self._images or self._videos).pop(0)


def is_placeholder(part: Any) -> bool:
    return isinstance(part, Media) and part.is_placeholder
