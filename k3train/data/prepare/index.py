"""Lists a dataset's conversations by length, so that a run can pack them without a table of its own."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from k3train.data.dataset import digest
from k3train.data.manifest import INDEX, MANIFEST, Part
from k3train.data.zarr_io import ArrayReader, ArrayWriter, write_group
from k3train.storage import StoragePath

_AT_ONCE = 1 << 22


def write_index(out: StoragePath, parts: Sequence[Part]) -> tuple[Part, int]:
    """Also gives the longest length. It takes about 24 bytes of memory for each conversation."""
    edges = np.zeros(1 + sum(part.arrays["offsets"].length - 1 for part in parts), np.int64)
    done = 0
    for part in parts:
        offsets = ArrayReader(out / part.name / "offsets", part.arrays["offsets"], None)
        edges[done : done + len(offsets)] = edges[done] + offsets.read(0, len(offsets))
        done += len(offsets) - 1
    lengths = np.diff(edges).astype(np.uint32)
    order = np.argsort(lengths, kind="stable")
    folder = out / INDEX
    with ExitStack() as cleanup:
        arrays = {name: ArrayWriter(folder, name, "int64", cleanup) for name in ("lengths", "by_length")}
        arrays["lengths"].append(np.stack(np.unique(lengths, return_counts=True), 1))
        for start in range(0, len(order), _AT_ONCE):
            arrays["by_length"].append(edges[order[start : start + _AT_ONCE]])
        layouts = {name: array.close() for name, array in arrays.items()}
    checksums = {name: value for array in arrays.values() for name, value in array.checksums.items()}
    write_group(folder)
    (folder / MANIFEST).write_json({"checksums": checksums})
    return Part(INDEX, layouts, digest(checksums)), int(lengths.max())
