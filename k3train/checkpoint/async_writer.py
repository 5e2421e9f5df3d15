"""Writes and uploads one rank's shard file in a background thread, while training goes on.

The file is written from the *snapshot*, a copy of the rank's tensors in host memory, to one or more *tiers*: ``local``
(this node and a peer node), ``shared`` (the run directory) and ``remote`` (usually S3). The rank then posts a *receipt*
with the outcome, which rank 0 needs in order to commit the checkpoint.
"""

from __future__ import annotations

import errno
import shutil
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import IO, Any, NamedTuple

import torch.distributed as dist

from k3train.checkpoint.coordination import Receipt, StoreGather, StoreScatter, TurnQueue
from k3train.checkpoint.local_tier import LocalTier
from k3train.checkpoint.peer_server import PeerFile
from k3train.checkpoint.shards import ShardFile, Snapshot, shard_name
from k3train.checkpoint.store.tiers import LOCAL, REMOTE, SHARED, Checkpoint, DamagedCheckpoint, Tier
from k3train.config import Config
from k3train.config.resilience import CheckpointConfig
from k3train.rundir.reporter import RankReporter
from k3train.storage import StoragePath, locate
from k3train.storage.timeouts import while_progressing

_BLOCK_BYTES = 16 << 20
# Errors that point to this node's mount. EIO is not one: a failing server of a parallel file system gives it to nodes
# at random.
_LOST_MOUNT_ERRORS = (errno.ENOENT, errno.EACCES, errno.EROFS, errno.ESTALE, errno.ENOTCONN, errno.ESHUTDOWN)


class UploadAssignment(NamedTuple):
    """One rank's part of an upload, as rank 0 assigns it."""

    folder: str  # The checkpoint's folder in the remote tier.
    place: int  # The rank's place in the `TurnQueue`.
    entries: dict[str, Any]  # The manifest entry of each shard file that it is to send. There may be none.


def upload_assignments(serial: int) -> StoreScatter:
    """Returns the channel by which each rank gets its `UploadAssignment` for upload number `serial`."""
    return StoreScatter(f"k3/{REMOTE}/{serial}/shares")


def upload_turns(serial: int, settings: CheckpointConfig) -> TurnQueue:
    """Returns the queue that limits how many ranks send at once in upload number `serial`."""
    return TurnQueue(f"k3/{REMOTE}/{serial}/turns", settings.remote_ranks)


