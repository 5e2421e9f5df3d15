"""Writes the parts of a dataset, and its index by length. `k3train.data.manifest` describes the format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import numpy as np

from k3train.data.dataset import digest
from k3train.data.manifest import INDEX, MANIFEST, MEDIA_FIELDS, Part
from k3train.data.prepare.encode import Encoded
from k3train.data.zarr_io import ArrayReader, ArrayWriter, write_group
from k3train.storage import StoragePath

_MAX_UNREAD_NAMES = 1000  # A bound on the names of unread fields that are kept, since some records use data as keys.
_INDEX_ENTRIES_AT_ONCE = 1 << 22


class PartWriter:
    """Writes one part from encoded batches. If `cleanup` exits before `close`, open shards are discarded."""

    def __init__(self, folder: StoragePath, token_dtype: str, cleanup: ExitStack, *, has_mask: bool) -> None:
        self._folder = folder
        dtypes = {"tokens": token_dtype, "offsets": "int64", "media": "int64", "pixels": "uint8"}
        if has_mask:
            dtypes["trained"] = "uint8"
        self._arrays = {name: ArrayWriter(folder, name, dtype, cleanup) for name, dtype in dtypes.items()}
        self._arrays["offsets"].append(np.zeros(1, np.int64))
        self._max_token_id = 0
        self._skipped = 0
        self._chat: Counter[str] = Counter()
        self._left_out: Counter[str] = Counter()
        self._left_out_tokens: Counter[str] = Counter()
        self._unread: set[str] = set()

    @property
    def volume(self) -> int:
        """The work in the part so far: its tokens, its bytes of pixels, and the tokens left out for their length."""
        return self._arrays["tokens"].length + self._arrays["pixels"].length + self._left_out_tokens.total()

    def append(self, encoded: Encoded) -> None:
        tokens = self._arrays["tokens"]
        pixels = self._arrays["pixels"]
        for position, item in encoded.items:
            self._arrays["media"].append(np.array([tokens.length + position, *item.grid, pixels.length]))
            pixels.append(item.patches)
        self._arrays["offsets"].append(np.array(encoded.ends, np.int64) + tokens.length)
        tokens.append(encoded.tokens)
        if "trained" in self._arrays:
            self._arrays["trained"].append(encoded.trained)
        self._chat += encoded.chat
        self._left_out += encoded.left_out
        self._left_out_tokens += encoded.left_out_tokens
        if len(self._unread) < _MAX_UNREAD_NAMES:
            self._unread |= encoded.unread
        self._max_token_id = max(self._max_token_id, int(encoded.tokens.max(initial=0)))
        self._skipped += len(encoded.broken)

    def close(self, resume: dict[str, Any]) -> dict[str, Any]:
        """Finishes the part, and returns its summary.

        The summary is written last, as the part's manifest. `resume` in it says where in the inputs the next part
        begins.
        """
        layouts = {name: array.close() for name, array in self._arrays.items()}
        checksums = {name: value for array in self._arrays.values() for name, value in array.checksums.items()}
        write_group(self._folder)
        summary = {
            "part": asdict(Part(self._folder.name, layouts, digest(checksums))),
            "documents": layouts["offsets"].length - 1,
            "tokens": layouts["tokens"].length,
            "media": layouts["media"].length // MEDIA_FIELDS,
            "skipped": self._skipped,
            "max_token_id": self._max_token_id,
            "chat": dict(self._chat),
            "left_out": dict(self._left_out),
            "left_out_tokens": dict(self._left_out_tokens),
            "unread": sorted(self._unread),
            "volume": self.volume,
            "resume": resume,
        }
        (self._folder / MANIFEST).write_json(summary | {"checksums": checksums})
        return summary


def write_index(out: StoragePath, parts: Sequence[Part]) -> tuple[Part, int]:
    """Writes the index that lists a dataset's conversations by length, and returns it and the longest length.

    With the index, a run can pack conversations without a table of its own. Writing it takes about 24 bytes of memory
    for each conversation.
    """
    # Where each conversation begins in the whole dataset, and then where the last one ends.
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
        for start in range(0, len(order), _INDEX_ENTRIES_AT_ONCE):
            arrays["by_length"].append(edges[order[start : start + _INDEX_ENTRIES_AT_ONCE]])
        layouts = {name: array.close() for name, array in arrays.items()}
    checksums = {name: value for array in arrays.values() for name, value in array.checksums.items()}
    write_group(folder)
    (folder / MANIFEST).write_json({"checksums": checksums})
    return Part(INDEX, layouts, digest(checksums)), int(lengths.max())
