"""One rank's part of a save or an upload, beside the steps. Each part ends in a receipt, whatever happens."""

from __future__ import annotations

import errno
import shutil
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import IO, Any

import torch.distributed as dist

from k3train.checkpoint.coordination import Receipt, StoreGather, StoreScatter, Turns
from k3train.checkpoint.local_tier import LocalTier
from k3train.checkpoint.shards import ShardFile, Snapshot, shard_name
from k3train.checkpoint.store.tiers import LOCAL, REMOTE, SHARED, Checkpoint, DamagedCheckpoint, Tier
from k3train.config import Config
from k3train.config.resilience import CheckpointConfig
from k3train.rundir.reporter import RankReporter
from k3train.storage import StoragePath, locate
from k3train.storage.timeouts import while_progressing

_BLOCK = 16 << 20
# Not a full disk, nor EIO: one failing server of a parallel file system gives that to nodes at random.
_OF_A_MOUNT = (errno.ENOENT, errno.EACCES, errno.EROFS, errno.ESTALE, errno.ENOTCONN, errno.ESHUTDOWN)


def upload_shares(serial: int) -> StoreScatter:
    """For each rank: the remote folder, its place in the queue, and its own lines of the manifest."""
    return StoreScatter(f"k3/{REMOTE}/{serial}/shares")


def upload_turns(serial: int, settings: CheckpointConfig) -> Turns:
    return Turns(f"k3/{REMOTE}/{serial}/turns", settings.remote_ranks)


class AsyncShardWriter:
    def __init__(self, config: Config, link: RankReporter, snapshot: Snapshot, nodes: LocalTier | None) -> None:
        self._config = config
        self._link = link
        self._snapshot = snapshot
        self._nodes = nodes
        self._name = shard_name(dist.get_rank())
        self._shared = Tier.shared(link.run)

    @contextmanager
    def _receipt(self, tier: str, serial: int) -> Iterator[Receipt]:
        receipt: Receipt = {"node": self._link.node}
        try:
            yield receipt
        except Exception as error:
            self._link.log(traceback.format_exc())
            receipt["error"] = f"raised {error!r}"
        finally:
            StoreGather(tier, serial).post(receipt)

    def save(self, step: int, serial: int, tiers: Sequence[str]) -> None:
        """The slow shared write reads the node's own file where there is one, which frees the snapshot for the next."""
        entry = None
        own = None
        with ExitStack() as stack:
            for tier in tiers:
                activity = f"its {tier} save of step {step}"
                allowance = self._link.deadline(activity, self._config.resilience.save_timeout_seconds)
                with self._receipt(tier, serial) as receipt, allowance:
                    receipt["entry"] = entry = entry or self._snapshot.seal()
                    if tier == SHARED:
                        receipt |= self._write_shared(step, own)
                    elif self._write_local(step, receipt) and SHARED in tiers:
                        assert self._nodes is not None
                        with suppress(OSError):
                            own = stack.enter_context(self._nodes.own(step, self._name).open())
                    receipt["frees_snapshot"] = tier == LOCAL and own is not None

    def _write_local(self, step: int, receipt: Receipt) -> bool:
        """One of the two copies is enough to commit. Gives whether this node has its own."""
        assert self._nodes is not None
        files = [self._nodes.own(step, self._name), *self._nodes.peers(step, self._name)]
        errors = {}
        for index, file in enumerate(files):
            try:
                file.write_bytes(self._snapshot.bytes)  # type: ignore[attr-defined]
            except OSError as error:
                errors[index] = _cannot("write", file, error)
        if errors:
            receipt["error" if len(errors) == len(files) else "warning"] = "; ".join(errors.values())
        return 0 not in errors

    def _write_shared(self, step: int, own: IO[bytes] | None) -> Receipt:
        file = self._shared.at(step).folder / self._name
        try:
            self._link.run.check_mounted()
            with file.create() as stream:
                shutil.copyfileobj(own, stream, _BLOCK) if own else stream.write(self._snapshot.bytes)
        except OSError as error:
            lost_mount = error.errno in _OF_A_MOUNT or not self._link.run.is_mounted()
            return {"error": _cannot("write", file, error), "lost_mount": lost_mount}
        return {}

    def upload(self, step: int, serial: int) -> None:
        """Sends this rank's share, when its turn has come."""
        turns = upload_turns(serial, self._config.checkpoint)
        with self._receipt(REMOTE, serial) as receipt:
            url, place, entries = upload_shares(serial).take(dist.get_rank())
            if not (entries and turns.wait(place)):
                return
            has_failed = True
            try:
                receipt |= self._send(self._shared.at(step), locate(url), entries)
                has_failed = "sent" not in receipt
            finally:
                turns.end(failed=has_failed)

    def _send(self, checkpoint: Checkpoint, folder: StoragePath, entries: dict[str, Any]) -> Receipt:
        seconds = self._config.checkpoint.remote_timeout_seconds
        for name, entry in entries.items():
            target = folder / name
            try:
                while_progressing(seconds, "it", partial(_send_shard, checkpoint, name, entry, target))
            except DamagedCheckpoint as error:
                return {"damage": f"found that {error}"}
            except OSError as error:
                return {"error": _cannot("upload", target, error)}
        return {"sent": list(entries)}


def _send_shard(
    checkpoint: Checkpoint, name: str, entry: dict[str, Any], target: StoragePath, on_progress: Callable[[], None]
) -> None:
    """Nothing is sent that does not match its checksums."""
    file = checkpoint.folder / name
    try:
        ShardFile(file, entry).verify(on_progress)
    except DamagedCheckpoint:
        if not checkpoint.is_committed():  # This node has lost the mount.
            raise OSError(f"it does not see {checkpoint.folder}") from None
        raise
    target.copy_from(file.path, on_progress)


def _cannot(verb: str, file: object, error: OSError) -> str:
    return f"cannot {verb} {file}: {error.strerror or str(error).removeprefix(f'{file}: ')}"
