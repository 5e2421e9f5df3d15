"""Streams the records of each kind of file. Parsing is left to the record, so that a skipped one costs little."""

from __future__ import annotations

import io
import itertools
import os
import re
import tarfile
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

import numpy as np

from k3train.data.prepare.conversations import MESSAGE_FIELDS, OPTION_FIELDS, Document, document, lists_messages
from k3train.data.prepare.inputs import Input, megatron_pair
from k3train.data.prepare.records import (
    MAX_IMAGE_BYTES,
    MAX_RECORD_BYTES,
    BrokenRecord,
    Fields,
    Frame,
    Media,
    Segment,
    check_encoding,
    parse_json,
)
from k3train.data.prepare.streams import READ_ERRORS, decoded, decompressed
from k3train.data.prepare.values import HEAD, BrokenJson, layout, values
from k3train.errors import InputError, some
from k3train.storage import LocalLocation

TEXT_DOCUMENT_CHARACTERS = 4 << 20
SKIP_BAD_FIX = "Correct it, or pass --skip-bad to leave such records out."
_TOO_LONG = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB"
_SAMPLE_TOO_LARGE = f"the sample is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB"
_PICTURE = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|ppm|avif)$", re.IGNORECASE)
_HEADER_TYPES = (
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
)
_PARQUET_ROWS = 256
_BYTES_A_CHARACTER = 4  # At most, in UTF-8.


@dataclass(frozen=True, slots=True)
class Record:
    place: str  # What follows the file's name in a message: a line, a row or a member.
    size: int
    parse: Callable[[], Document]
    pictures: bool = False  # Whether it may name any.


def _refuse(reason: str) -> list[Segment]:
    raise BrokenRecord(reason)


