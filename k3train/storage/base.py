"""`StoragePath`, the interface that local and S3 paths share."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, Protocol, Self

import xxhash

from k3train.errors import InputError

_BLOCK_BYTES = 16 << 20


class Refused(OSError):
    """The storage has rejected this kind of request, so a retry will not help."""


class Readable(Protocol):
    """The part of a file's interface that reading tensors needs. A shard file on another node offers it too."""

    def __hash__(self) -> int: ...

    def size(self) -> int: ...

    def read_range(self, start: int, length: int) -> bytes: ...

    def read_into(self, start: int, buffer: memoryview) -> int: ...


class Stamp(NamedTuple):
    """Identifies one version of a file. It changes whenever the file is written or replaced."""

    identity: str  # The inode and size, or S3's ETag.
    modified: float  # Seconds since 1970, by the storage's clock.


@dataclass(frozen=True)
class StoragePath(ABC):
    """The path of a file or folder, local or in S3. A missing file raises `FileNotFoundError` in both."""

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
        """Returns what `read_range` does and the file's stamp, in one request. An empty read may have no stamp."""

    @abstractmethod
    def open(self) -> IO[bytes]:
        """Opens the file as a buffered, seekable stream for reading."""

    @abstractmethod
    def create(self) -> AbstractContextManager[IO[bytes]]:
        """Opens a stream for writing. If the block succeeds, the file is replaced atomically and durably."""

    @abstractmethod
    def walk(self) -> Iterator[tuple[str, int]]:
        """Yields the relative name and size of every file below this folder, in no fixed order."""

    @abstractmethod
    def names(self) -> list[str]:
        """Returns the sorted names of this folder's direct children, or [] if it is not a folder."""

    @abstractmethod
    def remove_tree(self) -> None:
        """Deletes this folder and all in it."""

    @abstractmethod
    def remove(self) -> None:
        """Deletes the file, if it is there."""

    @abstractmethod
    def drop_partial_writes(self) -> None:
        """Deletes the temporary files or unfinished uploads that killed writers have left in this folder."""

    @abstractmethod
    def check_writable(self) -> None:
        """Raises `PermissionError` unless files can be made and deleted in this folder. It leaves nothing there."""

    def copy_from(self, path: str, on_progress: Callable[[], None]) -> None:
        """Copies the local file `path` to this path. `on_progress` is called as bytes go, and may raise to abort."""
        with open(path, "rb") as source, self.create() as stream:
            while block := source.read(_BLOCK_BYTES):
                stream.write(block)
                on_progress()

    def read_range(self, start: int, length: int) -> bytes:
        """Returns `length` bytes from `start`, or fewer if the file ends first."""
        return self.read_stamped(start, length)[0]

    def read_into(self, start: int, buffer: memoryview) -> int:
        """Fills `buffer` from byte `start`, a block at a time, and returns the number of bytes read."""
        filled = 0
        while filled < len(buffer):
            block = self.read_range(start + filled, min(len(buffer) - filled, _BLOCK_BYTES))
            if not block:
                break
            buffer[filled : filled + len(block)] = block
            filled += len(block)
        return filled

    def read_bytes(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    def checksum(self) -> str:
        """Returns the file's XXH3-64 hash in hexadecimal."""
        total = xxhash.xxh3_64()
        with self.open() as stream:
            while block := stream.read(_BLOCK_BYTES):
                total.update(block)
        return total.hexdigest()

    def write_bytes(self, data: bytes | memoryview) -> None:
        with self.create() as stream:
            stream.write(data)

    def read_json(self) -> dict[str, Any]:
        """Returns the JSON object in the file. Raises `InputError` if it holds anything else."""
        try:
            value = json.loads(self.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self} is not valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise InputError(f"{self} should hold a JSON object, not a {type(value).__name__}")
        return value

    def write_json(self, value: dict[str, Any]) -> None:
        self.write_bytes(json.dumps(value, indent=1).encode() + b"\n")
