"""Fills any pieces from a checkpoint, whatever layout wrote it. `torch.distributed.checkpoint` plans the reads."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from k3train.checkpoint.dcp import done, run_alone
from k3train.checkpoint.index import CheckpointIndex
from k3train.checkpoint.shards import ShardFile, shard_name
from k3train.checkpoint.store.tiers import INDEX, LOCAL, STATE, Checkpoint, DamagedCheckpoint
from k3train.model.shard import TensorShard
from k3train.storage import Readable, StoragePath

Copies = Callable[[str], Sequence[Readable]]


class UnreadableCheckpoint(OSError):
    """The storage has failed, which says nothing of the checkpoint."""


@dataclass(frozen=True)
class CheckpointMetadata:
    """All of a checkpoint but its shards. They grow with the ranks, so in a job only one rank reads them."""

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
    """Every byte that it gives has been checked. Anything else raises `DamagedCheckpoint`.

    `copies` gives the places of a shard that is not in the checkpoint's folder, in the order to try them.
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
        self._shard = functools.lru_cache(maxsize=64)(self._open)
        self.bad_copies: dict[Readable, str] = {}

    def _open(self, name: str, file: Readable) -> ShardFile:
        if name not in self._manifest["files"]:
            raise DamagedCheckpoint(f"the manifest of {self.checkpoint.folder} does not list {name}")
        return ShardFile(file, self._manifest["files"][name])

    def with_shard(self, name: str, use: Callable[[ShardFile], None]) -> None:
        """Calls `use` on each copy until one serves."""
        files = self._copies(name)
        for file in files:
            if file not in self.bad_copies:
                try:
                    return use(self._shard(name, file))
                except (DamagedCheckpoint, OSError) as error:
                    if isinstance(error, OSError) and self.checkpoint.tier != LOCAL:
                        raise UnreadableCheckpoint(f"{file} cannot be read: {error}") from None
                    self.bad_copies[file] = str(error)
        raise DamagedCheckpoint("; ".join(self.bad_copies[file] for file in files) or f"no node has {name}")

    @torch.no_grad()
    def fill(self, pieces: Mapping[str, TensorShard]) -> None:
        self.index.check(pieces, self.checkpoint.folder)
        wanted = {name: piece for name, piece in pieces.items() if piece.data.numel()}
        run_alone(dcp.load, storage_reader=_ShardReader(self, wanted), planner=_PieceLoader(wanted))

    def verify(self) -> None:
        for name in self.checkpoint.shard_names():
            self.with_shard(name, ShardFile.verify)


def find_damage(checkpoint: Checkpoint, shards: StoragePath | None = None) -> str | None:
    """`shards` is their folder, if it is not the checkpoint's own."""
    try:
        CheckpointReader(checkpoint, lambda name: [(shards or checkpoint.folder) / name]).verify()
    except DamagedCheckpoint as error:
        return str(error)
    return None


def plan_reads(index: CheckpointIndex, pieces: Mapping[str, TensorShard]) -> list[tuple[int, ReadItem]]:
    """What `fill` would read, and from which rank's file. It touches neither storage nor the pieces' values."""
    wanted = {name: piece for name, piece in pieces.items() if piece.data.numel()}
    saved = _SavedBoxes(index, wanted)
    planner = _PieceLoader(wanted)
    planner.set_up_planner({}, saved.metadata)
    return saved.by_rank(planner.create_local_plan())


class _SavedBoxes:
    def __init__(self, index: CheckpointIndex, pieces: Mapping[str, TensorShard]) -> None:
        self._found = index.overlapping(pieces)
        self.metadata = Metadata({name: boxes for name, (boxes, _) in self._found.items()})

    def by_rank(self, plan: LoadPlan) -> list[tuple[int, ReadItem]]:
        ranks = (self._found[item.storage_index.fqn][1][item.storage_index.index or 0] for item in plan.items)
        return sorted(zip(ranks, plan.items, strict=True), key=lambda pair: pair[0])


class _PieceLoader(LoadPlanner):
    def __init__(self, pieces: Mapping[str, TensorShard]) -> None:
        self._pieces = pieces
        self._saved: dict[str, Any] = {}

    def set_up_planner(self, state_dict: Any, metadata: Metadata | None = None, is_coordinator: bool = False) -> None:
        assert metadata is not None
        self._saved = metadata.state_dict_metadata

    def create_local_plan(self) -> LoadPlan:
        items = []
        for name, piece in self._pieces.items():
            box = ChunkStorageMetadata(torch.Size(piece.offset), piece.data.shape)
            items += create_read_items_for_chunk_list(name, self._saved[name], [box])
        return LoadPlan(items)

    def create_global_plan(self, global_plan: list[LoadPlan]) -> list[LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: LoadPlan) -> LoadPlan:
        return central_plan

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        box = zip(read_item.dest_offsets, read_item.lengths, strict=True)
        return self._pieces[read_item.dest_index.fqn].data[tuple(slice(start, start + size) for start, size in box)]

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        pass

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        raise TypeError("a checkpoint holds only tensors")


def _copy_box(name: str, target: TensorShard, shard: ShardFile) -> None:
    """The offset of `target` is within the shard's own box of the tensor."""
    for first, rows in shard.blocks(name, target.offset[0], target.offset[0] + len(target.data)):
        overlap = target.overlap((first, *(0 for _ in rows.shape[1:])), rows.shape)
        assert overlap is not None
        overlap[0].copy_(rows[overlap[1]])


class _ShardReader(StorageReader):
    def __init__(self, source: CheckpointReader, pieces: Mapping[str, TensorShard]) -> None:
        self._source = source
        self._saved = _SavedBoxes(source.index, pieces)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._saved.metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        for rank, item in self._saved.by_rank(plan):
            target = TensorShard(planner.resolve_tensor(item), (), tuple(item.storage_offsets))
            copy = functools.partial(_copy_box, item.storage_index.fqn, target)
            self._source.with_shard(shard_name(rank), copy)
        return done(None)

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
