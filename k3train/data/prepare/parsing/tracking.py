"""Reads a record's fields by name, and tracks which were never read, so that the user can be told."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterator
from typing import Any

from k3train.data.prepare.records import BrokenRecord, Cells, check_encoding, excerpt

# A spreadsheet may write 0 and 1 as "1.0", or with a decimal comma.
_FLAG = re.compile(r"true|false|[01](?:[.,]0+)?")


@functools.lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """Returns a field's name in lower case, and without spaces, underscores or hyphens, for comparing spellings."""
    return re.sub(r"[\s_-]", "", name).lower()


@functools.lru_cache(maxsize=1024)
def _by_folded_name(keys: tuple[Any, ...]) -> dict[str, Any]:
    """Maps each folded name to the first key that has it."""
    return {folded(str(key)): key for key in reversed(keys)}


def is_empty(value: Any) -> bool:
    """Returns whether a value is one that tables write for a missing one: null, NaN, or an empty text or container."""
    if isinstance(value, str | bytes | list | dict):
        return not value
    return value is None or (isinstance(value, float) and value != value)


def as_flag(value: Any) -> bool | None:
    """Returns the truth value that a cell spells, such as 0, "1.0" or "TRUE", or None if it spells none."""
    spelled = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    return spelled[0] in "t1" if _FLAG.fullmatch(spelled) else None


class TrackedObject:
    """A JSON object (a record, a message or a part) that remembers which of its fields were read.

    Names match as `folded` makes them, and a dotted name reaches into nested objects. A field that is null counts as
    absent, and so does one that is `ignored`. `path` is the dotted prefix of this object's fields within the record.
    """

    def __init__(self, values: dict[str, Any], ignored: Collection[str] = (), path: str = "") -> None:
        self.has_only_text = isinstance(values, Cells)  # Whether it is a row of a CSV file.
        if ignored:
            unwanted = set(map(folded, ignored))
            values = {key: value for key, value in values.items() if unwanted.isdisjoint(_names_of(key, path))}
        self.values = values
        self._ignored = ignored
        self._path = path
        self._keys = _by_folded_name(tuple(values))
        self._read: set[str] = set()
        self._children: list[TrackedObject] = []
        self._inner: dict[str, TrackedObject] = {}

    def key(self, name: str) -> str | None:
        """Returns the object's own spelling of a name, even if its value is null, or None if it has no such field."""
        return name if name in self.values else self._keys.get(folded(name))

    def peek(self, name: str) -> Any:
        """Returns a field's value, without marking it as read."""
        return self._value(name, reads=False)

    def get(self, *names: str) -> Any:
        """Returns the value of the first of these fields that is not null, and marks it as read."""
        for name in names:
            value = self._value(name, reads=True)
            if value is not None:
                return value
        return None

    def mark_read(self, name: str) -> None:
        """Marks a field as read, so that it is not reported as having no effect."""
        self._value(name, reads=True)

    def first_filled(self, *names: str) -> str | None:
        """Returns the name of the first of these fields that is not empty, without marking it as read."""
        return next((name for name in names if not is_empty(self.peek(name))), None)

    def filled(self, *names: str) -> Any:
        """Returns the value of the first of these fields that is not empty, and marks it as read."""
        name = self.first_filled(*names)
        return None if name is None else self.get(name)

    def flag(self, name: str) -> bool | None:
        """Reads a field that must be true or false, and raises if it is neither. Returns None if it is empty."""
        value = self.get(name)
        if is_empty(value):
            return None
        flag = as_flag(value)
        if flag is None:
            raise BrokenRecord(
                f"{name} must be 0 or 1, not {excerpt(value)}. If it is not about the loss: --ignore-field {name}"
            )
        return flag

    def inner(self, name: str) -> TrackedObject | None:
        """Returns the object in a field, tracked as a `child`, or None if the field holds no object."""
        key = self.key(name)
        if key is None or not isinstance(self.values[key], dict):
            return None
        if key not in self._inner:
            self._inner[key] = self.child(self.values[key], key)
        return self._inner[key]

    def child(self, values: dict[str, Any], name: str) -> TrackedObject:
        """Tracks an object that was found in the field `name`. Its unread fields count among this one's."""
        key = self.key(name) or name
        self._read.add(key)
        child = TrackedObject(values, self._ignored, f"{self._path}{key}.")
        self._children.append(child)
        return child

    def unread(self) -> Iterator[str]:
        """Yields the dotted names of the fields that hold something and were never read."""
        for key, value in self.values.items():
            if key not in self._read and not is_empty(value):
                yield f"{self._path}{key}"
        for child in self._children:
            yield from child.unread()

    def _value(self, name: str, *, reads: bool) -> Any:
        key = self.key(name)
        if key is None:
            outer, dot, rest = name.partition(".")
            inner = self.inner(outer) if dot else None
            return inner._value(rest, reads=reads) if inner else None
        if reads:
            self._read.add(key)
        value = self.values[key]
        return None if isinstance(value, float) and value != value else value


def _names_of(key: Any, path: str) -> tuple[str, str]:
    """Returns the two names by which a field can be ignored: its own, and its dotted path."""
    return folded(str(key)), folded(f"{path}{key}")


def as_text(value: Any) -> Any:
    """Decodes the UTF-8 bytes in which Parquet may hold text. Other values are returned as they are."""
    if isinstance(value, bytes):
        value = value.decode("utf-8-sig", "surrogateescape")
        check_encoding(value)
    return value
