"""Gives a model its first weights: from the seed, a Hugging Face folder or another run's checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch.distributed as dist

from k3train.checkpoint.coordination import broadcast_from_rank0, read_once
from k3train.checkpoint.export import MODEL_PREFIX
from k3train.checkpoint.reader import CheckpointMetadata, CheckpointReader
from k3train.checkpoint.store.holds import held_path
from k3train.checkpoint.store.pretrained import checkpoint_at, damaged_checkpoint_error
from k3train.checkpoint.store.tiers import Checkpoint, DamagedCheckpoint
from k3train.config import hf_config
from k3train.errors import InputError
from k3train.model.hf.reader import HFReader
from k3train.model.init import initialize
from k3train.model.shard import TensorShard
from k3train.orchestrator.packed_base import fill_and_pack
from k3train.parallel.parallelize import ParallelModel
from k3train.storage import locate

# The parts that a model may have although its pretrained weights lack them: the multi-token prediction (MTP) layer
# and the vision tower.
_ADDABLE = ("mtp.", "vision.")


def fill_first_weights(model: ParallelModel) -> None:
    """Loads what ``model.pretrained`` has, and initializes all other weights from the seed."""
    config = model.config
    shards = model.weights | model.biases
    filled: set[str] = set()
    if named := config.model.pretrained:
        # If the weights are another run's checkpoint, a rollback of that run may have moved them.
        path = broadcast_from_rank0(lambda: held_path(config, named)) if dist.is_initialized() else named
        base = {name: shard for name, shard in shards.items() if not model.specs[name].adapts}
        filled = fill_from(path, base, may_round=config.always_has_qat)
    from_seed = partial(initialize, config=config.model, seed=config.run.seed, lora=config.lora)
    fill_and_pack(from_seed, {name: shard for name, shard in shards.items() if name not in filled}, may_round=True)


def fill_from(path: str, shards: Mapping[str, TensorShard], *, may_round: bool = False) -> set[str]:
    """Loads shards from the checkpoint or Hugging Face folder at `path`, and returns the names that it has filled.

    Those are all of them, except for an MTP layer or a vision tower that the source lacks. In a job, all ranks call it
    together. Only if it `may_round` does it fill packed experts from values that are not in MXFP4.
    """
    found = read_once(lambda: _open(path))
    if isinstance(found, Exception):
        raise found
    if found is None:
        model = hf_config.read_config(locate(path))
        if any(name.startswith("mtp.") for name in shards):
            model = hf_config.with_draft(locate(path), model)[0]
        folder = HFReader(locate(path), model)
        wanted = {name: p for name, p in shards.items() if name in folder.shapes or not name.startswith(_ADDABLE)}
        if missing := wanted.keys() - folder.shapes.keys():
            raise InputError(f"{path} lacks {min(missing)}")
        as_stored = {name: shard for name, shard in wanted.items() if shard.is_packed and folder.stored_packed(name)}
        folder.fill(as_stored)
        others = {name: shard for name, shard in wanted.items() if name not in as_stored}
        fill_and_pack(folder.fill, others, may_round=may_round)
        return set(wanted)
    checkpoint, metadata = found
    stored = {name.removeprefix(MODEL_PREFIX) for name in metadata.index.tensors}
    wanted = {name: shard for name, shard in shards.items() if name in stored or not name.startswith(_ADDABLE)}
    try:
        reader = CheckpointReader(checkpoint, records=metadata)
        fill_and_pack(reader.fill, {MODEL_PREFIX + name: p for name, p in wanted.items()}, may_round=may_round)
    except DamagedCheckpoint as error:
        raise damaged_checkpoint_error(checkpoint, error) from None
    return set(wanted)


def _open(path: str) -> tuple[Checkpoint, CheckpointMetadata] | Exception | None:
    """Opens the checkpoint at `path`, or returns None for a Hugging Face folder.

    An error is returned and not raised, so that every rank can end with it.
    """
    try:
        if (checkpoint := checkpoint_at(path)) is None:
            return None
        try:
            return checkpoint, replace(CheckpointMetadata.read(checkpoint), state={})
        except DamagedCheckpoint as error:
            return damaged_checkpoint_error(checkpoint, error)
    except (InputError, OSError) as error:
        return error