class AsyncShardWriter:
    """Does this rank's part of each save and upload. Whatever happens, it ends by posting a `Receipt` for rank 0."""

    def __init__(
        self, config: Config, reporter: RankReporter, snapshot: Snapshot, local_tier: LocalTier | None
    ) -> None:
        self._config = config
        self._reporter = reporter
        self._snapshot = snapshot
        self._local_tier = local_tier
        self._file_name = shard_name(dist.get_rank())
        self._shared = Tier.shared(reporter.run)

    @contextmanager
    def _receipt(self, tier: str, serial: int) -> Iterator[Receipt]:
        """Yields a receipt to fill in, and posts it when the block ends. An exception becomes its ``error``."""
        receipt: Receipt = {"node": self._reporter.node}
        try:
            yield receipt
        except Exception as error:
            self._reporter.log(traceback.format_exc())
            receipt["error"] = f"raised {error!r}"
        finally:
            StoreGather(tier, serial).post(receipt)

    def save(self, step: int, serial: int, tiers: Sequence[str]) -> None:
        """Writes the snapshot to each of `tiers`, as save number `serial`.

        If the local tier is among them, the slow shared write copies from the node's own file. That frees the snapshot
        for the next save sooner.
        """
        timeout = self._config.resilience.save_timeout_seconds
        entry = None
        local_copy = None
        with ExitStack() as stack:
            for tier in tiers:
                activity = f"its {tier} save of step {step}"
                with self._receipt(tier, serial) as receipt, self._reporter.deadline(activity, timeout):
                    # The checksums are computed once, for the first tier.
                    entry = entry or self._snapshot.seal()
                    receipt["entry"] = entry
                    if tier == SHARED:
                        receipt.update(self._write_shared(step, local_copy))
                    else:
                        own_file = self._write_local(step, receipt)
                        if own_file and SHARED in tiers:
                            with suppress(OSError):  # Once it is open, it can be read even if it is pruned.
                                local_copy = stack.enter_context(own_file.open())
                    receipt["frees_snapshot"] = tier == LOCAL and local_copy is not None

    def _write_local(self, step: int, receipt: Receipt) -> StoragePath | None:
        """Writes the shard file on this node and on its peer, and returns this node's file if that was written.

        One copy is enough to commit, so `receipt` gets an error only if both fail.
        """
        assert self._local_tier is not None
        own_file = self._local_tier.own_file(step, self._file_name)
        files: list[StoragePath | PeerFile] = [own_file, *self._local_tier.peer_files(step, self._file_name)]
        errors = {}
        for file in files:
            try:
                file.write_bytes(self._snapshot.bytes)
            except OSError as error:
                errors[file] = _describe_failure("write", file, error)
        if len(errors) == len(files):
            receipt["error"] = "; ".join(errors.values())
        elif errors:
            receipt["warning"] = "; ".join(errors.values())
        return None if own_file in errors else own_file

    def _write_shared(self, step: int, local_copy: IO[bytes] | None) -> Receipt:
        """Writes the shard file to the run directory, from `local_copy` or else the snapshot. Returns any error."""
        file = self._shared.at(step).folder / self._file_name
        try:
            self._reporter.run.check_mounted()
            with file.create() as stream:
                if local_copy:
                    shutil.copyfileobj(local_copy, stream, _BLOCK_BYTES)
                else:
                    stream.write(self._snapshot.bytes)
        except OSError as error:
            lost_mount = error.errno in _LOST_MOUNT_ERRORS or not self._reporter.run.is_mounted()
            return {"error": _describe_failure("write", file, error), "lost_mount": lost_mount}
        return {}

    def upload(self, step: int, serial: int) -> None:
        """Waits for this rank's turn in upload number `serial`, and sends the shard files that are assigned to it."""
        turns = upload_turns(serial, self._config.checkpoint)
        with self._receipt(REMOTE, serial) as receipt:
            assignment = UploadAssignment(*upload_assignments(serial).take(dist.get_rank()))
            if not (assignment.entries and turns.wait(assignment.place)):
                return
            has_failed = True
            try:
                receipt.update(self._send(self._shared.at(step), locate(assignment.folder), assignment.entries))
                has_failed = "sent" not in receipt
            finally:
                turns.end(failed=has_failed)

    def _send(self, checkpoint: Checkpoint, folder: StoragePath, entries: dict[str, Any]) -> Receipt:
        """Uploads shard files to `folder` until one fails, and returns the outcome."""
        seconds = self._config.checkpoint.remote_timeout_seconds
        for name, entry in entries.items():
            target = folder / name
            try:
                while_progressing(seconds, "it", partial(_send_shard, checkpoint, name, entry, target))
            except DamagedCheckpoint as error:
                return {"damage": f"found that {error}"}
            except OSError as error:
                return {"error": _describe_failure("upload", target, error)}
        return {"sent": list(entries)}


def _send_shard(
    checkpoint: Checkpoint, name: str, entry: dict[str, Any], target: StoragePath, on_progress: Callable[[], None]
) -> None:
    """Verifies a shard file against its checksums, and then uploads it."""
    file = checkpoint.folder / name
    try:
        ShardFile(file, entry).verify(on_progress)
    except DamagedCheckpoint:
        if not checkpoint.is_committed():  # This node has lost the mount.
            raise OSError(f"it does not see {checkpoint.folder}") from None
        raise
    target.copy_from(file.path, on_progress)


def _describe_failure(verb: str, file: object, error: OSError) -> str:
    return f"cannot {verb} {file}: {error.strerror or str(error).removeprefix(f'{file}: ')}"
