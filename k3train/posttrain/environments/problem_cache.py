"""Rows of JSON in a file without a name, so that a worker holds none in memory and a new one reads none again.

The file is a header (the number of rows, and where their offsets begin), the rows, and the offsets.
"""

from __future__ import annotations

import fcntl
import os
import struct
import tempfile
from array import array
from collections.abc import Callable, Iterable
from typing import Any

import orjson

from k3train.errors import InputError

_PAIR = struct.Struct("=QQ")


def _lock(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
    except OSError:
        return False
    return True


class ProblemCache:
    def __init__(self, rows: Callable[[], Iterable[Any]], shared: int | None) -> None:
        """Of the processes that have the file `shared`, the first fills it."""
        if shared is not None and not _lock(shared):
            shared = None  # TMPDIR is on a file system without locks, so each process fills a file of its own.
        self._file = tempfile.TemporaryFile() if shared is None else open(os.dup(shared), "r+b")  # noqa: SIM115
        try:
            if not any(os.pread(self._file.fileno(), _PAIR.size, 0)):
                self._fill(rows())
        except OSError as error:
            where = tempfile.gettempdir()
            raise InputError(
                f"the problems cannot be kept in {where} ({error}). Set TMPDIR to a larger disk."
            ) from None
        finally:
            if shared is not None:
                fcntl.lockf(shared, fcntl.LOCK_UN)
        self._count, self._offsets = self._pair(0)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        begin, end = self._pair(self._offsets + 8 * range(self._count)[index])
        return orjson.loads(os.pread(self._file.fileno(), end - begin, begin))

    def _pair(self, at: int) -> tuple[int, ...]:
        return _PAIR.unpack(os.pread(self._file.fileno(), _PAIR.size, at))

    def _fill(self, rows: Iterable[Any]) -> None:
        offsets = array("Q", [_PAIR.size])
        os.lseek(self._file.fileno(), _PAIR.size, os.SEEK_SET)  # The processes share one position.
        for row in rows:
            offsets.append(offsets[-1] + self._file.write(orjson.dumps(row)))
        self._file.write(offsets)
        self._file.flush()
        os.pwrite(self._file.fileno(), _PAIR.pack(len(offsets) - 1, offsets[-1]), 0)
