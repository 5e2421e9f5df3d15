"""``index.json``: for each tensor, its whole shape and which rank's file holds which box of it.

Tensors that are cut alike share one list of boxes, so the index grows with tensors plus ranks, not their product.
"""

from __future__ import annotations

import base64
import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata

from k3train.checkpoint.agreement import to_first_rank
from k3train.errors import InputError, some
from k3train.model.pieces import Piece
from k3train.model.tensorfile import DTYPE_NAMES, DTYPES

_MOST_DIMENSIONS = 4


def _number(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode()) >> 1


def gather_index(written: Mapping[str, Piece]) -> bytes | None:
    """On rank 0, the index of what all ranks write. Boxes travel as integers, and each name only once."""
    table = np.zeros((len(written), 2 + 2 * _MOST_DIMENSIONS), np.int64)
    for row, (name, piece) in zip(table, written.items(), strict=True):
        row[: 2 + 2 * len(piece.shape)] = _number(name), dist.get_rank(), *piece.offset, *piece.data.shape
    named = {name: (p.shape, DTYPE_NAMES[p.data.dtype]) for name, p in written.items() if not any(p.offset)}
    if not (everyone := to_first_rank([base64.b64encode(zlib.compress(table.tobytes(), 1)).decode(), named])):
        return None

    packed = b"".join(zlib.decompress(base64.b64decode(text)) for text, _ in everyone)
    rows = np.frombuffer(packed, np.int64).reshape(-1, table.shape[1])
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    numbers, firsts = np.unique(rows[:, 0], return_index=True)
    by_number = dict(zip(numbers.tolist(), np.split(rows[:, 1:], firsts[1:]), strict=True))
    layouts: list[list[list[int]]] = []
    tensors, known = {}, dict[tuple[int, bytes], int]()
    for name, (shape, dtype) in sorted(item for _, named in everyone for item in named.items()):
        boxes = by_number.pop(_number(name))[:, : 1 + 2 * len(shape)]
        assert boxes[:, 1 + len(shape) :].prod(1).sum() == math.prod(shape), f"the ranks' pieces do not tile {name}"
        layout = known.setdefault((len(shape), boxes.tobytes()), len(known))
        if layout == len(layouts):
            layouts.append(boxes.tolist())
        tensors[name] = {"shape": shape, "dtype": dtype, "layout": layout}
    assert not by_number, "no rank holds the first corner of some tensor"
    return json.dumps({"tensors": tensors, "layouts": layouts}, separators=(",", ":")).encode()


class Index:
    """A layout is a list of boxes, each [rank, offsets..., sizes...]."""

    def __init__(self, value: dict[str, Any]) -> None:
        self.tensors: dict[str, dict[str, Any]] = value["tensors"]
        self._layouts = [np.array(boxes, np.int64) for boxes in value["layouts"]]

    def check(self, pieces: Mapping[str, Piece], where: object) -> None:
        if missing := [name for name in pieces if name not in self.tensors]:
            raise InputError(f"{where} lacks {some(missing)}")
        for name, piece in pieces.items():
            if tuple(saved := self.tensors[name]["shape"]) != piece.shape:
                raise InputError(f"{where} has {name} of shape {saved}, but the model needs {list(piece.shape)}")

    def overlapping(self, name: str, piece: Piece) -> tuple[TensorStorageMetadata, list[int]]:
        """The saved boxes that meet `piece`, and the ranks that wrote them."""
        entry, dimensions = self.tensors[name], len(piece.shape)
        ranks, starts, sizes = np.split(self._layouts[entry["layout"]], [1, 1 + dimensions], 1)
        meets = ((starts < np.add(piece.offset, piece.data.shape)) & (starts + sizes > piece.offset)).all(1)
        chunks = [
            ChunkStorageMetadata(torch.Size(start), torch.Size(size))
            for start, size in zip(starts[meets].tolist(), sizes[meets].tolist(), strict=True)
        ]
        properties = TensorProperties(DTYPES[entry["dtype"]])
        return TensorStorageMetadata(properties, torch.Size(entry["shape"]), chunks), ranks[meets, 0].tolist()
