"""What every kind of storage can do."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, Protocol, Self

import xxhash

from k3train.errors import InputError

_BLOCK = 16 << 20


class Refused(OSError):
    """The storage has answered that it does not take such a request, so waiting will not help."""


class Readable(Protocol):
    """As much of a file as it takes to read tensors from it."""

    def __hash__(self) -> int: ...

    def size(self) -> int: ...

    def read_range(self, start: int, length: int) -> bytes: ...

    def read_into(self, start: int, buffer: memoryview) -> int: ...


class Stamp(NamedTuple):
    """Tells one version of a file from another: it changes whenever the file is written or replaced."""

    identity: str
    modified: float  # Seconds since 1970, by the storage's clock.


@dataclass(frozen=True)
class StoragePath(ABC):
    """A file or a folder. A missing file raises `FileNotFoundError`, whatever the storage."""

    path: str

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.path.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return type(self)(self.path.rpartition("/")[0] or "/")

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read_stamped(self, start: int, length: int) -> tuple[bytes, Stamp | None]:
        """What `read_range` gives, and the file's stamp, in one request. A read of no bytes may have no stamp."""

    @abstractmethod
    def open(self) -> IO[bytes]:
        """A buffered, seekable stream."""

    @abstractmethod
    def create(self) -> AbstractContextManager[IO[bytes]]:
        """A stream that replaces the file, durably and at once, if the block ends without an error."""

    @abstractmethod
    def walk(self) -> Iterator[tuple[str, int]]:
        """The relative name and size of every file below this folder, in no fixed order."""

    @abstractmethod
    def names(self) -> list[str]:
        """The files and folders directly inside this folder, sorted; none if it is not a folder."""

    @abstractmethod
    def remove_tree(self) -> None:
        """Deletes this folder and all in it."""

    @abstractmethod
    def remove(self) -> None:
        """Deletes the file, if it is there."""

    @abstractmethod
    def drop_partial_writes(self) -> None:
        """Frees what writers that were killed have left in this folder."""

    @abstractmethod
    def check_writable(self) -> None:
        """Raises `PermissionError` unless files can be made and deleted in this folder. It leaves nothing there."""

    def copy_from(self, path: str, on_progress: Callable[[], None]) -> None:
        """Becomes a copy of a local file. `on_progress` is called as bytes go, and may raise to abort it."""
        with open(path, "rb") as source, self.create() as stream:
            while block := source.read(_BLOCK):
                stream.write(block)
                on_progress()

    def read_range(self, start: int, length: int) -> bytes:
        """`length` bytes from `start`; fewer only where the file ends."""
        return self.read_stamped(start, length)[0]

    def read_into(self, start: int, buffer: memoryview) -> int:
        """Fills `buffer` from `start`, a block at a time, and says how many bytes there were."""
        filled = 0
        while filled < len(buffer) and (block := self.read_range(start + filled, min(len(buffer) - filled, _BLOCK))):
            buffer[filled : filled + len(block)] = block
            filled += len(block)
        return filled

    def read_bytes(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    def checksum(self) -> str:
        """The XXH3-64 of the file."""
        total = xxhash.xxh3_64()
        with self.open() as stream:
            while block := stream.read(_BLOCK):
                total.update(block)
        return total.hexdigest()

    def write_bytes(self, data: bytes | memoryview) -> None:
        with self.create() as stream:
            stream.write(data)

    def read_json(self) -> dict[str, Any]:
        try:
            value = json.loads(self.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self} is not valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise InputError(f"{self} should hold a JSON object, not a {type(value).__name__}")
        return value

    def write_json(self, value: dict[str, Any]) -> None:
        self.write_bytes(json.dumps(value, indent=1).encode() + b"\n")
