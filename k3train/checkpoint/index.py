"""``index.json``: for each tensor, its whole shape and which rank's file holds which box of it.

Tensors that are cut alike share one list of boxes, so the index grows with tensors plus ranks, not their product.
"""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata

from k3train.checkpoint.coordination import fresh_prefix, is_first_to_claim, to_first_rank
from k3train.errors import InputError, some
from k3train.model.safetensors_io import DTYPE_NAMES, DTYPES
from k3train.model.shard import TensorShard


def written_by(pieces: Mapping[str, TensorShard]) -> dict[str, TensorShard]:
    """Of the ranks with the same box only the primary writes it, so no rank needs another's plan."""
    return {name: piece for name, piece in pieces.items() if piece.primary and piece.data.numel()}


@dataclass(frozen=True)
class RankShardSpec:
    """What one rank writes: a box for each family of tensors, which have one shape and dtype and are cut alike.

    Most ranks of a stage have the same `families`, and so the same `digest`. One of them must give the names.
    """

    digest: str
    boxes: list[list[int]]  # Offsets, then sizes.
    families: list[tuple[Sequence[int], str, list[str]]] | None

    @classmethod
    def of(cls, written: Mapping[str, TensorShard]) -> RankShardSpec:
        names = defaultdict(list)
        for name, piece in written.items():
            names[piece.shape, piece.data.dtype, piece.offset, piece.data.shape].append(name)
        families: list[Any] = [(shape, DTYPE_NAMES[dtype], alike) for (shape, dtype, *_), alike in names.items()]
        digest = xxhash.xxh3_128_hexdigest(json.dumps(families).encode())
        return cls(digest, [[*offset, *size] for *_, offset, size in names], families)


def gather_index(written: Mapping[str, TensorShard]) -> bytes | None:
    """On rank 0, the index of what all ranks write. It is made once for a start."""
    own = RankShardSpec.of(written)
    families = own.families if is_first_to_claim(f"{fresh_prefix()}/{own.digest}") else None
    everyone = to_first_rank([own.digest, own.boxes, families])
    return build_index([RankShardSpec(*outline) for outline in everyone]) if everyone else None


def build_index(outlines: Sequence[RankShardSpec]) -> bytes:
    """From every rank's outline, in their order."""
    boxes: dict[tuple[str, int], list[list[int]]] = defaultdict(list)
    for rank, outline in enumerate(outlines):
        for family, box in enumerate(outline.boxes):
            boxes[outline.digest, family].append([rank, *box])
    tensors: dict[str, dict[str, Any]] = {}
    parts = defaultdict(list)
    for digest, families in sorted({o.digest: o.families for o in outlines if o.families}.items()):
        for family, (shape, dtype, names) in enumerate(families):
            for name in names:
                tensors[name] = {"shape": shape, "dtype": dtype}
                parts[name].append((digest, family))
    layouts: dict[str, int] = {}
    known: dict[tuple[tuple[str, int], ...], int] = {}
    for name, entry in (in_order := dict(sorted(tensors.items()))).items():
        if (key := tuple(parts[name])) not in known:
            layout = sorted(box for part in key for box in boxes[part])
            shape = entry["shape"]
            covered = sum(math.prod(box[1 + len(shape) :]) for box in layout)
            assert covered == math.prod(shape), f"the ranks' pieces do not tile {name}"
            known[key] = layouts.setdefault(_compact(layout), len(layouts))
        entry["layout"] = known[key]
    return f'{{"tensors":{_compact(in_order)},"layouts":[{",".join(layouts)}]}}'.encode()


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


class CheckpointIndex:
    """A layout is a list of boxes, each [rank, offsets..., sizes...]."""

    def __init__(self, value: dict[str, Any]) -> None:
        self.tensors: dict[str, dict[str, Any]] = value["tensors"]
        self._layouts = [np.array(boxes, np.int64) for boxes in value["layouts"]]

    def check(self, pieces: Mapping[str, TensorShard], where: object) -> None:
        if missing := [name for name in pieces if name not in self.tensors]:
            raise InputError(f"{where} lacks {some(missing)}")
        for name, piece in pieces.items():
            if tuple(saved := self.tensors[name]["shape"]) != piece.shape:
                raise InputError(f"{where} has {name} of shape {saved}, but the model needs {list(piece.shape)}")

    def overlapping(self, pieces: Mapping[str, TensorShard]) -> dict[str, tuple[TensorStorageMetadata, list[int]]]:
        """For each piece, the saved boxes that meet it and the ranks that wrote them."""
        found = {}
        searched = {}
        for name, piece in pieces.items():
            entry = self.tensors[name]
            if (key := (entry["layout"], piece.offset, piece.data.shape)) not in searched:
                searched[key] = self._search(*key)
            chunks, ranks = searched[key]
            properties = TensorProperties(DTYPES[entry["dtype"]])
            found[name] = TensorStorageMetadata(properties, torch.Size(entry["shape"]), chunks), ranks
        return found

    def _search(
        self, layout: int, offset: Sequence[int], size: Sequence[int]
    ) -> tuple[list[ChunkStorageMetadata], list[int]]:
        ranks, starts, sizes = np.split(self._layouts[layout], [1, 1 + len(offset)], 1)
        meets = ((starts < np.add(offset, size)) & (starts + sizes > offset)).all(1)
        chunks = [
            ChunkStorageMetadata(torch.Size(start), torch.Size(lengths))
            for start, lengths in zip(starts[meets].tolist(), sizes[meets].tolist(), strict=True)
        ]
        return chunks, ranks[meets, 0].tolist()
