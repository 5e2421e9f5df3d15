"""An append-only file of JSON lines. A line that is unfinished or damaged is skipped, and costs no other."""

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

_BLOCK = 1 << 16
_LONGEST_LINE = 1 << 23  # Of a longer one, only the end is read.
_MOST_DIGITS = 20
Entry = dict[str, Any]
Record = TypeVar("Record")


class Journal(Generic[Record]):
    """A journal of records. `decode` gives None for a line that is not one."""

    def __init__(self, path: Path, encode: Callable[[Record], Entry], decode: Callable[[Entry], Record | None]) -> None:
        self.path = path
        self._has_written = False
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
                self._check_mounted()
                with open(self.path, "ab", buffering=0) as stream:
                    if (written := stream.write(self._backlog)) < len(self._backlog):
                        stream.truncate(stream.tell() - written)
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path))
                self._backlog = b""
                self._has_written = True

    def _check_mounted(self) -> None:
        """Lines that went into the bare folder under a lost mount would be gone once that is back."""
        if self._has_written and not self.path.exists() and not self.path.with_name(identity.FILE).exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self.path))

    def sync(self) -> None:
        """Raises unless every line so far would outlast a power cut."""
        self._flush()
        with open(self.path, "ab") as stream:
            os.fsync(stream.fileno())

    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def drop_torn_line(self) -> None:
        """For the holder of the lease, before it appends."""
        size = end = self.size()
        for block in self._blocks_backward(size):
            after_newline = len(block) - block.rfind(b"\n") - 1
            end -= after_newline
            if after_newline < len(block):
                break
        if end < size:
            os.truncate(self.path, end)

    def read(self, offset: int = 0) -> Iterator[tuple[Record, int]]:
        """The records from byte `offset`, each with the offset after it."""
        for line, end in self.lines(offset):
            if record := self._record(line):
                yield record, end

    def lines(self, offset: int = 0) -> Iterator[tuple[bytes, int]]:
        """The finished lines from byte `offset`, each with the offset after it."""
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
        return [record for record, _ in self.read()]

    def backward(self, containing: bytes = b"") -> Iterator[Record]:
        """The records, newest first. It reads as far as it is asked to, and only the lines `containing` a text."""
        lines = self._lines_backward()
        next(lines, None)
        return filter(None, (self._record(line) for line in lines if containing in line))

    def _record(self, line: bytes) -> Record | None:
        entry = parse_line(line)
        return self._decode(entry) if entry else None

    def _lines_backward(self) -> Iterator[bytes]:
        """First what follows the last newline, then each line."""
        pieces: list[bytes] = []  # Of the line that the last block began in, its end first.
        for block in self._blocks_backward(self.size()):
            first, *lines = block.split(b"\n")
            if lines:
                lines[-1] += b"".join(reversed(pieces))
                pieces = []
                yield from reversed(lines)
            if len(pieces) * _BLOCK < _LONGEST_LINE:
                pieces.append(first)
        yield b"".join(reversed(pieces))

    def _blocks_backward(self, position: int) -> Iterator[bytes]:
        if position:
            with open(self.path, "rb") as stream:
                while position:
                    length = min(_BLOCK, position)
                    position = stream.seek(position - length)
                    yield stream.read(length)


def _next_line(stream: IO[bytes]) -> tuple[bytes, int]:
    """A line, or the end of a very long one, and its whole length."""
    line = more = stream.readline(_LONGEST_LINE)
    length = len(line)
    while len(more) == _LONGEST_LINE and not more.endswith(b"\n"):
        more = stream.readline(_LONGEST_LINE)
        line = line[-_LONGEST_LINE:] + more
        length += len(more)
    return line, length


def parse_line(line: bytes) -> Entry | None:
    """The object in a line. A crash can leave NUL bytes or half a line in front of one that is whole."""
    line = line.rpartition(b"\0")[2]
    return _parse(line) or _parse(line[max(line.rfind(b'{"'), 0) :])


def _parse(line: bytes) -> Entry | None:
    with suppress(ValueError, RecursionError):
        entry = _DECODER.decode(line.decode())
        return entry if isinstance(entry, dict) else None
    return None


def _whole_number(digits: str) -> int:
    """Refuses one that no writer makes, and that arithmetic on floats could not take."""
    if len(digits) > _MOST_DIGITS:
        raise ValueError(f"a number has {len(digits)} digits")
    return int(digits)


_DECODER = json.JSONDecoder(parse_int=_whole_number)
