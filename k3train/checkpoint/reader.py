"""Loads any tensor shards from a checkpoint, whatever parallel layout wrote it, and verifies what it reads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from k3train.checkpoint.dcp import load_shards
from k3train.checkpoint.index import CheckpointIndex
from k3train.checkpoint.shards import ShardFile
from k3train.checkpoint.store.tiers import INDEX, LOCAL, STATE, Checkpoint, DamagedCheckpoint
from k3train.model.shard import TensorShard
from k3train.storage import Readable, StoragePath

# Returns the copies of a shard file, given its name, in the order in which to try them.
Copies = Callable[[str], Sequence[Readable]]


class UnreadableCheckpoint(OSError):
    """The storage failed during a read. The checkpoint itself may be intact."""


@dataclass(frozen=True)
class CheckpointMetadata:
    """A checkpoint's three JSON files. They grow with the number of ranks, so in a job only rank 0 reads them."""

    manifest: dict[str, Any]
    state: dict[str, Any]
    index: CheckpointIndex

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> CheckpointMetadata:
        try:
            manifest = checkpoint.manifest()
            return cls(manifest, checkpoint.read(STATE, manifest), CheckpointIndex(checkpoint.read(INDEX, manifest)))
        except OSError as error:
            raise UnreadableCheckpoint(f"{checkpoint.folder} cannot be read: {error}") from None


class CheckpointReader:
    """Reads tensors from a checkpoint. Every byte is checked, and a mismatch raises `DamagedCheckpoint`.

    `copies` locates shard files that are not in the checkpoint's folder, as in the node-local tier. `records` is the
    checkpoint's metadata, if the caller has it already.
    """

    def __init__(
        self, checkpoint: Checkpoint, copies: Copies | None = None, records: CheckpointMetadata | None = None
    ) -> None:
        records = records or CheckpointMetadata.read(checkpoint)
        self.checkpoint = checkpoint
        self._manifest = records.manifest
        self.state = records.state
        self.index = records.index
        self._copies = copies or (lambda name: [checkpoint.folder / name])
        self._open_cached = functools.lru_cache(maxsize=64)(self._open)
        self.bad_copies: dict[Readable, str] = {}  # Why each copy failed. It is not tried again.

    def _open(self, name: str, file: Readable) -> ShardFile:
        if name not in self._manifest["files"]:
            raise DamagedCheckpoint(f"the manifest of {self.checkpoint.folder} does not list {name}")
        return ShardFile(file, self._manifest["files"][name])

    def with_shard_file(self, name: str, use: Callable[[ShardFile], None]) -> None:
        """Calls `use` on each copy of a shard file until one succeeds. Raises `DamagedCheckpoint` if none does.

        An I/O error counts as a bad copy in the node-local tier, and raises `UnreadableCheckpoint` in the others.
        """
        files = self._copies(name)
        for file in files:
            if file not in self.bad_copies:
                try:
                    return use(self._open_cached(name, file))
                except (DamagedCheckpoint, OSError) as error:
                    if isinstance(error, OSError) and self.checkpoint.tier != LOCAL:
                        raise UnreadableCheckpoint(f"{file} cannot be read: {error}") from None
                    self.bad_copies[file] = str(error)
        raise DamagedCheckpoint("; ".join(self.bad_copies[file] for file in files) or f"no node has {name}")

    @torch.no_grad()
    def fill(self, shards: Mapping[str, TensorShard]) -> None:
        """Fills `shards` in place. Raises `InputError` if the checkpoint lacks one, or has it in another shape."""
        self.index.check(shards, self.checkpoint.folder)
        load_shards(self.index, shards, self.with_shard_file)

    def verify(self) -> None:
        """Reads every shard file, and checks all its checksums."""
        for name in self.checkpoint.shard_names():
            self.with_shard_file(name, ShardFile.verify)


def find_damage(checkpoint: Checkpoint, shards: StoragePath | None = None) -> str | None:
    """Verifies a whole checkpoint, and returns what is wrong with it, or None.

    `shards` is the folder of its shard files, if that is not the checkpoint's own.
    """
    try:
        CheckpointReader(checkpoint, lambda name: [(shards or checkpoint.folder) / name]).verify()
    except DamagedCheckpoint as error:
        return str(error)
    return None
