"""The ranks' agreement on a run's checkpoints: committing one, and choosing the one to resume from."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch.distributed as dist

from k3train.checkpoint.index import gather_index
from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.retention import Retention
from k3train.checkpoint.shards import shard_name
from k3train.checkpoint.writer import PieceSaver
from k3train.errors import K3Error
from k3train.model.pieces import Piece
from k3train.rundir import RunDir
from k3train.rundir.checkpoints import INDEX, STATE, Checkpoint, DamagedCheckpoint, file_entry, folders
from k3train.rundir.lease import confirm_lease

T = TypeVar("T")


def _from_first_rank(compute: Callable[[], T]) -> T:
    box: list[Any] = [compute() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box)
    return box[0]


def _to_first_rank(value: T) -> list[T]:
    values: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(value, values)
    return values or []


class CheckpointStore:
    """All ranks call every method together. `pieces` are the live tensors; only rank 0 needs to know `attempt`."""

    def __init__(self, run: RunDir, attempt: int, keep: int, pieces: Mapping[str, Piece]) -> None:
        self._run, self._attempt = run, attempt
        self._saver = PieceSaver(pieces)
        self._index = gather_index(self._saver.written)
        self._retention = Retention(run, keep)

    def close(self) -> None:
        self._retention.close()

    def save(self, step: int, state: dict[str, Any]) -> None:
        checkpoint, began = Checkpoint.of(self._run, step), time.monotonic()
        _from_first_rank(lambda: self._begin(checkpoint))
        name = shard_name(dist.get_rank())
        try:
            entry = self._saver.save(checkpoint.folder / name)
        except OSError as error:
            raise K3Error(f"cannot write {checkpoint.folder / name}: {error.strerror or error}") from None
        files = dict(_to_first_rank((name, entry)))
        _from_first_rank(lambda: self._commit(checkpoint, files, state, began))

    def _begin(self, checkpoint: Checkpoint) -> None:
        confirm_lease(self._run, self._attempt)
        self._run.record(self._attempt, "saving", step=checkpoint.step)
        (self._run.checkpoints / checkpoint.folder.name).mkdir(parents=True)

    def _commit(self, checkpoint: Checkpoint, files: dict[str, Any], state: dict[str, Any], began: float) -> None:
        assert self._index is not None
        for name, data in ((INDEX, self._index), (STATE, json.dumps(state, indent=1).encode())):
            (checkpoint.folder / name).write_bytes(data)
            files[name] = file_entry(len(data), data)
        self._run.metrics.sync()  # No step before a checkpoint is ever replayed, so its line must not be lost.
        confirm_lease(self._run, self._attempt)
        checkpoint.commit(files, self._attempt)
        size = sum(entry["size"] for entry in files.values())
        self._run.record(
            self._attempt, "checkpoint", step=checkpoint.step, bytes=size, seconds=time.monotonic() - began
        )
        self._retention.prune()

    def resume(self, load: Callable[[CheckpointReader], None]) -> int:
        """Calls `load` on each checkpoint, newest first, until one is whole on every rank. Gives its step, or 0."""
        found = _from_first_rank(lambda: [(c.step, c.is_committed()) for c in reversed(folders(self._run))])
        resumed, skipped = 0, dict[int, str | None]()
        for step, is_committed in found:
            damage = self._try(step, load) if is_committed else None
            if is_committed and damage is None:
                resumed = step
                break
            skipped[step] = damage
        if not resumed and any(skipped.values()):
            raise K3Error(
                f"every checkpoint of {self._run} is damaged: {'; '.join(filter(None, skipped.values()))}. "
                f"Restore one, or move {self._run.checkpoints} away to start from step 1."
            )
        _from_first_rank(lambda: self._clear(skipped))
        return resumed

    def _try(self, step: int, load: Callable[[CheckpointReader], None]) -> str | None:
        damage = None
        try:
            load(CheckpointReader(Checkpoint.of(self._run, step)))
        except DamagedCheckpoint as error:
            damage = str(error)
        reports = _to_first_rank(damage)
        return _from_first_rank(lambda: next(filter(None, reports), None))

    def _clear(self, skipped: Mapping[int, str | None]) -> None:
        confirm_lease(self._run, self._attempt)
        for step, damage in skipped.items():
            reason = damage or "it has no manifest, so its save never finished"
            self._run.record(self._attempt, "checkpoint_skipped", step=step, reason=reason)
            if damage:
                self._retention.set_aside(Checkpoint.of(self._run, step), self._attempt)
            else:
                self._retention.discard(Checkpoint.of(self._run, step))
