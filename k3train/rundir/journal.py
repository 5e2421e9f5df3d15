"""An append-only file of JSON lines. A line that is unfinished or damaged is skipped, and costs no other."""

from __future__ import annotations

import errno
import json
import math
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

_BLOCK = 1 << 16
Entry = dict[str, Any]
Record = TypeVar("Record")


class Journal(Generic[Record]):
    """A journal of records. `decode` gives None for a line that is not one."""

    def __init__(self, path: Path, encode: Callable[[Record], Entry], decode: Callable[[Entry], Record | None]) -> None:
        self.path = path
        self._encode = encode
        self._decode = decode
        self._backlog = b""
        self._lock = threading.Lock()

    def append(self, record: Record) -> bool:
        """Gives whether it was written. On a full disk, lines wait in memory for the next call.

        JSON has no NaN, so null stands for it.
        """
        entry = self._encode(record)
        plain = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in entry.items()}
        with self._lock:
            self._backlog += json.dumps(plain).encode() + b"\n"
        return self.catch_up()

    def catch_up(self) -> bool:
        try:
            self._flush()
        except OSError:
            return False
        return True

    def _flush(self) -> None:
        """One write, so that lines from two processes of a host cannot mix; and all of it or none."""
        with self._lock:
            if self._backlog:
                with open(self.path, "ab", buffering=0) as stream:
                    if (written := stream.write(self._backlog)) < len(self._backlog):
                        stream.truncate(stream.tell() - written)
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path))
                self._backlog = b""

    def sync(self) -> None:
        """Raises unless every line so far would outlast a power cut."""
        self._flush()
        with open(self.path, "ab") as stream:
            os.fsync(stream.fileno())

    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def drop_torn_line(self) -> None:
        """For the holder of the lease, before it appends."""
        if torn := next(self._lines_backward(), b""):
            os.truncate(self.path, self.size() - len(torn))

    def read(self, offset: int = 0) -> Iterator[tuple[Record, int]]:
        """The records from byte `offset`, each with the offset after it."""
        if self.path.exists():
            with open(self.path, "rb") as stream:
                stream.seek(offset)
                for line in stream:
                    if not line.endswith(b"\n"):
                        return
                    offset += len(line)
                    if record := self._record(line):
                        yield record, offset

    def entries(self) -> list[Record]:
        return [record for record, _ in self.read()]

    def backward(self, containing: bytes = b"") -> Iterator[Record]:
        """The records, newest first. It reads as far as it is asked to, and only the lines `containing` a text."""
        lines = self._lines_backward()
        next(lines, None)
        return filter(None, (self._record(line) for line in lines if containing in line))

    def _record(self, line: bytes) -> Record | None:
        entry = _parse(line)
        return self._decode(entry) if entry else None

    def _lines_backward(self) -> Iterator[bytes]:
        """First what follows the last newline, then each line."""
        position, rest = self.size(), b""
        if position:
            with open(self.path, "rb") as stream:
                while position:
                    length = min(_BLOCK, position)
                    position = stream.seek(position - length)
                    rest, *lines = (stream.read(length) + rest).split(b"\n")
                    yield from reversed(lines)
            yield rest


def _parse(line: bytes) -> Entry | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) else None
