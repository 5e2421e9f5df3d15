"""Streams the records of a file, with the reader for its kind. The reader for plain text is here too."""

from __future__ import annotations

import re
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO

from k3train.data.prepare.files.arrow import arrow_records, parquet_records
from k3train.data.prepare.files.compression import READ_ERRORS, decompressed
from k3train.data.prepare.files.delimited import delimited_records
from k3train.data.prepare.files.formats import check_content
from k3train.data.prepare.files.json_stream import json_records
from k3train.data.prepare.files.megatron import megatron_records
from k3train.data.prepare.files.reading import FileReading
from k3train.data.prepare.files.webdataset import tar_records
from k3train.data.prepare.parsing.documents import Document
from k3train.data.prepare.records import BrokenRecord, Record, check_encoding
from k3train.errors import InputError
from k3train.text import open_text

TEXT_DOCUMENT_CHARACTERS = 4 << 20


def read_records(reading: FileReading) -> Iterator[Record]:
    """Yields the file's records. Each parses to a JSON value, a tar shard's `Sample`, or a finished `Document`."""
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
    finally:
        reading.position = lambda: file.size


def _text_records(stream: IO[bytes], _: FileReading) -> Iterator[Record]:
    """Yields a text file as one document, or a very long one as several, cut at the ends of lines."""
    text = open_text(decompressed(stream))
    line = 1
    while body := text.read(TEXT_DOCUMENT_CHARACTERS):
        body += text.readline(TEXT_DOCUMENT_CHARACTERS)
        # If the text is going to be refused, the error should name the line of its first bad byte: a NUL, or one that
        # is not UTF-8, which decoding has kept as a surrogate.
        bad_byte = re.search("[\0\ud800-\udfff]", body)
        at = line + (body.count("\n", 0, bad_byte.start()) if bad_byte else 0)
        yield Record(f":{at}", len(body), partial(_plain_text, body))
        line += body.count("\n")


def _plain_text(body: str) -> Document:
    """Returns the document without blank lines at either end and with one last newline, however it was saved."""
    if "\0" in body:
        raise BrokenRecord("this is binary data, not text")
    check_encoding(body)
    return Document([body.strip("\n") + "\n"])


_READERS: dict[str, Callable[[IO[bytes], FileReading], Iterator[Record]]] = {
    "jsonl": json_records,
    "text": _text_records,
    "delimited": delimited_records,
    "parquet": parquet_records,
    "arrow": arrow_records,
    "tar": tar_records,
    "megatron": megatron_records,
}
