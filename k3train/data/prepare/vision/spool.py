"""Keeps the patches of a video in a temporary file until they are written, so that no video has to fit in memory."""

from __future__ import annotations

import os
import tempfile
import weakref
from dataclasses import dataclass

import numpy as np

from k3train.data.dataset import PATCH_SHAPE, PATCHES_PER_TOKEN, MediaItem
from k3train.errors import InputError

_IN_MEMORY_BYTES = 4 << 20


class Spool:
    """A temporary file for the patches of one video. It has no name, and is gone with the last of its items."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def keep(self, item: MediaItem) -> SpooledItem:
        """Writes an item's patches to the file, and returns a stand-in that reads them back."""
        try:
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(item.patches.tobytes())
        except OSError as error:
            raise InputError(
                f"a video's frames cannot be kept in {tempfile.gettempdir()} ({error}). Set TMPDIR to a larger disk, "
                "or lower --max-patches or --workers."
            ) from None
        return SpooledItem(item.grid, self, start, item.patches.nbytes)

    def read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)


@dataclass(frozen=True)
class SpooledItem:
    """A `MediaItem` whose patches are read from a `Spool` when they are asked for."""

    grid: tuple[int, int, int]
    spool: Spool
    start: int
    size: int

    @property
    def tokens(self) -> int:
        return self.grid[1] * self.grid[2] // PATCHES_PER_TOKEN

    @property
    def patches(self) -> np.ndarray:
        return np.frombuffer(self.spool.read(self.start, self.size), np.uint8).reshape(-1, *PATCH_SHAPE)
