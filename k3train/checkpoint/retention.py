"""Removes the checkpoints that are no longer needed, without making a step wait."""

from __future__ import annotations

import os
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor

from k3train.rundir import RunDir
from k3train.rundir.checkpoints import Checkpoint, folders

_TRASH = ".trash-"


class Retention:
    def __init__(self, run: RunDir, keep: int) -> None:
        self._run, self._keep = run, keep
        self._deleter = ThreadPoolExecutor(1, "k3-delete")

    def prune(self) -> None:
        """Keeps the newest committed checkpoints. An unfinished folder never counts as one."""
        everything = folders(self._run)
        kept = [checkpoint for checkpoint in everything if checkpoint.is_committed()][-self._keep :]
        for checkpoint in everything:
            if kept and checkpoint.step < kept[-1].step and checkpoint not in kept:
                self.discard(checkpoint)

    def discard(self, checkpoint: Checkpoint) -> None:
        """A rename takes it away at once, so no one sees half of it. The slow part follows in the background."""
        os.rename(checkpoint.folder.path, self._run.checkpoints / f"{_TRASH}{uuid.uuid4().hex}")
        self._deleter.submit(self._empty_trash)

    def set_aside(self, checkpoint: Checkpoint, attempt: int) -> None:
        """A damaged checkpoint is kept for whoever wants to look, where it cannot pass for a good one."""
        os.rename(checkpoint.folder.path, self._run.checkpoints / f"damaged-{checkpoint.step:08d}-attempt-{attempt}")

    def _empty_trash(self) -> None:
        for folder in self._run.checkpoints.glob(f"{_TRASH}*"):
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        self._deleter.shutdown()
