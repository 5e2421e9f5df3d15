"""Copies a rank's pieces into its snapshot through `torch.distributed.checkpoint`, by a plan that is made once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from k3train.checkpoint.dcp import done, run_alone
from k3train.checkpoint.index import written_by
from k3train.checkpoint.shards import Snapshot
from k3train.model.shard import TensorShard


class SnapshotWriter(SavePlanner):
    def __init__(self, pieces: Mapping[str, TensorShard]) -> None:
        self.written = written_by(pieces)
        self._plan = SavePlan([_write_item(name, piece) for name, piece in self.written.items()])
        self.snapshot = Snapshot({name: piece.data for name, piece in self.written.items()})

    def take_snapshot(self) -> None:
        run_alone(dcp.save, storage_writer=_SnapshotWriter(), planner=self)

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


def _write_item(name: str, piece: TensorShard) -> WriteItem:
    chunk = ChunkStorageMetadata(torch.Size(piece.offset), piece.data.shape)
    data = TensorWriteData(chunk, TensorProperties(piece.data.dtype), torch.Size(piece.shape))
    return WriteItem(MetadataIndex(name, piece.offset), WriteItemType.SHARD, tensor_data=data)


class _SnapshotWriter(StorageWriter):
    """In place of the stock writer, whose metadata is a pickle."""

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        assert isinstance(planner, SnapshotWriter)
        planner.snapshot.take({item.index.fqn: planner.resolve_data(item) for item in plan.items})
        return done([])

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