class Reader:
    """A record past its size limit ends the reading there, unless `skip_bad` asks for what follows it."""

    _exact = False
    _fix = SKIP_BAD_FIX

    def __init__(self, file: Input, text_field: str, images: bool, *, skip_bad: bool = False) -> None:
        self.file = file
        self._skip_bad = skip_bad
        self._fields = Fields(text_field, images, file.location.parent)
        self._position: Callable[[], int] = lambda: 0

    def _document(self, record: Any) -> Any:
        return document(record, self._fields)

    def _columns(self, schema: Any) -> tuple[list[str], bool]:
        """Those of a table that are worth reading, if it is known, and whether they hold conversations."""
        names = schema.names
        media = ("image", "images", "video", "videos") if self._fields.images else ()
        chosen = (self._fields.text, self._fields.text.partition(".")[0], "texts", "content")
        bodies = [name for name in names if name in chosen] or [name for name in names if name in MESSAGE_FIELDS]
        chat = any(
            name in MESSAGE_FIELDS or re.search(r"\b(role|from):", str(schema.field(name).type)) for name in bodies
        )
        return bodies and [name for name in names if name in (*bodies, *media, *(OPTION_FIELDS if chat else ()))], chat

    def _stop_unless_skipping(self, place: str, reason: str) -> None:
        if not self._skip_bad:
            raise InputError(f"{self.file.location}{place}: {reason}. {self._fix}")

    def position(self) -> int:
        """About how many of the file's bytes have been read."""
        return self._position()

    def __iter__(self) -> Iterator[Record]:
        place = ""
        try:
            with self.file.location.open() as stream:
                self._position = stream.tell
                for record in getattr(self, f"_{self.file.kind}")(stream):
                    place = record.place
                    yield record
        except (*READ_ERRORS, tarfile.TarError) as error:
            raise InputError(
                f"{self.file.location}{place}: cannot be read; is it cut short or a broken link? ({error})"
            ) from None
        except BrokenJson as error:
            raise InputError(f"{self.file.location}:{error.args[0]}: {error.args[1]}") from None
        finally:
            self._position = lambda: self.file.size

    def _jsonl(self, stream: IO[bytes]) -> Iterator[Record]:
        text = decoded(decompressed(stream))

        def record(number: int, line: str) -> Record:
            pictures = '"image' in line or '"video' in line
            return Record(
                f":{number}", len(line), lambda: self._document(parse_json(line, exact=self._exact)), pictures
            )

        with self.file.location.open() as again:
            found = layout(decoded(decompressed(again)).read(HEAD))
        if found != "lines":
            yield from itertools.starmap(record, values(text, array=found == "array"))
            return
        for number, line in enumerate(iter(partial(text.readline, MAX_RECORD_BYTES + 1), ""), 1):
            if len(line) > MAX_RECORD_BYTES:
                self._stop_unless_skipping(f":{number}", _TOO_LONG)
                yield Record(f":{number}", len(line), partial(_refuse, _TOO_LONG))
                while line and not line.endswith("\n"):
                    line = text.readline(MAX_RECORD_BYTES)
            elif not line.isspace():
                yield record(number, line)

    def _text(self, stream: IO[bytes]) -> Iterator[Record]:
        """A file is one document. A very long one is cut at the ends of lines."""
        text, line = decoded(decompressed(stream)), 1
        while body := text.read(TEXT_DOCUMENT_CHARACTERS):
            body += text.readline(TEXT_DOCUMENT_CHARACTERS)
            fault = re.search("[\0\ud800-\udfff]", body)
            at = line + (body.count("\n", 0, fault.start()) if fault else 0)
            yield Record(f":{at}", len(body), partial(_plain_text, body))
            line += body.count("\n")

    def _parquet(self, stream: IO[bytes]) -> Iterator[Record]:
        import pyarrow
        import pyarrow.parquet

        try:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            self._check_row_groups(table.metadata)
            useful, chat = self._columns(table.schema_arrow)
            batches = table.iter_batches(_PARQUET_ROWS, columns=useful or None, use_threads=False)
            numbers = itertools.count(1)
            pictures = chat or useful != [self._fields.text]
            for batch in batches:
                row_bytes = batch.nbytes // max(1, len(batch))
                for row in batch.to_pylist():
                    row = _without_nulls(row) if chat else row
                    text = row.get(self._fields.text)
                    too_long = isinstance(text, str) and len(text) > MAX_RECORD_BYTES
                    parse = partial(_refuse, _TOO_LONG) if too_long else partial(self._document, row)
                    yield Record(f", row {next(numbers)}", row_bytes, parse, pictures)
        except pyarrow.ArrowException as error:
            raise InputError(f"{self.file.location} is not a readable Parquet file: {error}") from None

    def _check_row_groups(self, metadata: Any) -> None:
        """Parquet gives no row's size before it is unpacked, but a column's can show that some row is too large."""
        first_row = 1
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for column in map(group.column, range(group.num_columns)):
                is_text = self._exact or column.path_in_schema == self._fields.text
                if (
                    is_text
                    and column.total_uncompressed_size > _BYTES_A_CHARACTER * MAX_RECORD_BYTES * group.num_rows > 0
                ):
                    self._stop_unless_skipping(f", rows {first_row} to {first_row + group.num_rows - 1}", _TOO_LONG)
            first_row += group.num_rows

    def _tar(self, stream: IO[bytes]) -> Iterator[Record]:
        """WebDataset: neighbouring members whose names agree up to the first dot are one sample."""

        def key(member: tarfile.TarInfo) -> str:
            folder, slash, name = member.name.rpartition("/")
            return folder + slash + name.partition(".")[0]

        with tarfile.open(fileobj=decompressed(stream), mode="r|", tarinfo=_StrictMember) as archive:
            files = (
                m for m in iter(archive.next, None) if m.isfile() and not m.name.rpartition("/")[2].startswith(".")
            )
            for name, group in itertools.groupby(files, key):
                members, size = {}, 0
                for member in group:
                    size += member.size
                    if size > MAX_IMAGE_BYTES:
                        self._stop_unless_skipping(f", sample {name}", _SAMPLE_TOO_LARGE)
                    elif content := archive.extractfile(member):
                        members[member.name.rpartition("/")[2]] = content.read()
                kinds = [member.rpartition(".")[2].lower() for member in members]
                if kinds.count("txt") > 1 or kinds.count("json") > 1 or any(".jsonl" in m.lower() for m in members):
                    raise InputError(
                        f"{self.file.location} is not a WebDataset shard: {some(members, 3)} cannot be one sample. "
                        "Unpack it, and prepare the folder."
                    )
                too_large = partial(_refuse, _SAMPLE_TOO_LARGE)
                parse = partial(_sample, replace(self._fields, members=members))
                yield Record(f", sample {name}", size, too_large if size > MAX_IMAGE_BYTES else parse, True)
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.

    def _megatron(self, _: IO[bytes]) -> Iterator[Record]:
        data, index = megatron_pair(self.file.location)
        if not isinstance(data, LocalLocation):
            raise InputError(f"{data}: Megatron's files are read from a file system only. Copy them there first.")
        with warnings.catch_warnings(action="ignore"):
            from megatron.core.datasets.indexed_dataset import IndexedDataset

        prefix, links = data.path.removesuffix(".bin"), None
        if f"{prefix}.idx" != index.path:  # megatron-core knows only the lower-case endings.
            links = tempfile.TemporaryDirectory()
            prefix = f"{links.name}/data"
            os.symlink(data.path, f"{prefix}.bin")
            os.symlink(index.path, f"{prefix}.idx")
        try:
            # Without a mapping, memory stays flat and no item can outlive its file.
            dataset = IndexedDataset(prefix, mmap=False)
            item_bytes = np.dtype(dataset.index.dtype).itemsize
            expected = int(dataset.sequence_lengths.sum(dtype=np.int64)) * item_bytes
        except Exception as error:  # It checks the format with assert and struct.
            raise InputError(f"{index} is not a readable Megatron index: {error!r}") from None
        if expected != self.file.size:
            raise InputError(f"{data} has {self.file.size} bytes, but {index.name} describes {expected}")

        read = 0
        self._position = lambda: read
        for number, (first, last) in enumerate(itertools.pairwise(map(int, dataset.document_indices)), 1):
            size = int(dataset.sequence_lengths[first:last].sum(dtype=np.int64)) * item_bytes
            read += size
            yield Record(f", document {number}", size, partial(_ids, dataset, first, last, links))


