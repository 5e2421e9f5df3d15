"""An append-only file of JSON lines. A line that a kill left unfinished is never read."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_BLOCK = 1 << 16
Entry = dict[str, Any]


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, entry: Entry) -> None:
        """One write, so that lines from two processes of a host cannot mix. JSON has no NaN, so null stands for it."""
        plain = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in entry.items()}
        with open(self.path, "ab") as stream:
            stream.write(json.dumps(plain).encode() + b"\n")

    def sync(self) -> None:
        with open(self.path, "ab") as stream:
            os.fsync(stream.fileno())

    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def drop_torn_line(self) -> None:
        """For the holder of the lease, before it appends."""
        if torn := next(self._lines_backward(), b""):
            os.truncate(self.path, self.size() - len(torn))

    def read(self, offset: int = 0) -> Iterator[tuple[Entry, int]]:
        """The entries from byte `offset`, each with the offset after it."""
        if self.path.exists():
            with open(self.path, "rb") as stream:
                stream.seek(offset)
                for line in stream:
                    if not line.endswith(b"\n"):
                        return
                    offset += len(line)
                    if entry := _parse(line):
                        yield entry, offset

    def entries(self) -> list[Entry]:
        return [entry for entry, _ in self.read()]

    def backward(self) -> Iterator[Entry]:
        """Newest first. It reads only as far as it is asked to."""
        lines = self._lines_backward()
        next(lines, None)
        return filter(None, map(_parse, lines))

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
    except ValueError:
        return None
    return entry if isinstance(entry, dict) else None
