"""An append-only JSON Lines file, used for the metrics log and the event log.

A line that is unfinished or damaged is skipped, and does not affect the others.
"""

from __future__ import annotations

import errno
import json
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

from k3train.rundir import identity

_BLOCK = 1 << 16  # Bytes that are read at a time when going backward.
_LONGEST_LINE = 1 << 23  # In bytes. Of a longer line, only the end is read.
_MOST_DIGITS = 20  # In an integer. A line with a longer one counts as damaged.
Entry = dict[str, Any]  # One line's JSON object.
Record = TypeVar("Record")


class Journal(Generic[Record]):
    """A log of records, one a line.

    `encode` turns a record into a JSON object. `decode` does the reverse, and returns None for an invalid one.
    """

    def __init__(self, path: Path, encode: Callable[[Record], Entry], decode: Callable[[Entry], Record | None]) -> None:
        self.path = path
        self._has_written = False
        self._encode = encode
        self._decode = decode
        self._backlog = b""  # Lines that are not written yet.
        self._lock = threading.Lock()

    def append(self, record: Record) -> bool:
        """Appends a record, and returns whether it was written. On a full disk it waits in memory for the next call.

        JSON has no NaN or infinity, so those are written as null.
        """
        entry = self._encode(record)
        plain = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in entry.items()}
        with self._lock:
            self._backlog += json.dumps(plain).encode() + b"\n"
        return self.catch_up()

    def catch_up(self) -> bool:
        """Tries to write the lines that wait in memory, and returns whether none is left."""
        try:
            self._flush()
        except OSError:
            return False
        return True

    def _flush(self) -> None:
        """Writes the backlog whole or not at all. It is one call, so lines from two processes of a host cannot mix."""
        with self._lock:
            if self._backlog:
                self._check_mounted()
                with open(self.path, "ab", buffering=0) as stream:
                    written = stream.write(self._backlog)
                    if written < len(self._backlog):
                        stream.truncate(stream.tell() - written)
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path))
                self._backlog = b""
                self._has_written = True

    def _check_mounted(self) -> None:
        """Raises if the mount is lost. Lines written to the bare mount point would vanish once it is back."""
        if self._has_written and not self.path.exists() and not self.path.with_name(identity.FILE).exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self.path))

    def sync(self) -> None:
        """Writes the backlog and syncs the file to disk. Raises `OSError` if it cannot."""
        self._flush()
        with open(self.path, "ab") as stream:
            os.fsync(stream.fileno())

    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def drop_torn_line(self) -> None:
        """Truncates a last line that a crash left unfinished. The run's lease holder calls it before it appends."""
        size = self.size()
        end = size
        for block in self._blocks_backward(size):
            after_newline = len(block) - block.rfind(b"\n") - 1
            end -= after_newline
            if after_newline < len(block):
                break
        if end < size:
            os.truncate(self.path, end)

    def read(self, offset: int = 0) -> Iterator[tuple[Record, int]]:
        """Yields the records from byte `offset`, each with the offset after it."""
        for line, end in self.lines(offset):
            if record := self._record(line):
                yield record, end

    def lines(self, offset: int = 0) -> Iterator[tuple[bytes, int]]:
        """Yields the finished lines from byte `offset`, each with the offset after it."""
        if self.path.exists():
            with open(self.path, "rb") as stream:
                stream.seek(offset)
                while True:
                    line, length = _next_line(stream)
                    if not line.endswith(b"\n"):
                        return
                    offset += length
                    yield line, offset

    def entries(self) -> list[Record]:
        """Returns all records, oldest first."""
        return [record for record, _ in self.read()]

    def backward(self, containing: bytes = b"", within: int | None = None) -> Iterator[Record]:
        """Yields the records lazily, newest first. Only lines with the text `containing` are parsed.

        With `within`, it stops after about that many bytes.
        """
        lines = self._lines_backward()
        next(lines, None)  # What follows the last newline is unfinished.
        if within is not None:
            lines = _first_bytes(lines, within)
        return filter(None, (self._record(line) for line in lines if containing in line))

    def _record(self, line: bytes) -> Record | None:
        entry = parse_line(line)
        return self._decode(entry) if entry else None

    def _lines_backward(self) -> Iterator[bytes]:
        """Yields what follows the last newline, and then each line from last to first."""
        fragments: list[bytes] = []  # Of a line that spans blocks, last fragment first.
        for block in self._blocks_backward(self.size()):
            first, *lines = block.split(b"\n")
            if lines:
                lines[-1] += b"".join(reversed(fragments))
                fragments = []
                yield from reversed(lines)
            if len(fragments) * _BLOCK < _LONGEST_LINE:
                fragments.append(first)
        yield b"".join(reversed(fragments))

    def _blocks_backward(self, position: int) -> Iterator[bytes]:
        """Yields the file's blocks from byte `position` back to its start."""
        if position:
            with open(self.path, "rb") as stream:
                while position:
                    length = min(_BLOCK, position)
                    position = stream.seek(position - length)
                    yield stream.read(length)


def _first_bytes(lines: Iterator[bytes], size: int) -> Iterator[bytes]:
    """Yields lines until they add up to `size` bytes."""
    for line in lines:
        yield line
        size -= len(line) + 1
        if size <= 0:
            return


def _next_line(stream: IO[bytes]) -> tuple[bytes, int]:
    """Reads a line, and returns it with its full length. Of a very long line, only the end is returned."""
    line = stream.readline(_LONGEST_LINE)
    more = line
    length = len(line)
    while len(more) == _LONGEST_LINE and not more.endswith(b"\n"):
        more = stream.readline(_LONGEST_LINE)
        line = line[-_LONGEST_LINE:] + more
        length += len(more)
    return line, length


def parse_line(line: bytes) -> Entry | None:
    """Returns the JSON object in a line, or None. It skips NUL bytes or half a line that a crash left in front."""
    line = line.rpartition(b"\0")[2]
    # If the whole line is not JSON, a record may have been appended to a torn one. Try from the last '{"'.
    return _parse(line) or _parse(line[max(line.rfind(b'{"'), 0) :])


def _parse(line: bytes) -> Entry | None:
    with suppress(ValueError, RecursionError):
        entry = _DECODER.decode(line.decode())
        return entry if isinstance(entry, dict) else None
    return None


def _parse_integer(digits: str) -> int:
    """Parses an integer. One too long for any writer to make is refused, since it could overflow a float."""
    if len(digits) > _MOST_DIGITS:
        raise ValueError(f"a number has {len(digits)} digits")
    return int(digits)


_DECODER = json.JSONDecoder(parse_int=_parse_integer)
