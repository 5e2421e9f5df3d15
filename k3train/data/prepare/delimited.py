"""Reads the rows of CSV and TSV files, as programs and spreadsheets write them."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO

from k3train.data.prepare.dialects import CLIP_FIELDS
from k3train.data.prepare.reading import FileReading
from k3train.data.prepare.records import MAX_RECORD_BYTES, TOO_LONG, BrokenRecord, Record, check_encoding
from k3train.data.prepare.streams import decoded, decompressed
from k3train.data.prepare.tracking import folded
from k3train.errors import InputError
from k3train.storage import Location

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # For a table of one column, whose cells a spreadsheet may leave unquoted whatever they hold.
_LINES_BEFORE_HEADER = 20
_SEPARATOR_LINE = re.compile(r"sep=.\s*")


@dataclass(frozen=True)
class _Header:
    line: int  # From 1.
    names: list[str]
    delimiter: str
    is_spaced: bool  # Whether a space follows each delimiter.


def has_field(file: Location, fields: Collection[str]) -> bool:
    """Whether a table has a column for any of these fields."""
    with file.open() as stream:
        lines = list(itertools.islice(_lines(stream), _LINES_BEFORE_HEADER))
    return _header_with(fields, lines) is not None


def _lines(stream: IO[bytes]) -> Iterator[str]:
    return iter(partial(decoded(decompressed(stream)).readline, MAX_RECORD_BYTES + 1), "")


def delimited_records(stream: IO[bytes], reading: FileReading) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    lines = _lines(stream)
    first = list(itertools.islice(lines, _LINES_BEFORE_HEADER))
    header = _header_with(reading.main_fields, first) or _first_row(first)
    if header is None:
        return
    if twice := [name for name, count in Counter(header.names).items() if name and count > 1]:
        raise InputError(f"{reading.file.location}:{header.line}: two columns are named {twice[0]}. Rename one.")
    has_pictures = any("image" in name.lower() for name in header.names)
    has_clips = any(folded(name) in CLIP_FIELDS for name in header.names)
    for number, cells in _rows(itertools.chain(first[header.line :], lines), header, reading):
        if any(map(str.strip, cells)):
            yield Record(f":{number}", sum(map(len, cells)), partial(_parsed, cells, header), has_pictures, has_clips)


def _split(line: str, number: int, delimiter: str) -> _Header:
    names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    return _Header(number, names, delimiter if len(names) > 1 else _NO_DELIMITER, f"{delimiter} " in line)


def _header_with(fields: Collection[str], lines: list[str]) -> _Header | None:
    """The first line that names one of the fields. Only titles, which have fewer cells, may stand above it."""
    wanted = set(map(folded, fields))
    for number, line in enumerate(lines, 1):
        splits = (_split(line, number, delimiter) for delimiter in _DELIMITERS)
        if naming := [split for split in splits if not wanted.isdisjoint(map(folded, split.names))]:
            header = max(naming, key=lambda split: len(split.names))
            above = [_split(title, 0, header.delimiter).names for title in lines[: number - 1]]
            is_under_titles = all(sum(map(bool, cells)) < max(2, len(header.names)) for cells in above)
            return header if is_under_titles else None
    return None


def _first_row(lines: list[str]) -> _Header | None:
    for number, line in enumerate(lines, 1):
        if line.strip(f"{_DELIMITERS} \n") and not _SEPARATOR_LINE.fullmatch(line):
            return _split(line, number, max(_DELIMITERS, key=line.count))
    return None


def _rows(lines: Iterator[str], header: _Header, reading: FileReading) -> Iterator[tuple[int, list[str]]]:
    """The first line and the cells of each row.

    Spreadsheets quote the cells of a TSV file, and most programs do not. So there a line whose quotes do not add up is
    taken as it stands.
    """
    again: deque[str] = deque()
    taken: list[str] = []

    def source() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, ""):
            taken.append(line)
            if len(line) > MAX_RECORD_BYTES:
                raise InputError(f"{reading.file.location}:{number}: {TOO_LONG}. Correct it, or remove it.")
            yield line

    may_be_unquoted = header.delimiter in ("\t", _NO_DELIMITER) and ".csv" not in reading.file.location.name.lower()
    number = header.line + 1
    while True:
        taken.clear()
        rows = csv.reader(source(), delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
        try:
            cells = next(rows, None)
        except csv.Error as error:
            if not may_be_unquoted:
                raise InputError(
                    f"{reading.file.location}:{number}: not valid CSV ({error}). Is a quote missing, or the file cut "
                    "short? A quote inside a quoted cell is written twice."
                ) from None
            cells = []
        if cells is None:
            return
        if may_be_unquoted and len(cells) != len(header.names):
            unquoted = taken[0].removesuffix("\n").split(header.delimiter)
            if not cells or len(unquoted) == len(header.names):
                cells = unquoted
                again.extendleft(reversed(taken[1:]))
                del taken[1:]
        yield number, cells
        number += len(taken)


def _parsed(cells: list[str], header: _Header) -> dict[str, str | None]:
    """A row as an object, with null for each empty cell."""
    names = header.names
    if any(cells[len(names) :]) or any(names[len(cells) :]):
        raise BrokenRecord(
            f"the row has {len(cells)} cells, and the header {len(names)}. A cell with a line break or a "
            f"{header.delimiter!r} in it needs quotes around it"
        )
    row = {}
    for index, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        check_encoding(cell)
        row[name or f"column {index}"] = cell or None
    return row
