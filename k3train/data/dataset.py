"""Reads a prepared dataset as one long array of tokens. `manifest` describes the format."""

from __future__ import annotations

import bisect
import functools
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from k3train.data.change_guard import ChangeGuard
from k3train.data.manifest import MANIFEST, MEDIA_FIELDS, Manifest, Part
from k3train.data.zarr_io import ArrayReader, BlockCache
from k3train.errors import InputError, some
from k3train.storage import LocalPath, StoragePath

PATCH = 14  # The side of an image patch, in pixels.
PATCH_SHAPE = (3, PATCH, PATCH)
PATCHES_PER_TOKEN = 4  # Each 2 × 2 group of patches becomes one token.


@dataclass(frozen=True)
class MediaItem:
    """The patches of an image, or of up to four frames of a video."""

    grid: tuple[int, int, int]  # Frames, and rows and columns of patches.
    patches: np.ndarray  # uint8 [t·h·w, 3, 14, 14]

    @property
    def tokens(self) -> int:
        """How many tokens it takes in the text. The frames of a video are pooled, so their number does not count."""
        return self.grid[1] * self.grid[2] // PATCHES_PER_TOKEN


class Dataset:
    """A prepared dataset. It is stored in parts, and a position counts tokens through all of them.

    `cache` is used only if the folder is remote. If the dataset is `guarded`, a read raises once the folder holds other
    data.
    """

    def __init__(self, folder: StoragePath, cache: BlockCache | None = None, *, guarded: bool = False) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        self.guard = ChangeGuard(folder, self.manifest.fingerprint, self._is_intact) if guarded else None
        self._cache = None if isinstance(folder, LocalPath) else cache
        self._starts = [0, *itertools.accumulate(part.arrays["tokens"].length for part in self.manifest.parts)]
        self._array = functools.lru_cache(maxsize=1024)(self._open)

    def _open(self, index: int, name: str) -> ArrayReader:
        part = self.manifest.groups[index]
        fetch = self.guard.read_range if self.guard else None
        return ArrayReader(self.folder / part.name / name, part.arrays[name], self._cache, fetch)

    def _by_part(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Splits a range of positions into (part index, start, stop), with start and stop relative to each part."""
        index = bisect.bisect_right(self._starts, start) - 1
        while start < stop:
            base = self._starts[index]
            end = min(stop, self._starts[index + 1])
            yield index, start - base, end - base
            index += 1
            start = end

    def tokens(self, start: int, stop: int) -> np.ndarray:
        return self._read("tokens", start, stop)

    def trained(self, start: int, stop: int) -> np.ndarray:
        """Returns the loss mask of a range of tokens. Only a dataset of format version 2 has one."""
        return self._read("trained", start, stop).astype(bool)

    def _read(self, name: str, start: int, stop: int) -> np.ndarray:
        arrays = [self._array(index, name).read(first, last) for index, first, last in self._by_part(start, stop)]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    def index(self, name: str) -> ArrayReader:
        """Returns the array ``lengths`` or ``by_length``. Only a dataset of format version 2 has them."""
        return self._array(len(self.manifest.parts), name)

    def _offset_at(self, index: int, position: int) -> int:
        """Returns the number, within part `index`, of the document that holds that part's token `position`."""
        offsets = self._array(index, "offsets")
        return bisect.bisect_right(range(len(offsets)), position, key=lambda n: offsets.read(n, n + 1)[0]) - 1

    def document_at(self, position: int) -> tuple[int, int]:
        """Returns the number, from 0, of the document that holds a token, and that document's first position."""
        index, first, _ = next(self._by_part(position, position + 1))
        number = self._offset_at(index, first)
        earlier = sum(part.arrays["offsets"].length - 1 for part in self.manifest.parts[:index])
        return earlier + number, self._starts[index] + int(self._array(index, "offsets").read(number, number + 1)[0])

    def edges_from(self, position: int) -> np.ndarray:
        """Returns the document boundaries at `position` or later. The last is the dataset's length."""
        starts = []
        for index, first, _ in self._by_part(position, self.manifest.tokens):
            offsets = self._array(index, "offsets")
            starts.append(self._starts[index] + offsets.read(self._offset_at(index, first), len(offsets))[:-1])
        edges = np.concatenate([*starts, [self.manifest.tokens]])
        return edges[edges >= position]

    def items(self, start: int, stop: int) -> Iterator[tuple[int, MediaItem]]:
        """Yields the position of the first token, and the item, for each media item that has a token in the range."""
        for index, first, last in self._by_part(start, stop):
            table = self._array(index, "media")

            def row(number: int, table: ArrayReader = table) -> list[int]:
                return table.read(number * MEDIA_FIELDS, (number + 1) * MEDIA_FIELDS).tolist()

            rows = range(len(table) // MEDIA_FIELDS)
            first_candidate = max(0, bisect.bisect_right(rows, first, key=lambda n: row(n)[0]) - 1)
            for number in rows[first_candidate:]:
                position, frames, height, width, offset = row(number)
                if position >= last:
                    break
                if position + height * width // PATCHES_PER_TOKEN > first:
                    size = frames * height * width * 3 * PATCH * PATCH
                    patches = self._array(index, "pixels").read(offset, offset + size).reshape(-1, *PATCH_SHAPE)
                    yield self._starts[index] + position, MediaItem((frames, height, width), patches)

    def _checksums(self, part: Part) -> dict[str, str] | None:
        """Returns the checksums of a part's shards, or None if that list itself fails the manifest's checksum."""
        listed = (self.folder / part.name / MANIFEST).read_json().get("checksums", {})
        return listed if digest(listed) == part.checksum else None

    def _is_intact(self, shard: StoragePath) -> bool:
        """Returns whether a shard matches the checksum that its part lists for it."""
        part_name, _, name = shard.path.removeprefix((self.folder / "").path).partition("/")
        listed = self._checksums(next(part for part in self.manifest.groups if part.name == part_name))
        return listed is not None and listed[name] == shard.checksum()

    def verify(self) -> None:
        """Reads every shard and compares it with its checksum."""
        self.manifest.check_shards(self.folder)
        damaged = []
        for part in self.manifest.groups:
            listed = self._checksums(part)
            if listed is None:
                damaged.append(f"{part.name}/{MANIFEST}")
                continue
            damaged += [
                f"{part.name}/{n}" for n in part.shards() if (self.folder / part.name / n).checksum() != listed[n]
            ]
        if damaged:
            raise InputError(f"the dataset {self.folder} is damaged: wrong checksum of {some(damaged)}")


def digest(value: object) -> str:
    """Returns a checksum of a value that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())