class RawReader(Reader):
    """Gives the records of JSON and Parquet files as they stand."""

    _exact = True
    _fix = "Correct it, or remove it."

    def __init__(self, file: Input) -> None:
        super().__init__(file, "text", images=False)

    def _document(self, record: Any) -> Any:
        return record

    def _columns(self, schema: Any) -> tuple[list[str], bool]:
        return [], True


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object of a column all the keys that any has, with null for those that it lacks."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        is_map = value and isinstance(value[0], tuple)
        return _without_nulls(dict(value)) if is_map else [_without_nulls(item) for item in value]
    return value


def _ids(dataset: Any, first: int, last: int, _links: object) -> list[Segment]:
    """It holds the folder of links, if there is one, until the last record has been read."""
    return [np.concatenate(dataset[first:last]).astype(np.int64)] if last > first else []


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


def _plain_text(body: str) -> list[Segment]:
    """Blank lines at either end are dropped, and the last line is ended, so that an editor's habits do not show."""
    if "\0" in body:
        raise BrokenRecord("this is binary data, not text")
    check_encoding(body)
    return [body.strip("\n") + "\n"]


def _sample(fields: Fields) -> Document:
    members = fields.members or {}
    by_suffix = {name.rpartition(".")[2].lower(): data for name, data in members.items()}
    record = parse_json(by_suffix["json"]) if "json" in by_suffix else {}
    record = record if isinstance(record, dict) else {"messages": record} if lists_messages(record) else {}
    if "txt" in by_suffix:
        text = decoded(io.BufferedReader(io.BytesIO(by_suffix["txt"]))).read()
        check_encoding(text)
        record[fields.text] = text.strip("\n")
    elif "caption" in record:
        record.setdefault(fields.text, record["caption"])
    # Numbers in names order by value: 2.jpg comes before 10.jpg.
    pictures = sorted(filter(_PICTURE.search, members), key=lambda name: re.sub(r"\d+", lambda m: m[0].zfill(12), name))
    if record.keys().isdisjoint({fields.text, "texts", "content", *MESSAGE_FIELDS}):
        if not pictures:
            raise BrokenRecord(f"the sample has neither text nor a picture, only {', '.join(members)}")
        return [Media([Frame(name, partial(members.__getitem__, name))], False) for name in pictures if fields.images]
    if pictures and record.keys().isdisjoint({"image", "images", "video", "videos"}):
        record["images"] = pictures
    return document(record, fields)
