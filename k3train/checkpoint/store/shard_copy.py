"""Copies a shard file, and checks every byte as it passes. It needs no torch; `checkpoint.shards` has the format."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any

import xxhash

from k3train.checkpoint.store.tiers import DamagedCheckpoint, file_entry
from k3train.storage import StoragePath

DIGEST_LENGTH = 16  # Hexadecimal digits. A tensor's checksums are joined into one string.
_BLOCK_BYTES = 1 << 20  # A block is as many whole rows as fit in this size, and at least one.
_LENGTH_BYTES = 8  # A safetensors file begins with the length of its JSON header.
_MAX_HEADER = 100 << 20


def rows_per_block(rows: int, size: int) -> int:
    """Returns how many rows each checksum covers, in a tensor of `rows` rows and `size` bytes."""
    return max(1, _BLOCK_BYTES * rows // size)


def copy_shard(
    source: StoragePath, target: StoragePath, entry: dict[str, Any], on_progress: Callable[[int], None]
) -> None:
    """Copies a shard file whose manifest entry is `entry`. `on_progress` gets the size of each piece that is done.

    If the source does not match its checksums, this raises `DamagedCheckpoint`, and the target does not appear.
    """
    with source.open() as reader, target.create() as writer:
        prefix = reader.read(_LENGTH_BYTES)
        header = prefix + reader.read(min(int.from_bytes(prefix, "little"), _MAX_HEADER))
        if file_entry(source.size(), header) != entry:
            raise DamagedCheckpoint(f"the size or the header of {source} does not match the manifest")
        writer.write(header)
        on_progress(len(header))
        for name, size, checksum in _blocks(header):
            block = reader.read(size)
            if xxhash.xxh3_64_hexdigest(block) != checksum:
                raise DamagedCheckpoint(f"{source} does not match its checksum, in {name}")
            writer.write(block)
            on_progress(size)


def _blocks(header: bytes) -> Iterator[tuple[str, int, str]]:
    """Yields the tensor's name, the size and the checksum of each block, in the file's order."""
    tensors = json.loads(header[_LENGTH_BYTES:])
    checksums = tensors.pop("__metadata__")
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1]["data_offsets"]):
        begin, end = tensor["data_offsets"]
        size = end - begin
        rows = tensor["shape"][0]
        block_size = rows_per_block(rows, size) * size // rows
        for index, start in enumerate(range(0, size, block_size)):
            checksum = checksums[name][index * DIGEST_LENGTH : (index + 1) * DIGEST_LENGTH]
            yield name, min(block_size, size - start), checksum
