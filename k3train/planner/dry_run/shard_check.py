"""Checks that the ranks' shards cover the model exactly once, and computes the checkpoint that they would write."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from k3train.checkpoint.index import RankShardSpec, build_index, shards_to_save
from k3train.checkpoint.shards import shard_size
from k3train.config import Config
from k3train.errors import some
from k3train.model.k3 import K3
from k3train.model.lora import add_adapters
from k3train.model.shard import TensorShard
from k3train.orchestrator.lm_module import LMTrainModule
from k3train.planner.dry_run.options import RehearsalFault

Shapes = Mapping[str, tuple[int, ...]]


def whole_shapes(config: Config) -> Shapes:
    """Returns the shape of each tensor of the unsharded model."""
    with torch.device("meta"):
        model = K3(config.model)
    if config.lora:
        add_adapters(model, config.model, config.lora)
    return {name: tuple(x.shape) for name, x in model.state_dict().items()}


def writers(name: str, slices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the ranks of the stage that save a part of a weight, and checks that they save each value once.

    `slices` is [ranks, dimensions, 2]: the start and end of each rank's slice.
    """
    # Of the ranks with the same slice, the first saves it. Ranks with an empty slice save nothing.
    firsts = np.sort(np.unique(slices.reshape(len(slices), -1), axis=0, return_index=True)[1])
    ranks = firsts[(np.diff(slices[firsts]) > 0).all((1, 2))]
    distinct = slices[ranks]
    if (extent := tuple(distinct[..., 1].max(0).tolist())) != shape:
        raise ValueError(f"the pieces of {name} make a tensor of shape {list(extent)}, not {list(shape)}")
    # Each slice is a box. All boxes' edges cut the tensor into cells, each wholly inside or outside any box, so it is
    # enough to count the boxes that hold each cell.
    edges = [np.unique(np.append(distinct[:, axis], 0)) for axis in range(len(shape))]
    places = np.stack([np.searchsorted(along, distinct[:, axis]) for axis, along in enumerate(edges)], 1)
    holders = np.zeros([len(along) - 1 for along in edges], np.int64)
    for box in places.tolist():
        holders[tuple(slice(*ends) for ends in box)] += 1
    if len(wrong := np.argwhere(holders != 1)):
        place = [int(along[index]) for along, index in zip(edges, wrong[0], strict=True)]
        raise ValueError(f"{holders[tuple(wrong[0])]} of the ranks' pieces hold {name}{place}, where one must")
    return ranks


def _shards_of_all_ranks(
    module: LMTrainModule, shapes: Shapes
) -> tuple[list[dict[str, TensorShard]], dict[str, list[str]]]:
    """Returns the shards that each rank of the stage saves, and the groups of tensors that are sharded alike.

    Only the first tensor of each group has shards, which stand for the whole group.
    """
    slices = module.model.slices
    ranks = module.mesh.stage.ranks
    alike: dict[Any, list[str]] = defaultdict(list)
    for key, tensor_shard in module.checkpoint_shards.items():
        name = key.rpartition("/")[2]
        alike[(slices[name].tobytes(), shapes[name], tensor_shard.data.dtype) if name in slices else key].append(key)
    blank = functools.cache(lambda size, dtype: torch.empty(size, dtype=dtype, device="meta"))
    by_rank: list[dict[str, TensorShard]] = [{} for _ in ranks]
    for key, *_ in alike.values():
        name = key.rpartition("/")[2]
        tensor_shard = module.checkpoint_shards[key]
        if name in slices:
            for rank in writers(name, slices[name], shapes[name]).tolist():
                start, stop = slices[name][rank].T
                data = blank(tuple((stop - start).tolist()), tensor_shard.data.dtype)
                by_rank[rank][key] = TensorShard(data, shapes[name], tuple(start.tolist()))
        elif tensor_shard.data.numel() < math.prod(tensor_shard.shape):  # A table with a row for each rank.
            for shards, rank in zip(by_rank, ranks, strict=True):
                shards[key] = replace(tensor_shard, offset=(rank, *tensor_shard.offset[1:]))
    return by_rank, {keys[0]: keys for keys in alike.values()}


def plan_checkpoint(module: LMTrainModule, shapes: Shapes) -> dict[str, Any]:
    """Returns the sizes and the shard specs of a pipeline stage's checkpoint, from its first rank's module."""
    own = shards_to_save(module.checkpoint_shards)
    by_rank, alike = _shards_of_all_ranks(module, shapes)
    specs = [RankShardSpec.of(own)]
    sizes = [sum(tensor_shard.data.nbytes for tensor_shard in own.values())]
    named = set()
    for shards in by_rank[1:]:
        spec = RankShardSpec.of(shards)
        # As in a real save, only the first rank with each digest lists the names of its tensors.
        families = None
        if spec.digest not in named:
            named.add(spec.digest)
            families = [(s, d, [k for key in keys for k in alike[key]]) for s, d, keys in spec.families or ()]
        specs.append(replace(spec, families=families))
        sizes.append(sum(tensor_shard.data.nbytes * len(alike[key]) for key, tensor_shard in shards.items()))
    shard = shard_size({key: tensor_shard.data for key, tensor_shard in own.items()})
    return {
        "checkpoint_bytes": sum(sizes),
        "shard_bytes": shard,
        "largest_shard_bytes": max(sizes) + shard - sizes[0],  # With a header like this one's.
        "outlines": specs,
        "tensors": [*module.model.weights, *module.model.biases],
    }


def index_of(stages: Sequence[Mapping[str, Any]], shapes: Shapes) -> bytes:
    """Builds the job's ``index.json`` from the `plan_checkpoint` of every pipeline rank."""
    counts = Counter(name for stage in stages for name in stage["tensors"])
    if missing := [name for name in shapes if not counts[name]]:
        raise RehearsalFault(f"no pipeline stage has {some(missing)}, so no checkpoint would")
    if twice := [name for name, count in counts.items() if count > 1]:
        raise RehearsalFault(f"more than one pipeline stage has {some(twice)}")
    try:
        return build_index([spec for stage in stages for spec in stage["outlines"]])
    except AssertionError as error:
        raise RehearsalFault(f"in the checkpoint's index: {error}") from None
