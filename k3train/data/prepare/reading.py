"""What the reader of each format knows of the file that it reads."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from k3train.data.prepare.inputs import Input
from k3train.data.prepare.records import Record, refuse
from k3train.errors import InputError

SKIP_BAD_FIX = "Correct it, or pass --skip-bad to leave such records out."


@dataclass
class FileReading:
    file: Input
    main_fields: Collection[str]  # A record needs one of these. They show which line of a table is its header.
    wanted_fields: Collection[str] | None = None  # The only columns that are worth loading, if not all are.
    exact: bool = True  # Whether whole numbers beyond 64 bits must stay whole.
    skip_bad: bool = False
    fix: str = SKIP_BAD_FIX
    position: Callable[[], int] = lambda: 0  # About how many of the file's bytes have been read.

    def check_may_skip(self, place: str, reason: str) -> None:
        """Ends the reading at a record that is past its size limit, unless `skip_bad` asks for what follows it."""
        if not self.skip_bad:
            raise InputError(f"{self.file.location}{place}: {reason}. {self.fix}")

    def too_large(self, place: str, size: int, reason: str) -> Record:
        self.check_may_skip(place, reason)
        return Record(place, size, partial(refuse, reason))
