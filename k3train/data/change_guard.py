"""Detects a dataset that is replaced or overwritten while a run reads it."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

from k3train.data.manifest import MANIFEST, Manifest
from k3train.errors import InputError
from k3train.storage import Stamp, StoragePath

# How far the storage's clock may lag this machine's.
_CLOCK_SKEW_SECONDS = 2.0
# Once this many bytes have passed their checksums, probably only the shards' modification times have changed. No more
# shards are then checked, since checking all would stall every step.
_MOST_CHECKED_BYTES = 1 << 30


class ChangeGuard:
    """Reads a dataset's shards, and raises `InputError` if they are not those of the dataset that was opened.

    A replaced folder shows in the manifest's fingerprint. A shard that is overwritten before the manifest shows in its
    modification time, and `is_intact` then compares it with its checksum. Each version of each shard is checked once.
    Any thread may call the guard.
    """

    def __init__(self, folder: StoragePath, fingerprint: str, is_intact: Callable[[StoragePath], bool]) -> None:
        self._folder = folder
        self._fingerprint = fingerprint
        self._is_intact = is_intact
        self._opened_at = time.time()
        self._checked_bytes = 0
        self._trusted: dict[str, Stamp | None] = {}  # The version of each file that was last checked, by its path.

    def read_range(self, shard: StoragePath, start: int, length: int) -> bytes:
        """Reads like `StoragePath.read_range`, and checks the shard if it is new to the guard or has changed."""
        try:
            data, stamp = shard.read_stamped(start, length)
        except OSError:
            self.check_manifest()
            raise
        known = self._trusted.get(shard.path)
        if stamp is None or stamp != known:
            self.check_manifest()
            is_recent = stamp is None or stamp.modified > self._opened_at - _CLOCK_SKEW_SECONDS
            # A shard that is seen for the first time, and is older than the guard, needs no checksum.
            if (known or is_recent) and self._checked_bytes < _MOST_CHECKED_BYTES:
                self._check_shard(shard)
            self._trusted[shard.path] = stamp
        return data

    def _check_shard(self, shard: StoragePath) -> None:
        with suppress(FileNotFoundError, InputError):
            if self._is_intact(shard):
                self._checked_bytes += shard.size()
                return
        self.check_manifest()
        raise self._changed(f"its shard {shard} is damaged or was overwritten")

    def check_manifest(self) -> None:
        """Raises if the folder holds another dataset, or none. An unchanged manifest costs a one-byte read."""
        file = self._folder / MANIFEST
        try:
            stamp = file.read_stamped(0, 1)[1]
            if stamp and stamp == self._trusted.get(file.path):
                return
            found = Manifest.read(self._folder).fingerprint
        except (FileNotFoundError, NotADirectoryError):
            raise self._changed(f"its {MANIFEST} is missing", missing=file) from None
        except InputError as error:
            raise self._changed(f"its {MANIFEST} is missing or damaged", missing=error.missing) from None
        if found != self._fingerprint:
            raise self._changed(f"its fingerprint was {self._fingerprint[:8]}, and is now {found[:8]}")
        self._trusted[file.path] = stamp

    def _changed(self, finding: str, missing: object = None) -> InputError:
        return InputError(f"the dataset {self._folder} has changed while it was in use: {finding}", missing=missing)
