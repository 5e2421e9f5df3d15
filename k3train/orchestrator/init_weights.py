"""A model's first weights: from the seed, a released folder or another run's checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch.distributed as dist

from k3train.checkpoint.coordination import from_first_rank, read_once
from k3train.checkpoint.export import MODEL_PREFIX
from k3train.checkpoint.reader import CheckpointMetadata, CheckpointReader
from k3train.checkpoint.store.holds import held_path
from k3train.checkpoint.store.pretrained import checkpoint_at, unusable
from k3train.checkpoint.store.tiers import Checkpoint, DamagedCheckpoint
from k3train.config import hf_config
from k3train.errors import InputError
from k3train.model.hf.reader import HFReader
from k3train.model.init import initialise
from k3train.model.shard import TensorShard
from k3train.parallel.parallelize import ParallelModel
from k3train.storage import locate

# The parts that a model may have and its origin lack.
_ADDABLE = ("mtp.", "vision.")


def fill_first_weights(model: ParallelModel) -> None:
    config = model.config
    pieces = model.weights | model.biases
    filled: set[str] = set()
    if named := config.model.pretrained:
        path = from_first_rank(lambda: held_path(config, named)) if dist.is_initialized() else named
        filled = fill_from(path, pieces)
    initialise({name: piece for name, piece in pieces.items() if name not in filled}, config.model, config.run.seed)


def fill_from(path: str, pieces: Mapping[str, TensorShard]) -> set[str]:
    """Gives the names that it has filled: all, but for those of an added part. In a job, all ranks call it together."""
    found = read_once(lambda: _open(path))
    if isinstance(found, Exception):
        raise found
    if found is None:
        model = hf_config.read_config(locate(path))
        if any(name.startswith("mtp.") for name in pieces):
            model = hf_config.with_draft(locate(path), model)[0]
        folder = HFReader(locate(path), model)
        wanted = {name: p for name, p in pieces.items() if name in folder.shapes or not name.startswith(_ADDABLE)}
        if strange := wanted.keys() - folder.shapes.keys():
            raise InputError(f"{path} lacks {min(strange)}")
        folder.fill(wanted)
        return set(wanted)
    checkpoint, records = found
    held = {name.removeprefix(MODEL_PREFIX) for name in records.index.tensors}
    wanted = {name: piece for name, piece in pieces.items() if name in held or not name.startswith(_ADDABLE)}
    try:
        CheckpointReader(checkpoint, records=records).fill({MODEL_PREFIX + name: p for name, p in wanted.items()})
    except DamagedCheckpoint as error:
        raise unusable(checkpoint, error) from None
    return set(wanted)


def _open(path: str) -> tuple[Checkpoint, CheckpointMetadata] | Exception | None:
    """An error is given and not raised, so that every rank ends with it."""
    try:
        if (checkpoint := checkpoint_at(path)) is None:
            return None
        try:
            return checkpoint, replace(CheckpointMetadata.read(checkpoint), state={})
        except DamagedCheckpoint as error:
            return unusable(checkpoint, error)
    except (InputError, OSError) as error:
        return error
