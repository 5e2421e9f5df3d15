"""Reads WebDataset tar shards, in which neighbouring members whose names agree up to the first dot are one sample."""

from __future__ import annotations

import io
import itertools
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

from k3train.data.prepare import dialects
from k3train.data.prepare.compression import COMPRESSED_NAME, READ_ERRORS, decoded, decompressed
from k3train.data.prepare.documents import Document, read_document
from k3train.data.prepare.media import PICTURE_NAME, VIDEO_NAME
from k3train.data.prepare.messages import lists_messages
from k3train.data.prepare.reading import FileReading
from k3train.data.prepare.records import (
    MAX_IMAGE_BYTES,
    MAX_RECORD_BYTES,
    BrokenRecord,
    Fields,
    Record,
    check_encoding,
    parse_json,
    refuse,
)
from k3train.data.prepare.tracking import TrackedObject
from k3train.errors import InputError, some

_TOO_LARGE = f"the sample is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB"
_HEADER_TYPES = (
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
)


@dataclass(frozen=True)
class Sample:
    members: dict[str, bytes]  # Unpacked, by their names without a folder or an ending of compression.


def _ending(name: str) -> str:
    return COMPRESSED_NAME.sub("", name).rpartition(".")[2].lower()


def _key(member: tarfile.TarInfo) -> str:
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def tar_records(stream: IO[bytes], reading: FileReading) -> Iterator[Record]:
    with tarfile.open(fileobj=decompressed(stream), mode="r|", tarinfo=_StrictMember) as archive:
        files = (m for m in iter(archive.next, None) if m.isfile() and not m.name.rpartition("/")[2].startswith("."))
        for name, group in itertools.groupby(files, _key):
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
            if endings.count("txt") > 1 or endings.count("json") > 1 or any(".jsonl" in m.lower() for m in members):
                raise InputError(
                    f"{reading.file.location} is not a WebDataset shard: {some(members, 3)} cannot be one sample. "
                    "Unpack it, and prepare the folder."
                )
            parse = partial(refuse, _TOO_LARGE) if size > MAX_IMAGE_BYTES else partial(_unpacked, members)
            yield Record(place, size, parse, True, any(map(VIDEO_NAME.search, members)))
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.


def _unpacked(members: dict[str, bytes]) -> Sample:
    unpacked = {}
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
        unpacked[COMPRESSED_NAME.sub("", name)] = data
    return Sample(unpacked)


def _text_of(data: bytes) -> str:
    try:
        text = decoded(io.BufferedReader(io.BytesIO(data))).read()
    except UnicodeError as error:
        raise BrokenRecord(f"a member is not valid text: {error}") from None
    check_encoding(text)
    return text


def read_sample(sample: Sample, fields: Fields) -> Document:
    """Reads a sample as one record, with its ``.json`` as the fields and its ``.txt`` as the text."""
    by_ending = {_ending(name): data for name, data in sample.members.items()}
    # Numbers in names order by value: 2.jpg comes before 10.jpg.
    names = sorted(sample.members, key=lambda name: re.sub(r"\d+", lambda match: match[0].zfill(12), name))
    pictures = list(filter(PICTURE_NAME.search, names))
    clips = list(filter(VIDEO_NAME.search, names))
    read = {*pictures, *clips, *(name for name in names if _ending(name) in ("txt", "json"))}
    values = parse_json(_text_of(by_ending["json"])) if "json" in by_ending else {}
    if not isinstance(values, dict):
        values = {fields.text: values} if lists_messages(values) else {"json": values}
    if "txt" in by_ending:
        values[fields.text] = _text_of(by_ending["txt"]).strip("\n")
    elif "caption" in values and fields.text not in values:
        values[fields.text] = values.pop("caption")
    record = TrackedObject(values)
    is_pair = record.first_filled(*dialects.PROMPT_FIELDS) and record.first_filled(*dialects.REPLY_FIELDS)
    has_text = any(map(record.key, (fields.text, fields.text.partition(".")[0], "texts", "content")))
    if not (has_text or is_pair or record.first_filled(*dialects.MESSAGE_FIELDS)):
        if not (pictures or clips):
            raise BrokenRecord(f"the sample has neither text nor a picture, only {', '.join(names)}")
        values[fields.text] = ""
    if not any(map(record.key, (*dialects.PICTURE_FIELDS, *dialects.CLIP_FIELDS))):
        values |= {"images": pictures, "videos": clips}
    document = read_document(values, replace(fields, members=sample.members))
    others = {name[name.index(".") :] for name in names if name not in read and "." in name}
    return Document(document.content, {*document.unread, *others.difference(fields.ignored)})


class _StrictMember(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Any:
        """`tarfile` reads a long name or an extended header into memory, whatever its size."""
        member = super().frombuf(buf, encoding, errors)
        if member.type in _HEADER_TYPES and member.size > MAX_RECORD_BYTES:
            raise tarfile.ReadError(f"a header is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB")
        return member

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        """`tarfile` takes a cut or damaged header for the end of the archive."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if "end of file" in str(error):
                raise
            raise tarfile.ReadError(str(error)) from None
