"""Adapters to `torch.distributed.checkpoint` (DCP), which plans the copies between tensor shards and their files.

Each rank calls DCP alone, without a process group. The ranks agree on the outcome afterwards, in `commit` and `resume`.
The storage classes are our own, since DCP's stock ones keep their metadata in a pickle.
"""

from __future__ import annotations

import functools
import io
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from k3train.checkpoint.index import CheckpointIndex, shards_to_save
from k3train.checkpoint.shards import ShardFile, Snapshot, shard_name
from k3train.model.shard import TensorShard

T = TypeVar("T")
# Opens the shard file of the given name, and calls the given function on it.
WithShardFile = Callable[[str, Callable[[ShardFile], None]], None]


def _run_without_process_group(operation: Callable[..., Any], **arguments: Any) -> None:
    """Calls `dcp.save` or `dcp.load` for this rank alone, and unwraps the error that it raises."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            operation({}, no_dist=True, **arguments)
    except dcp.CheckpointException as wrapper:
        error, _traceback = next(iter(wrapper.failures.values()))
        raise error from None


def _completed_future(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


# Saving


class SnapshotWriter(SavePlanner):
    """Copies the tensor shards that this rank saves into `snapshot`, in host memory. Its DCP plan is made once."""

    def __init__(self, shards: Mapping[str, TensorShard]) -> None:
        self.written = shards_to_save(shards)
        self._plan = SavePlan([_write_item(name, shard) for name, shard in self.written.items()])
        self.snapshot = Snapshot({name: shard.data for name, shard in self.written.items()})

    def take_snapshot(self) -> None:
        """Copies the shards' current values. The snapshot of the last save must no longer be in use."""
        _run_without_process_group(dcp.save, storage_writer=_SnapshotStorage(), planner=self)

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        pass

    def create_local_plan(self) -> SavePlan:
        return self._plan

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        return all_plans, Metadata({})

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self.written[write_item.index.fqn].data


def _write_item(name: str, shard: TensorShard) -> WriteItem:
    chunk = ChunkStorageMetadata(torch.Size(shard.offset), shard.data.shape)
    data = TensorWriteData(chunk, TensorProperties(shard.data.dtype), torch.Size(shard.shape))
    return WriteItem(MetadataIndex(name, shard.offset), WriteItemType.SHARD, tensor_data=data)


class _SnapshotStorage(StorageWriter):
    """DCP's storage writer, which here writes into the planner's snapshot in host memory."""

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        assert isinstance(planner, SnapshotWriter)
        planner.snapshot.take({item.index.fqn: planner.resolve_data(item) for item in plan.items})
        return _completed_future([])

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


# Loading


def load_shards(index: CheckpointIndex, shards: Mapping[str, TensorShard], with_shard_file: WithShardFile) -> None:
    """Fills `shards` in place from the saved slices that overlap them."""
    wanted = _not_empty(shards)
    storage = _ShardFileStorage(_SavedSlices(index, wanted), with_shard_file)
    _run_without_process_group(dcp.load, storage_reader=storage, planner=_ShardLoadPlanner(wanted))


def plan_reads(index: CheckpointIndex, shards: Mapping[str, TensorShard]) -> list[tuple[int, ReadItem]]:
    """Returns the reads that `load_shards` would make, each with the rank whose file it is from. Nothing is read."""
    wanted = _not_empty(shards)
    saved = _SavedSlices(index, wanted)
    planner = _ShardLoadPlanner(wanted)
    planner.set_up_planner({}, saved.metadata)
    return saved.by_rank(planner.create_local_plan())


def _not_empty(shards: Mapping[str, TensorShard]) -> dict[str, TensorShard]:
    return {name: shard for name, shard in shards.items() if shard.data.numel()}


class _SavedSlices:
    """The saved slices that overlap some shards. `metadata` describes them to DCP."""

    def __init__(self, index: CheckpointIndex, shards: Mapping[str, TensorShard]) -> None:
        self._overlaps = index.overlapping(shards)
        self.metadata = Metadata({name: overlap.metadata for name, overlap in self._overlaps.items()})

    def by_rank(self, plan: LoadPlan) -> list[tuple[int, ReadItem]]:
        """Pairs each read with the rank that saved its slice, and sorts by rank so that each file is opened once."""
        reads = []
        for item in plan.items:
            # `fqn` is DCP's word for a tensor's name, and `index` is the slice's position in that tensor's chunks.
            ranks = self._overlaps[item.storage_index.fqn].ranks
            reads.append((ranks[item.storage_index.index or 0], item))
        return sorted(reads, key=lambda read: read[0])


class _ShardLoadPlanner(LoadPlanner):
    """DCP's load planner for `TensorShard`s: it plans one read for each saved slice that overlaps a shard."""

    def __init__(self, shards: Mapping[str, TensorShard]) -> None:
        self._shards = shards
        self._saved: dict[str, Any] = {}

    def set_up_planner(self, state_dict: Any, metadata: Metadata | None = None, is_coordinator: bool = False) -> None:
        assert metadata is not None
        self._saved = metadata.state_dict_metadata

    def create_local_plan(self) -> LoadPlan:
        items = []
        for name, shard in self._shards.items():
            chunk = ChunkStorageMetadata(torch.Size(shard.offset), shard.data.shape)
            items += create_read_items_for_chunk_list(name, self._saved[name], [chunk])
        return LoadPlan(items)

    def create_global_plan(self, global_plan: list[LoadPlan]) -> list[LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: LoadPlan) -> LoadPlan:
        return central_plan

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        spans = zip(read_item.dest_offsets, read_item.lengths, strict=True)
        return self._shards[read_item.dest_index.fqn].data[tuple(slice(start, start + size) for start, size in spans)]

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        pass

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        raise TypeError("a checkpoint holds only tensors")


def _copy_slice(name: str, target: TensorShard, file: ShardFile) -> None:
    """Fills `target` from tensor `name` of one file. `target.offset` counts from the start of the file's slice."""
    first_row = target.offset[0]
    for block_start, rows in file.blocks(name, first_row, first_row + len(target.data)):
        # The file is read in blocks of whole rows, so they begin at 0 in every other dimension.
        overlap = target.overlap((block_start, *(0 for _ in rows.shape[1:])), rows.shape)
        assert overlap is not None
        destination, within_rows = overlap
        destination.copy_(rows[within_rows])


class _ShardFileStorage(StorageReader):
    """DCP's storage reader, which here reads from the ranks' safetensors files."""

    def __init__(self, saved: _SavedSlices, with_shard_file: WithShardFile) -> None:
        self._saved = saved
        self._with_shard_file = with_shard_file

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._saved.metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        for rank, item in self._saved.by_rank(plan):
            # The full shape is left empty, since `_copy_slice` needs only the data and the offset.
            target = TensorShard(planner.resolve_tensor(item), (), tuple(item.storage_offsets))
            self._with_shard_file(shard_name(rank), functools.partial(_copy_slice, item.storage_index.fqn, target))
        return _completed_future(None)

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
