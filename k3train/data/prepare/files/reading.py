"""The options and the progress that `read_records` shares with the reader of each file format."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from k3train.data.prepare.files.inputs import Input
from k3train.data.prepare.records import Record, refuse
from k3train.errors import InputError

SKIP_BAD_FIX = "Correct it, or pass --skip-bad to leave such records out."


@dataclass
class FileReading:
    """One pass over one input file."""

    file: Input
    main_fields: Collection[str]  # A record needs one of these. They show which line of a table is its header.
    wanted_fields: Collection[str] | None = None  # The only columns that are worth loading, if not all are.
    exact: bool = True  # Whether integers beyond 64 bits must be kept exactly, which is slower.
    skip_bad: bool = False
    fix: str = SKIP_BAD_FIX  # The advice in the error for a record that is too large.
    position: Callable[[], int] = lambda: 0  # About how many of the file's bytes have been read.

    def check_may_skip(self, place: str, reason: str) -> None:
        """Raises for a record that is past its size limit, unless `skip_bad` asks to read on to the next one."""
        if not self.skip_bad:
            raise InputError(f"{self.file.location}{place}: {reason}. {self.fix}")

    def too_large(self, place: str, size: int, reason: str) -> Record:
        """Returns a broken record in place of one that is past its size limit, or raises as `check_may_skip`."""
        self.check_may_skip(place, reason)
        return Record(place, size, partial(refuse, reason))
