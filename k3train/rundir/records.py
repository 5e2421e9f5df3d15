"""Reads the small JSON files of a run directory as typed records, so that damage is found where a file is read."""

from __future__ import annotations

import functools
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from k3train.errors import InputError
from k3train.storage import StoragePath

LATEST_TIME = 1e11  # Seconds since 1970. A later time cannot be shown as a date.
Moment = Annotated[float, Field(ge=0, lt=LATEST_TIME)]
Count = Annotated[int, Field(ge=0, lt=2**53)]
# What reading a damaged file can raise. `InputError` is a `ValueError`.
UNREADABLE = (OSError, ValueError, TypeError, RecursionError)
Record = TypeVar("Record")


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def as_record(value: object, kind: type[Record], file: object) -> Record:
    """Checks a value from `file` against the annotations of `kind`. Keys that `kind` lacks are passed over."""
    try:
        return _adapter(kind).validate_python(value)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its content"
        raise InputError(f"{file} is damaged: {place:.80}: {first['msg'].lower()}") from None


def read_record(file: StoragePath, kind: type[Record]) -> Record:
    return as_record(file.read_json(), kind, file)


def read_versioned(file: StoragePath, format: str, version: int) -> dict[str, Any]:
    """The content of a file that names its format and version."""
    value = file.read_json()
    if value.get("format") != format:
        raise InputError(f"{file} is damaged: its format is not {format}")
    if value.get("version") != version:
        raise InputError(f"{file} is not of {format} version {version}. Upgrade k3train.")
    return value
