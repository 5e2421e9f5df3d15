"""Writes one part of a dataset. Its manifest goes last, and says where in the inputs the next part begins."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import numpy as np

from k3train.data.dataset import digest
from k3train.data.manifest import MANIFEST, MEDIA_FIELDS, Part
from k3train.data.prepare.encode import Encoded
from k3train.data.zarr_io import ArrayWriter, write_group
from k3train.storage import StoragePath

_MOST_UNREAD = 1000  # Names of fields. Some records have data for keys.


class PartWriter:
    def __init__(self, folder: StoragePath, token_dtype: str, cleanup: ExitStack, *, has_mask: bool) -> None:
        self._folder = folder
        dtypes = {"tokens": token_dtype, "offsets": "int64", "media": "int64", "pixels": "uint8"}
        dtypes |= {"trained": "uint8"} if has_mask else {}
        self._arrays = {name: ArrayWriter(folder, name, dtype, cleanup) for name, dtype in dtypes.items()}
        self._arrays["offsets"].append(np.zeros(1, np.int64))
        self._max_token_id = self._skipped = 0
        self._chat: Counter[str] = Counter()
        self._left_out: Counter[str] = Counter()
        self._unread: set[str] = set()

    @property
    def volume(self) -> int:
        return self._arrays["tokens"].length + self._arrays["pixels"].length

    def append(self, encoded: Encoded) -> None:
        tokens, offsets, media, pixels, *trained = self._arrays.values()
        for position, item in encoded.items:
            media.append(np.array([tokens.length + position, *item.grid, pixels.length]))
            pixels.append(item.patches)
        offsets.append(np.array(encoded.ends, np.int64) + tokens.length)
        tokens.append(encoded.tokens)
        for array in trained:
            array.append(encoded.trained)
        self._chat += encoded.chat
        self._left_out += encoded.left_out
        if len(self._unread) < _MOST_UNREAD:
            self._unread |= encoded.unread
        self._max_token_id = max(self._max_token_id, int(encoded.tokens.max(initial=0)))
        self._skipped += len(encoded.broken)

    def close(self, resume: dict[str, Any]) -> dict[str, Any]:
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
            "unread": sorted(self._unread),
            "volume": self.volume,
            "resume": resume,
        }
        (self._folder / MANIFEST).write_json(summary | {"checksums": checksums})
        return summary
