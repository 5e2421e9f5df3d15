"""Reads WebDataset tar shards. Consecutive members whose names agree up to the first dot are one sample."""

from __future__ import annotations

import io
import itertools
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

from k3train.data.prepare.files.compression import COMPRESSED_NAME, READ_ERRORS, decompressed
from k3train.data.prepare.files.reading import FileReading
from k3train.data.prepare.parsing import dialects
from k3train.data.prepare.parsing.documents import Document, has_prompt_and_reply, read_document
from k3train.data.prepare.parsing.media import IMAGE_NAME, VIDEO_NAME
from k3train.data.prepare.parsing.messages import lists_messages
from k3train.data.prepare.parsing.tracking import TrackedObject
from k3train.data.prepare.records import (
    MAX_IMAGE_BYTES,
    MAX_RECORD_BYTES,
    BrokenRecord,
    ParseOptions,
    Record,
    check_encoding,
    parse_json,
    refuse,
)
from k3train.errors import InputError, some
from k3train.text import open_text

_TOO_LARGE = f"the sample is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB"
# The kinds of tar member that hold a long name or an extended header for other members, and not a file.
_HEADER_TYPES = (
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
)


@dataclass(frozen=True)
class Sample:
    """The files of one record of a tar shard."""

    members: dict[str, bytes]  # Decompressed, by their names without the folder and any compression ending.


def _ending(name: str) -> str:
    return COMPRESSED_NAME.sub("", name).rpartition(".")[2].lower()


def _sample_name(member: tarfile.TarInfo) -> str:
    """Returns the name of the sample that a member belongs to."""
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def tar_records(stream: IO[bytes], reading: FileReading) -> Iterator[Record]:
    """Yields a record for each sample. Hidden files are ignored."""
    with tarfile.open(fileobj=decompressed(stream), mode="r|", tarinfo=_StrictMember) as archive:
        files = (m for m in iter(archive.next, None) if m.isfile() and not m.name.rpartition("/")[2].startswith("."))
        for name, group in itertools.groupby(files, _sample_name):
            place = f", sample {name}"
            members = {}
            size = 0
            for member in group:
                size += member.size
                if size > MAX_IMAGE_BYTES:
                    reading.check_may_skip(place, _TOO_LARGE)
                elif content := archive.extractfile(member):
                    members[member.name.rpartition("/")[2]] = content.read()
            endings = list(map(_ending, members))
            has_several_texts = endings.count("txt") > 1 or endings.count("json") > 1
            if has_several_texts or any(".jsonl" in member_name.lower() for member_name in members):
                raise InputError(
                    f"{reading.file.location} is not a WebDataset shard: {some(members, 3)} cannot be one sample. "
                    "Unpack it, and prepare the folder."
                )
            parse = partial(refuse, _TOO_LARGE) if size > MAX_IMAGE_BYTES else partial(_decompress_members, members)
            has_video = any(map(VIDEO_NAME.search, members))
            yield Record(place, size, parse, may_name_images=True, may_name_video=has_video)
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.


def _decompress_members(members: dict[str, bytes]) -> Sample:
    """Decompresses a sample's members, up to the size limit for all of them together."""
    contents = {}
    room = MAX_IMAGE_BYTES
    for name, data in members.items():
        if COMPRESSED_NAME.search(name):
            try:
                data = decompressed(io.BytesIO(data)).read(room + 1)
            except READ_ERRORS as error:
                raise BrokenRecord(f"{name} cannot be unpacked: {error}") from None
        room -= len(data)
        if room < 0:
            raise BrokenRecord(_TOO_LARGE)
        contents[COMPRESSED_NAME.sub("", name)] = data
    return Sample(contents)


def _text_of(data: bytes) -> str:
    try:
        text = open_text(io.BufferedReader(io.BytesIO(data))).read()
    except UnicodeError as error:
        raise BrokenRecord(f"a member is not valid text: {error}") from None
    check_encoding(text)
    return text


def read_sample(sample: Sample, fields: ParseOptions) -> Document:
    """Reads a sample as one record, with its ``.json`` as the fields and its ``.txt`` as the text."""
    by_ending = {_ending(name): data for name, data in sample.members.items()}
    # Numbers in names order by value: 2.jpg comes before 10.jpg.
    names = sorted(sample.members, key=lambda name: re.sub(r"\d+", lambda match: match[0].zfill(12), name))
    images = list(filter(IMAGE_NAME.search, names))
    videos = list(filter(VIDEO_NAME.search, names))
    read = {*images, *videos, *(name for name in names if _ending(name) in ("txt", "json"))}
    values = parse_json(_text_of(by_ending["json"])) if "json" in by_ending else {}
    if not isinstance(values, dict):
        values = {fields.text: values} if lists_messages(values) else {"json": values}
    if "txt" in by_ending:
        values[fields.text] = _text_of(by_ending["txt"]).strip("\n")
    elif "caption" in values and fields.text not in values:
        values[fields.text] = values.pop("caption")
    record = TrackedObject(values)
    has_text = any(map(record.key, (fields.text, fields.text.partition(".")[0], "texts", "content")))
    if not (has_text or has_prompt_and_reply(record) or record.first_filled(*dialects.MESSAGE_FIELDS)):
        if not (images or videos):
            raise BrokenRecord(f"the sample has neither text nor an image, only {', '.join(names)}")
        values[fields.text] = ""
    if not any(map(record.key, (*dialects.IMAGE_FIELDS, *dialects.VIDEO_FIELDS))):
        values |= {"images": images, "videos": videos}
    document = read_document(values, replace(fields, members=sample.members))
    # The members that were not used are reported by their endings, like unread fields.
    others = {name[name.index(".") :] for name in names if name not in read and "." in name}
    return Document(document.content, {*document.unread, *others.difference(fields.ignored)})


class _StrictMember(tarfile.TarInfo):
    """A tar header that refuses two things that `tarfile` lets pass."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Any:
        """Refuses a huge long name or extended header, which `tarfile` would read into memory."""
        member = super().frombuf(buf, encoding, errors)
        if member.type in _HEADER_TYPES and member.size > MAX_RECORD_BYTES:
            raise tarfile.ReadError(f"a header is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB")
        return member

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        """Refuses a cut or damaged header, which `tarfile` would take for the end of the archive."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if "end of file" in str(error):
                raise
            raise tarfile.ReadError(str(error)) from None
