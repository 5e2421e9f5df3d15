"""Keeps a task's parsed problems in an unnamed temporary file that a rank's workers share.

So no worker holds the problems in memory, and a new worker does not read the source again. The file has a header, the
rows as JSON, their offsets, and its findings as JSON. The header is written last, so a file whose writer died
still counts as empty.
"""

from __future__ import annotations

import fcntl
import os
import struct
import tempfile
from array import array
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import orjson

from k3train.errors import InputError
from k3train.posttrain.environments.protocol import Message

_HEADER = struct.Struct("=QQQ")  # The number of rows, where their offsets begin, and the size of the findings.
_ROW_BOUNDS = struct.Struct("=QQ")  # Two neighbouring offsets.
_OFFSET_BYTES = 8


class ProblemRow(NamedTuple):
    """One single-turn problem, with the answers that are accepted."""

    prompt: str | list[Message]
    answers: list[str]
    name: str | None = None  # The id that its file gives it.
    reference_length: float | None = None

    @property
    def has_image(self) -> bool:
        """Whether the prompt has an image. Only then is the content of a message a list of parts."""
        return not isinstance(self.prompt, str) and any(isinstance(each["content"], list) for each in self.prompt)


class ProblemSource(Protocol):
    """What fills a cache. `unread` names the fields that had no effect, and is complete once `rows` is exhausted."""

    unread: set[str]

    def rows(self) -> Iterable[ProblemRow]: ...


def _lock(descriptor: int) -> bool:
    """Waits for an exclusive lock on a file. Returns False if its file system has no locks."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
    except OSError:
        return False
    return True


class ProblemCache:
    """A read-only sequence of problems on disk.

    `shared` is the descriptor of a file that several processes have. The first of them calls `open_source` and fills
    the file, while the others wait. With None, this process fills a file of its own.
    """

    def __init__(self, open_source: Callable[[], ProblemSource], shared: int | None) -> None:
        if shared is not None and not _lock(shared):
            shared = None  # TMPDIR is on a file system without locks, so each process fills a file of its own.
        self._file = tempfile.TemporaryFile() if shared is None else open(os.dup(shared), "r+b")  # noqa: SIM115
        try:
            # A header that is missing or all zeros means that no process has filled the file yet.
            if not any(self._read(0, _HEADER.size)):
                self._fill(open_source())
        except OSError as error:
            where = tempfile.gettempdir()
            raise InputError(
                f"the problems cannot be kept in {where} ({error}). Set TMPDIR to a larger disk."
            ) from None
        finally:
            if shared is not None:
                fcntl.lockf(shared, fcntl.LOCK_UN)
        self._count, self._offsets_start, findings_size = _HEADER.unpack(self._read(0, _HEADER.size))
        findings = orjson.loads(self._read(self._offsets_start + _OFFSET_BYTES * (self._count + 1), findings_size))
        self.unread_fields: list[str] = findings["unread_fields"]
        self.first_with_image: int | None = findings["first_with_image"]  # The index of a row.

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> ProblemRow:
        index = range(self._count)[index]  # Checks the bounds, as a list would.
        begin, end = _ROW_BOUNDS.unpack(self._read(self._offsets_start + _OFFSET_BYTES * index, _ROW_BOUNDS.size))
        return ProblemRow(*orjson.loads(self._read(begin, end - begin)))

    def _read(self, position: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, position)

    def _fill(self, source: ProblemSource) -> None:
        offsets = array("Q", [_HEADER.size])
        os.lseek(self._file.fileno(), _HEADER.size, os.SEEK_SET)  # The processes share one file position.
        first_with_image = None
        for index, row in enumerate(source.rows()):
            if first_with_image is None and row.has_image:
                first_with_image = index
            offsets.append(offsets[-1] + self._file.write(orjson.dumps(tuple(row))))
        self._file.write(offsets)
        findings = {"unread_fields": sorted(source.unread), "first_with_image": first_with_image}
        findings_size = self._file.write(orjson.dumps(findings))
        self._file.flush()
        os.pwrite(self._file.fileno(), _HEADER.pack(len(offsets) - 1, offsets[-1], findings_size), 0)
