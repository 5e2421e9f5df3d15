"""Gives a model its first weights: from the seed, a Hugging Face folder or another run's checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from k3train.checkpoint.coordination import read_once
from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.store.base import Base, base_of, fingerprint_of
from k3train.checkpoint.store.holds import held_path
from k3train.checkpoint.value_checksums import ValueChecksums
from k3train.checkpoint.weights import AdaptedWeights, Weights, open_weights
from k3train.config.parameters import parameter_specs
from k3train.model.hf.packed_base import fill_and_pack
from k3train.model.init import initialize
from k3train.model.shard import TensorShard
from k3train.parallel.parallelize import ParallelModel

# The parts that a model may have although its pretrained weights lack them: the multi-token prediction (MTP) layer
# and the vision tower.
_ADDABLE = ("mtp.", "vision.")


def fill_first_weights(model: ParallelModel) -> Base | None:
    """Loads what ``model.pretrained`` has, and initializes all other weights from the seed.

    Under LoRA it returns the record of the base. If ``model.pretrained`` has adapters, a model under LoRA continues
    them on their base, and any other gets them merged.
    """
    config = model.config
    shards = model.weights | model.biases
    filled: set[str] = set()
    path = None
    if named := config.model.pretrained:
        # If the weights are another run's checkpoint, a rollback of that run may have moved them.
        weights = _open(read_once(lambda: held_path(config, named)), shards)
        if config.lora and isinstance(weights, AdaptedWeights):
            weights.fill_unmerged(shards)
            return weights.record
        filled = _fill(weights, _base_shards(model), may_round=config.always_has_qat)
        path = weights.path
    from_seed = partial(initialize, config=config.model, seed=config.run.seed, lora=config.lora)
    fill_and_pack(from_seed, {name: shard for name, shard in shards.items() if name not in filled}, may_round=True)
    return _describe_base(model, path) if config.lora else None


def fill_base(model: ParallelModel, reader: CheckpointReader, loaded: Base | None = None) -> Base | None:
    """Loads the base that a checkpoint names, if any, and returns its record. `loaded` is what the model has now."""
    wanted = base_of(reader.state)
    if wanted is None:
        return None
    if loaded and loaded.checksums == wanted.checksums:
        return loaded
    weights = AdaptedWeights(reader, model.config.model.pretrained)
    weights.fill_base(_base_shards(model))
    return weights.record


def fill_from(path: str, shards: Mapping[str, TensorShard], *, merge: bool = True) -> set[str]:
    """Loads shards from the checkpoint or Hugging Face folder at `path`, and returns the names that it has filled.

    Those are all of them, except for an MTP layer or a vision tower that the source lacks. In a job, all ranks call it
    together. Unless it is to `merge` a checkpoint's adapters, `shards` are those of a model that has them.
    """
    weights = _open(path, shards)
    if isinstance(weights, AdaptedWeights) and not merge:
        weights.fill_unmerged(shards)
        return set(shards)
    return _fill(weights, shards, may_round=False)


def _open(path: str, shards: Mapping[str, TensorShard]) -> Weights:
    return open_weights(path, draft=any(name.startswith("mtp.") for name in shards))


def _fill(weights: Weights, shards: Mapping[str, TensorShard], *, may_round: bool) -> set[str]:
    wanted = {name: shard for name, shard in shards.items() if name in weights.names or not name.startswith(_ADDABLE)}
    weights.fill(wanted, may_round=may_round)
    return set(wanted)


def _base_shards(model: ParallelModel) -> dict[str, TensorShard]:
    return {name: shard for name, shard in (model.weights | model.biases).items() if not model.specs[name].adapts}


def _describe_base(model: ParallelModel, path: str | None) -> Base:
    """Returns the record of the base that the model has just been given from `path`, or else from the seed."""
    config = model.config
    assert config.lora
    checksums = ValueChecksums(parameter_specs(config.model))
    for name, shard in _base_shards(model).items():
        checksums.add(name, shard)
    return Base(
        path=path,
        fingerprint=read_once(lambda: fingerprint_of(path)) if path else None,
        seed=config.run.seed,
        initializer_range=config.model.initializer_range,
        dtype=config.train.dtype,
        packed=bool(config.lora.packed_base),
        checksums=checksums.take_all(model.mesh.device),
    )
