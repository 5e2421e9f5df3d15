"""Reads the rows of Parquet and Arrow files."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import IO, Any

from k3train.data.prepare.files.compression import decompressed
from k3train.data.prepare.files.reading import FileReading
from k3train.data.prepare.parsing.media import has_video_column
from k3train.data.prepare.parsing.tracking import folded
from k3train.data.prepare.records import MAX_RECORD_BYTES, TOO_LONG, Record, refuse
from k3train.errors import InputError

_ROWS_AT_ONCE = 256
_MAX_CHARACTER_BYTES = 4  # The longest character of UTF-8.
# Stands in a row for a column that was not loaded, so that the column is reported as unread.
_NOT_LOADED = True


def parquet_records(stream: IO[bytes], reading: FileReading) -> Iterator[Record]:
    """Yields a record for each row of a Parquet file."""
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        _check_row_groups(table.metadata, reading)
        names = table.schema_arrow.names
        loaded = _columns_to_load(table.schema_arrow, reading)
        rows_at_once = 1 if has_video_column(loaded) else _ROWS_AT_ONCE
        yield from _rows(table.iter_batches(rows_at_once, columns=loaded, use_threads=False), names, reading)
    except pyarrow.ArrowException as error:
        raise InputError(f"{reading.file.location} is not a readable Parquet file: {error}") from None


def arrow_records(stream: IO[bytes], reading: FileReading) -> Iterator[Record]:
    """Yields a record for each row of an Arrow stream, which Hugging Face writes, or an Arrow (Feather) file."""
    import pyarrow.ipc

    source = decompressed(stream)
    try:
        if source.peek(6).startswith(b"ARROW1"):
            file = pyarrow.ipc.open_file(source)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            file = pyarrow.ipc.open_stream(source)
            batches = file
        loaded = _columns_to_load(file.schema, reading)
        slices = (
            batch.select(loaded).slice(start, _ROWS_AT_ONCE)
            for batch in batches
            for start in range(0, len(batch), _ROWS_AT_ONCE)
        )
        yield from _rows(slices, file.schema.names, reading)
    except pyarrow.ArrowException as error:
        raise InputError(f"{reading.file.location} is not a readable Arrow file: {error}") from None


def _columns_to_load(schema: Any, reading: FileReading) -> list[str]:
    """Returns the columns that are worth loading.

    Dates and times are left out: they are never used, and some of Arrow's do not fit Python's types.
    """
    import pyarrow.types

    names = [field.name for field in schema if not pyarrow.types.is_temporal(field.type)]
    if reading.wanted_fields is not None:
        wanted = {folded(name) for field in reading.wanted_fields for name in (field, field.partition(".")[0])}
        names = [name for name in names if folded(name) in wanted] or names
    if twice := [name for name in names if schema.names.count(name) > 1]:
        raise InputError(f"{reading.file.location}: two columns are named {twice[0]}. Rename one.")
    return names


def _rows(batches: Iterable[Any], names: Sequence[str], reading: FileReading) -> Iterator[Record]:
    """Yields the rows of Arrow batches as records. `names` are all the file's columns, loaded or not."""
    import pyarrow.types

    numbers = itertools.count(1)
    for batch in batches:
        blank = dict.fromkeys(names, _NOT_LOADED)
        nested = [field.name for field in batch.schema if pyarrow.types.is_nested(field.type)]
        may_name_images = bool(nested) or any("image" in name.lower() for name in batch.schema.names)
        has_videos = has_video_column(batch.schema.names)
        row_bytes = batch.nbytes // max(1, len(batch))
        may_be_too_long = batch.nbytes > MAX_RECORD_BYTES
        for row in batch.to_pylist():
            parse: Callable[[], Any] = partial(_parsed_row, row, nested, blank)
            if may_be_too_long and any(isinstance(cell, str) and len(cell) > MAX_RECORD_BYTES for cell in row.values()):
                parse = partial(refuse, TOO_LONG)
            yield Record(f", row {next(numbers)}", row_bytes, parse, may_name_images, has_videos)


def _parsed_row(row: dict[str, Any], nested: Sequence[str], blank: dict[str, Any]) -> dict[str, Any]:
    """Returns a row's values, with `blank`'s stand-ins for the columns that were not loaded."""
    return blank | row | {name: _without_nulls(row[name]) for name in nested}


def _without_nulls(value: Any) -> Any:
    """Drops the nulls in nested objects. Arrow gives each object of a column every key that any of them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        # pyarrow gives a map as a list of (key, value) tuples.
        is_map = value and isinstance(value[0], tuple)
        return _without_nulls(dict(value)) if is_map else [_without_nulls(item) for item in value]
    return value


def _check_row_groups(metadata: Any, reading: FileReading) -> None:
    """Refuses a row group whose text column is so large that some row must be past the size limit.

    Parquet does not give the size of a single row before it is decompressed.
    """
    first_row = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        limit = _MAX_CHARACTER_BYTES * MAX_RECORD_BYTES * group.num_rows
        for column in map(group.column, range(group.num_columns)):
            is_text = reading.wanted_fields is None or column.path_in_schema in reading.main_fields
            if is_text and column.total_uncompressed_size > limit > 0:
                reading.check_may_skip(f", rows {first_row} to {first_row + group.num_rows - 1}", TOO_LONG)
        first_row += group.num_rows
