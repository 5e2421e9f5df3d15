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

from k3train.data.prepare.files.compression import READ_ERRORS, decompressed
from k3train.data.prepare.files.reading import FileReading
from k3train.data.prepare.parsing.media import has_video_column
from k3train.data.prepare.parsing.tracking import folded
from k3train.data.prepare.records import MAX_RECORD_BYTES, TOO_LONG, BrokenRecord, Cells, Record, check_encoding
from k3train.errors import InputError
from k3train.storage import StoragePath
from k3train.text import open_text

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # For a table of one column, whose cells a spreadsheet may leave unquoted whatever they hold.
# The header is looked for in this many lines, since a spreadsheet may have titles above it.
_LINES_BEFORE_HEADER = 20
# Excel's hint at the delimiter, such as "sep=;", on a line of its own.
_SEPARATOR_LINE = re.compile(r"sep=.\s*")


@dataclass(frozen=True)
class _Header:
    """The header line of a table, and the way of writing cells that it shows."""

    line: int  # From 1.
    names: list[str]
    delimiter: str
    is_spaced: bool  # Whether a space follows each delimiter.


def header_names(file: StoragePath, fields: Collection[str]) -> list[str]:
    """Returns a table's column names, or an empty list if it has none of these `fields` or cannot be read."""
    try:
        with file.open() as stream:
            header = _find_header(fields, list(itertools.islice(_lines(stream), _LINES_BEFORE_HEADER)))
    except READ_ERRORS:
        return []
    return header.names if header else []


def _lines(stream: IO[bytes]) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_BYTES))
    return iter(partial(open_text(decompressed(stream)).readline, MAX_RECORD_BYTES + 1), "")


def delimited_records(stream: IO[bytes], reading: FileReading) -> Iterator[Record]:
    """Yields a record for each row under the header that is not blank."""
    lines = _lines(stream)
    first = list(itertools.islice(lines, _LINES_BEFORE_HEADER))
    header = _find_header(reading.main_fields, first) or _first_row(first)
    if header is None:
        return
    if twice := [name for name, count in Counter(header.names).items() if name and count > 1]:
        raise InputError(f"{reading.file.location}:{header.line}: two columns are named {twice[0]}. Rename one.")
    has_images = any("image" in name.lower() for name in header.names)
    has_videos = has_video_column(header.names)
    for number, cells in _rows(itertools.chain(first[header.line :], lines), header, reading):
        if any(map(str.strip, cells)):
            yield Record(f":{number}", sum(map(len, cells)), partial(_parse_row, cells, header), has_images, has_videos)


def _split(line: str, number: int, delimiter: str) -> _Header:
    """Reads line `number` as if it were a header with this delimiter."""
    names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    if len(names) < 2:
        return _Header(number, names, _NO_DELIMITER, is_spaced=False)
    return _Header(number, names, delimiter, is_spaced=line.count(f"{delimiter} ") == line.count(delimiter))


def _find_header(fields: Collection[str], lines: list[str]) -> _Header | None:
    """Finds the header: a line that names one of the fields, and has only titles above it."""
    wanted = set(map(folded, fields))
    found = []
    for number, line in enumerate(lines, 1):
        splits = (_split(line, number, delimiter) for delimiter in _DELIMITERS)
        if naming := [split for split in splits if not wanted.isdisjoint(map(folded, split.names))]:
            header = max(naming, key=lambda split: len(split.names))
            if _are_titles(lines[: number - 1], header):
                found.append(header)
    if len(found) > 1:
        # A title, such as "Text", may itself be the name of a field. Then a wider header comes next.
        first, second = found[:2]
        are_adjacent = not any(map(str.strip, lines[first.line : second.line - 1]))
        if are_adjacent and len(first.names) == 1 and len(second.names) > 1:
            return second
    return next(iter(found), None)


def _are_titles(lines: list[str], header: _Header) -> bool:
    """Returns whether the lines above a header all have fewer cells than it has, or end in a blank line."""
    counts = [
        sum(map(bool, _split(line, 0, header.delimiter).names)) for line in lines if not _SEPARATOR_LINE.fullmatch(line)
    ]
    return not counts or not counts[-1] or max(counts) < len(header.names)


def _first_row(lines: list[str]) -> _Header | None:
    """Takes the first line with any content as the header, for a table that names none of the wanted fields."""
    for number, line in enumerate(lines, 1):
        if line.strip(f"{_DELIMITERS} \n") and not _SEPARATOR_LINE.fullmatch(line):
            return _split(line, number, max(_DELIMITERS, key=line.count))
    return None


def _rows(lines: Iterator[str], header: _Header, reading: FileReading) -> Iterator[tuple[int, list[str]]]:
    """Yields each row's first line number and its cells.

    Spreadsheets quote the cells of a TSV file, and most programs do not. So there a line whose quotes do not add up is
    taken as it stands.
    """
    pushed_back: deque[str] = deque()  # Lines that were wrongly taken as part of a quoted cell.
    taken: list[str] = []  # The lines of the current row.

    def next_line() -> str:
        return pushed_back.popleft() if pushed_back else next(lines, "")

    def source() -> Iterator[str]:
        while line := next_line():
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
        if may_be_unquoted and _is_unquoted(cells, taken, header):
            cells = taken[0].removesuffix("\n").split(header.delimiter)
            pushed_back.extendleft(reversed(taken[1:]))
            del taken[1:]
        yield number, cells
        number += len(taken)


def _is_unquoted(cells: list[str], lines: list[str], header: _Header) -> bool:
    """Returns whether the quotes in these lines are plain text, so that the csv module's `cells` are wrong.

    That is so if the module failed, or found the wrong number of cells where a plain split of the first line finds the
    right one. It is also so if each of several lines is a whole row, which two stray quotes only seemed to enclose.
    """
    is_row = [line.count(header.delimiter) + 1 == len(header.names) for line in lines]
    if len(cells) != len(header.names):
        return is_row[0] or not cells
    return len(lines) > 1 and len(cells) > 1 and all(is_row)


def _parse_row(cells: list[str], header: _Header) -> Cells:
    """Returns a row as a record, with None for each empty cell."""
    names = header.names
    if any(cells[len(names) :]) or any(names[len(cells) :]):
        raise BrokenRecord(
            f"the row has {len(cells)} cells, and the header {len(names)}. A cell with a line break or a "
            f"{header.delimiter!r} in it needs quotes around it"
        )
    row = Cells()
    for index, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        check_encoding(cell)
        row[name or f"column {index}"] = cell or None
    return row
