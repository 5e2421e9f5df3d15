"""``index.json``: each tensor's full shape, and which rank's file holds which slice of it.

A slice is stored as [rank, offsets..., sizes...], and a tensor's list of slices is its *layout*. Tensors that are
sharded alike share one layout, so the index grows with tensors plus ranks, and not with their product.
"""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata

from k3train.checkpoint.coordination import fresh_prefix, gather_to_rank0, is_first_to_claim
from k3train.errors import InputError, some
from k3train.model.safetensors_io import DTYPE_NAMES, DTYPES
from k3train.model.shard import TensorShard


def shards_to_save(shards: Mapping[str, TensorShard]) -> dict[str, TensorShard]:
    """Returns the shards that this rank saves: those that are not empty, and of which it has the primary replica.

    Of the ranks that have the same slice, as data-parallel ranks may, exactly one is marked as primary. So no rank
    needs to know another's plan.
    """
    return {name: shard for name, shard in shards.items() if shard.primary and shard.data.numel()}


class TensorFamily(NamedTuple):
    """A group of tensors that have the same full shape and dtype, and that one rank slices in the same way."""

    shape: Sequence[int]
    dtype: str
    names: list[str]


@dataclass(frozen=True)
class RankShardSpec:
    """What one rank saves: a slice for each `TensorFamily`.

    Most ranks of a pipeline stage have the same families, so only one of them needs to send the names to rank 0.
    """

    digest: str  # A hash of `families`.
    slices: list[list[int]]  # Each family's slice, as [offsets..., sizes...].
    # Each is a `TensorFamily`, or a plain list after a trip through JSON. None if another rank with this digest sends
    # the families.
    families: Sequence[tuple[Sequence[int], str, list[str]]] | None

    @classmethod
    def of(cls, written: Mapping[str, TensorShard]) -> RankShardSpec:
        groups = defaultdict(list)
        for name, shard in written.items():
            groups[shard.shape, shard.data.dtype, shard.offset, shard.data.shape].append(name)
        families = []
        slices = []
        for (shape, dtype, offset, size), names in groups.items():
            families.append(TensorFamily(shape, DTYPE_NAMES[dtype], names))
            slices.append([*offset, *size])
        return cls(xxhash.xxh3_128_hexdigest(json.dumps(families).encode()), slices, families)


def gather_index(written: Mapping[str, TensorShard]) -> bytes | None:
    """Returns the content of ``index.json`` on rank 0, and None on the others. All ranks call it once, at start-up."""
    own = RankShardSpec.of(written)
    if not is_first_to_claim(f"{fresh_prefix()}/{own.digest}"):
        own = replace(own, families=None)
    gathered = gather_to_rank0(vars(own))
    return build_index([RankShardSpec(**spec) for spec in gathered]) if gathered else None


# Names one family across ranks: the digest of a spec, and a position in its families.
_FamilyKey = tuple[str, int]


def build_index(specs: Sequence[RankShardSpec]) -> bytes:
    """Returns the content of ``index.json``, from every rank's spec in rank order."""
    slices: dict[_FamilyKey, list[list[int]]] = defaultdict(list)
    for rank, spec in enumerate(specs):
        for position, own_slice in enumerate(spec.slices):
            slices[spec.digest, position].append([rank, *own_slice])

    tensors: dict[str, dict[str, Any]] = {}
    families_of: dict[str, list[_FamilyKey]] = defaultdict(list)
    families_by_digest = {spec.digest: spec.families for spec in specs if spec.families}
    for digest, families in sorted(families_by_digest.items()):
        for position, (shape, dtype, names) in enumerate(families):
            for name in names:
                tensors[name] = {"shape": shape, "dtype": dtype}
                families_of[name].append((digest, position))
    tensors = dict(sorted(tensors.items()))

    # Tensors in the same families have the same layout, so it is put together and checked only once.
    number_by_families: dict[tuple[_FamilyKey, ...], int] = {}
    number_by_json: dict[str, int] = {}
    for name, entry in tensors.items():
        keys = tuple(families_of[name])
        if keys not in number_by_families:
            layout = sorted(saved for key in keys for saved in slices[key])
            shape = entry["shape"]
            # A slice is [rank, offsets..., sizes...], so this adds up the slices' numbers of elements.
            covered = sum(math.prod(saved[1 + len(shape) :]) for saved in layout)
            assert covered == math.prod(shape), f"the ranks' shards do not tile {name}"
            # Equal layouts get one number, even if they come from different families.
            number_by_families[keys] = number_by_json.setdefault(_compact(layout), len(number_by_json))
        entry["layout"] = number_by_families[keys]
    # The keys of `number_by_json` are the layouts as JSON text already, in the order of their numbers.
    return f'{{"tensors":{_compact(tensors)},"layouts":[{",".join(number_by_json)}]}}'.encode()


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


class Overlap(NamedTuple):
    """The saved slices of a tensor that overlap one shard."""

    metadata: TensorStorageMetadata  # Its `chunks` are those slices.
    ranks: list[int]  # The rank that saved each.


class CheckpointIndex:
    """A parsed ``index.json``. `tensors` has each tensor's ``shape``, ``dtype`` and the number of its ``layout``."""

    def __init__(self, value: dict[str, Any]) -> None:
        self.tensors: dict[str, dict[str, Any]] = value["tensors"]
        self._layouts = [np.array(layout, np.int64) for layout in value["layouts"]]

    def check(self, shards: Mapping[str, TensorShard], where: object) -> None:
        """Raises `InputError` unless the checkpoint at `where` has each shard's tensor, with the same full shape."""
        if missing := [name for name in shards if name not in self.tensors]:
            raise InputError(f"{where} lacks {some(missing)}")
        for name, shard in shards.items():
            saved = self.tensors[name]["shape"]
            if tuple(saved) != shard.shape:
                raise InputError(f"{where} has {name} of shape {saved}, but the model needs {list(shard.shape)}")

    def overlapping(self, shards: Mapping[str, TensorShard]) -> dict[str, Overlap]:
        """Returns, for each shard, the saved slices that overlap it. Tensors that are sharded alike share a search."""
        found = {}
        searched = {}
        for name, shard in shards.items():
            entry = self.tensors[name]
            key = (entry["layout"], shard.offset, shard.data.shape)
            if key not in searched:
                searched[key] = self._search(*key)
            chunks, ranks = searched[key]
            properties = TensorProperties(DTYPES[entry["dtype"]])
            found[name] = Overlap(TensorStorageMetadata(properties, torch.Size(entry["shape"]), chunks), ranks)
        return found

    def _search(
        self, layout: int, offset: Sequence[int], size: Sequence[int]
    ) -> tuple[list[ChunkStorageMetadata], list[int]]:
        """Returns the slices of a layout that overlap the slice at `offset` of `size`, and their ranks."""
        # The layout has a row [rank, offsets..., sizes...] for each of n slices of a tensor with d dimensions.
        ranks, starts, sizes = np.split(self._layouts[layout], [1, 1 + len(offset)], 1)  # [n, 1], [n, d], [n, d]
        overlaps = ((starts < np.add(offset, size)) & (starts + sizes > offset)).all(1)
        chunks = [
            ChunkStorageMetadata(torch.Size(start), torch.Size(lengths))
            for start, lengths in zip(starts[overlaps].tolist(), sizes[overlaps].tolist(), strict=True)
        ]
        return chunks, ranks[overlaps, 0].tolist()
