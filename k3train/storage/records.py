"""Reads and writes small JSON files as typed, versioned records, so that damage is found where a file is read.

A file that a later k3train wrote, or that is damaged, is treated by one of two policies:

- An *essential* file decides what a run does. `RecordFormat.read` and `read_as` raise `InputError`.
- An *informational* file is only shown to people. `RecordFormat.read_informational` returns None.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from k3train.errors import InputError
from k3train.storage import StoragePath

LATEST_TIME = 1e11  # Seconds since 1970. A later time cannot be shown as a date.
Moment = Annotated[float, Field(ge=0, lt=LATEST_TIME)]  # A Unix time.
Count = Annotated[int, Field(ge=0, lt=2**53)]  # Small enough for a float to hold exactly.
# What reading a damaged file can raise. `InputError` is a `ValueError`.
UNREADABLE = (OSError, ValueError, TypeError, RecursionError)
Record = TypeVar("Record")


@dataclass(frozen=True)
class RecordFormat:
    """One kind of versioned JSON file: an object with a ``version`` key and, if it has a `name`, a ``format`` key."""

    version: int
    name: str | None = None
    if_damaged: str | None = None  # A sentence that tells the user what to do about a damaged file.

    def with_header(self, content: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `content` with the format and version in front, for a caller that serializes it itself."""
        named = {"format": self.name} if self.name else {}
        return {**named, "version": self.version, **content}

    def write(self, file: StoragePath, content: Mapping[str, Any]) -> None:
        """Replaces `file` atomically."""
        file.write_json(self.with_header(content))

    def read(self, file: StoragePath) -> dict[str, Any]:
        """Returns an essential file's object, header included. Raises `InputError` if it is newer or damaged."""
        with self._advising():
            value = file.read_json()
        self.check(value, file)
        return value

    def read_as(self, file: StoragePath, kind: type[Record]) -> Record:
        """Like `read`, and validates the content as the type `kind`, such as a dataclass."""
        return self.validate(self.read(file), kind, file)

    def read_informational(self, file: StoragePath, kind: type[Record]) -> Record | None:
        """Like `read_as`, but returns None if the file is missing, damaged or newer."""
        try:
            return self.read_as(file, kind)
        except UNREADABLE:
            return None

    def validate(self, value: object, kind: type[Record], file: object) -> Record:
        """Like `as_record`, with this format's advice in the error."""
        with self._advising():
            return as_record(value, kind, file)

    def check(self, value: Mapping[str, Any], file: object) -> None:
        """Raises `InputError` unless `value`, which was read from `file`, has this format and version."""
        self.check_not_newer(value, file)
        with self._advising():
            if not self._has_name(value):
                raise InputError(f"{file} is damaged: its format is not {self.name}")
            if value.get("version") != self.version:
                raise InputError(f"{file} is damaged: its version is not {self.version}")

    def check_not_newer(self, value: Mapping[str, Any], file: object) -> None:
        """Raises `InputError` if a later k3train wrote `value`."""
        version = value.get("version")
        if self._has_name(value) and isinstance(version, int) and version > self.version:
            raise InputError(f"{file} has format version {version}, and this k3train reads {self.version}. Upgrade it.")

    def _has_name(self, value: Mapping[str, Any]) -> bool:
        return self.name is None or value.get("format") == self.name

    @contextmanager
    def _advising(self) -> Iterator[None]:
        """Adds `if_damaged` to the message of an `InputError`."""
        try:
            yield
        except InputError as error:
            if self.if_damaged is None:
                raise
            raise InputError(f"{str(error).rstrip('.')}. {self.if_damaged}") from None


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def as_record(value: object, kind: type[Record], file: object) -> Record:
    """Validates a value from `file` against the annotations of `kind`. Keys that `kind` lacks are ignored."""
    try:
        return _adapter(kind).validate_python(value)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its content"
        raise InputError(f"{file} is damaged: {place:.80}: {first['msg'].lower()}") from None


def read_record(file: StoragePath, kind: type[Record]) -> Record:
    """Reads a JSON file that has no version of its own, and validates it as a `kind`."""
    return as_record(file.read_json(), kind, file)
