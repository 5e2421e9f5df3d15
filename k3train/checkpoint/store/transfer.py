"""Gives a run its own copy of another run's checkpoint: by hard links where the file system allows, else by copying.

A committed checkpoint's files are never written again, so two runs can share them, and either may delete its names.
"""

from __future__ import annotations

import errno
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

from k3train.checkpoint.store.shard_copy import copy_shard
from k3train.checkpoint.store.tiers import INDEX, LOCAL, MANIFEST, STATE, Checkpoint, DamagedCheckpoint, file_entry
from k3train.errors import InputError, K3Error
from k3train.storage import LocalPath, StoragePath

_THREADS = 8
_PROGRESS_SECONDS = 0.5


class Transfer:
    """Fills the folder of `target` from `source`, and goes on from whatever an earlier transfer has left there.

    The order is `begin`, `link`, `copy` and `commit`. `manifest` is the source's. `shards` returns the present folder
    of its shard files, which a rollback of its run may move. Pins, milestones and holds stay behind.
    """

    def __init__(
        self, source: Checkpoint, manifest: dict[str, Any], shards: Callable[[], StoragePath], target: Checkpoint
    ) -> None:
        self._source = source
        self._manifest = manifest
        self._shards = shards
        self._target = target
        self._missing: list[str] = []
        self.copied_bytes = 0

    @property
    def missing_bytes(self) -> int:
        """The size of the shard files that the target lacks."""
        return sum(self._manifest["files"][name]["size"] for name in self._missing)

    def begin(self) -> None:
        """Copies the index and the state, and finds out which shard files are missing."""
        folder = self._target.folder
        files = self._manifest["files"]
        (folder / MANIFEST).remove()
        folder.drop_partial_writes()
        if not self._has_state():  # Any shard files are of another checkpoint of this step, from before a rollback.
            folder.remove_tree()
        for name in (INDEX, STATE):
            data = (self._source.folder / name).read_bytes()
            if file_entry(len(data), data) != files[name]:
                raise DamagedCheckpoint(f"{self._source.folder / name} does not match its checksum")
            (folder / name).write_bytes(data)
        sizes = dict(folder.walk())
        self._missing = sorted(name for name, entry in files.items() if sizes.get(name) != entry["size"])

    def _has_state(self) -> bool:
        try:
            self._target.read(STATE, self._manifest)
        except DamagedCheckpoint:
            return False
        return True

    @contextmanager
    def as_if_committed(self) -> Iterator[None]:
        """Lets the block read the target's state as that of a checkpoint, before its shard files have come."""
        self.commit()
        try:
            yield
        finally:
            (self._target.folder / MANIFEST).remove()

    def link(self) -> None:
        """Hard-links the missing shard files, as far as the file system and the files' owner allow."""
        folder = self._shards()
        if self._source.tier == LOCAL or not isinstance(folder, LocalPath):
            return
        # By its descriptor, the folder stays the same one even if its run rolls back and makes this step again.
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)

        def is_linked(name: str) -> bool:
            target = self._target.folder / name
            target.remove()
            try:
                os.link(name, target.path, src_dir_fd=descriptor)
            except FileNotFoundError:
                raise
            except OSError:  # Another file system, one without such links, or a colleague's file.
                return False
            return True

        try:
            if Checkpoint(folder, self._source.step).manifest() != self._manifest:
                raise FileNotFoundError(errno.ENOENT, "it has been replaced", folder.path)
            with ThreadPoolExecutor(_THREADS) as pool:
                linked = list(pool.map(is_linked, self._missing))
        finally:
            os.close(descriptor)
        self._missing = [name for name, done in zip(self._missing, linked, strict=True) if not done]

    def check_space(self) -> None:
        """Refuses a copy for which the target's file system has no room."""
        free = shutil.disk_usage(self._target.folder.path).free
        if free < self.missing_bytes:
            raise InputError(
                f"the checkpoint needs {self.missing_bytes / 1e9:.3g} GB in {self._target.folder}, where "
                f"{free / 1e9:.3g} GB are free. Make room, or choose a run.dir on another file system."
            )

    def copy(self, on_progress: Callable[[int], None]) -> None:
        """Copies and verifies the missing shard files. `on_progress` gets the bytes that are done, twice a second."""
        lock = threading.Lock()
        has_ended = threading.Event()

        def count(size: int) -> None:
            if has_ended.is_set():
                raise K3Error("the copy was cut short")
            with lock:
                self.copied_bytes += size

        def copy_one(name: str) -> None:
            arguments = self._target.folder / name, self._manifest["files"][name], count
            try:
                copy_shard(self._shards() / name, *arguments)
            except FileNotFoundError:  # The folder may have moved just now.
                copy_shard(self._shards() / name, *arguments)

        pool = ThreadPoolExecutor(_THREADS)
        try:
            pending = {pool.submit(copy_one, name) for name in self._missing}
            while pending:
                done, pending = wait(pending, _PROGRESS_SECONDS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                on_progress(self.copied_bytes)
        finally:
            has_ended.set()
            pool.shutdown(cancel_futures=True)
        self._missing = []

    def commit(self) -> None:
        (self._target.folder / MANIFEST).write_json(self._manifest)
