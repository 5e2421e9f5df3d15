"""Streams the records of a file, by the reader of its format. The readers of JSON and of text are here."""

from __future__ import annotations

import itertools
import re
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO

from k3train.data.prepare.compression import READ_ERRORS, decoded, decompressed
from k3train.data.prepare.delimited import delimited_records
from k3train.data.prepare.documents import Document
from k3train.data.prepare.formats import check_content
from k3train.data.prepare.indexed import megatron_records
from k3train.data.prepare.json_stream import HEAD, BrokenJson, layout, values
from k3train.data.prepare.media import may_name_video
from k3train.data.prepare.reading import FileReading
from k3train.data.prepare.records import MAX_RECORD_BYTES, TOO_LONG, BrokenRecord, Record, check_encoding, parse_json
from k3train.data.prepare.tables import arrow_records, parquet_records
from k3train.data.prepare.webdataset import tar_records
from k3train.errors import InputError

TEXT_DOCUMENT_CHARACTERS = 4 << 20


def read_records(reading: FileReading) -> Iterator[Record]:
    """The file's records. Each parses to a JSON value, a tar shard's `Sample`, or a finished `Document`."""
    file = reading.file
    place = ""
    try:
        if file.kind != "megatron":
            check_content(file.location)
        with file.location.open() as stream:
            reading.position = stream.tell
            for record in _READERS[file.kind](stream, reading):
                place = record.place
                yield record
    except (*READ_ERRORS, tarfile.TarError) as error:
        raise InputError(
            f"{file.location}{place}: cannot be read; is it cut short or a broken link? ({error})"
        ) from None
    except BrokenJson as error:
        raise InputError(f"{file.location}:{error.args[0]}: {error.args[1]}") from None
    finally:
        reading.position = lambda: file.size


def _json_records(stream: IO[bytes], reading: FileReading) -> Iterator[Record]:
    text = decoded(decompressed(stream))

    def record(number: int, line: str) -> Record:
        parse = partial(parse_json, line, exact=reading.exact)
        return Record(f":{number}", len(line), parse, '"image' in line, may_name_video(line))

    with reading.file.location.open() as again:
        found = layout(decoded(decompressed(again)).read(HEAD))
    if found != "lines":
        yield from itertools.starmap(record, values(text, array=found == "array"))
        return
    for number, line in enumerate(iter(partial(text.readline, MAX_RECORD_BYTES + 1), ""), 1):
        if len(line) > MAX_RECORD_BYTES:
            yield reading.too_large(f":{number}", len(line), TOO_LONG)
            while line and not line.endswith("\n"):
                line = text.readline(MAX_RECORD_BYTES)
        elif not line.isspace():
            yield record(number, line)


def _text_records(stream: IO[bytes], _: FileReading) -> Iterator[Record]:
    """A file is one document. A very long one is cut at the ends of lines."""
    text = decoded(decompressed(stream))
    line = 1
    while body := text.read(TEXT_DOCUMENT_CHARACTERS):
        body += text.readline(TEXT_DOCUMENT_CHARACTERS)
        fault = re.search("[\0\ud800-\udfff]", body)
        at = line + (body.count("\n", 0, fault.start()) if fault else 0)
        yield Record(f":{at}", len(body), partial(_plain_text, body))
        line += body.count("\n")


def _plain_text(body: str) -> Document:
    """Blank lines at either end are dropped, and the last line is ended, so that an editor's habits do not show."""
    if "\0" in body:
        raise BrokenRecord("this is binary data, not text")
    check_encoding(body)
    return Document([body.strip("\n") + "\n"])


_READERS: dict[str, Callable[[IO[bytes], FileReading], Iterator[Record]]] = {
    "jsonl": _json_records,
    "text": _text_records,
    "delimited": delimited_records,
    "parquet": parquet_records,
    "arrow": arrow_records,
    "tar": tar_records,
    "megatron": megatron_records,
}
