"""Writes the shards of a zarr array as a stream, and reads ranges of them.

A shard is one file of fixed-size chunks, each with its CRC: see `manifest.ArrayLayout`.

zarr writes the metadata, and can read every array. The shards are handled here for two reasons. Their fixed layout
makes a range one read with no index, which is many times faster than zarr. And a missing shard must be an error, where
zarr would read zeros.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO, Any

import google_crc32c
import numpy as np
import xxhash
from cachetools import LRUCache

from k3train.data.manifest import CHUNK_ITEMS, CRC_BYTES, SHARD_CHUNKS, ArrayLayout
from k3train.errors import InputError
from k3train.storage import StoragePath

_CACHE_BLOCK_BYTES = 1 << 18
# Reads a range of a file, as `StoragePath.read_range` does.
Fetch = Callable[[StoragePath, int, int], bytes]


def _with_crc(data: bytes) -> bytes:
    return data + google_crc32c.value(data).to_bytes(CRC_BYTES, "little")


def write_group(folder: StoragePath) -> None:
    """Marks a folder as a zarr group."""
    (folder / "zarr.json").write_json({"zarr_format": 3, "node_type": "group", "attributes": {}})


class ArrayWriter:
    """Writes the array `name` of a part by appending to it.

    If `cleanup` exits before `close` is called, the unfinished shard is discarded.
    """

    def __init__(self, part: StoragePath, name: str, dtype: str, cleanup: ExitStack) -> None:
        self._folder = part / name
        self._name = name
        self._layout = ArrayLayout(0, dtype, CHUNK_ITEMS[name], SHARD_CHUNKS)
        self._shard = cleanup.enter_context(ExitStack())
        self._stream: IO[bytes] | None = None
        self._hash = xxhash.xxh3_64()
        self._pending = b""  # The bytes that do not fill a chunk yet.
        self._chunks = 0  # How many chunks the open shard has.
        self.length = 0
        self.checksums: dict[str, str] = {}  # Of each finished shard, by its path inside the part.

    def append(self, values: np.ndarray) -> None:
        self.length += values.size
        data = self._pending + values.astype(np.dtype(self._layout.dtype).newbyteorder("<"), copy=False).tobytes()
        size = self._layout.chunk_bytes - CRC_BYTES
        whole = len(data) // size * size
        self._pending = data[whole:]
        start = 0
        while start < whole:
            stop = min(whole, start + (SHARD_CHUNKS - self._chunks) * size)
            self._write_chunks([_with_crc(data[at : at + size]) for at in range(start, stop, size)])
            start = stop

    def close(self) -> ArrayLayout:
        """Pads and writes the last chunk, finishes the shard, and writes the array's metadata."""
        if self._pending:
            self._write_chunks([_with_crc(self._pending.ljust(self._layout.chunk_bytes - CRC_BYTES, b"\0"))])
        # The index has an entry for every chunk that a shard could hold. So an array that fits into one shard declares
        # that shard to be no larger than it needs.
        shard_chunks = SHARD_CHUNKS if self.checksums else max(self._chunks, 1)
        if self._chunks:
            self._close_shard(shard_chunks)
        layout = ArrayLayout(self.length, self._layout.dtype, self._layout.chunk_items, shard_chunks)
        (self._folder / "zarr.json").write_bytes(_zarr_metadata(layout))
        return layout

    def _write_chunks(self, chunks: list[bytes]) -> None:
        if self._stream is None:
            self._stream = self._shard.enter_context((self._folder / f"c/{len(self.checksums)}").create())
        data = b"".join(chunks)
        self._stream.write(data)
        self._hash.update(data)
        self._chunks += len(chunks)
        if self._chunks == SHARD_CHUNKS:
            self._close_shard(SHARD_CHUNKS)

    def _close_shard(self, shard_chunks: int) -> None:
        """Ends the open shard with zarr's index: the offset and the size of each chunk."""
        assert self._stream is not None
        index = np.full((shard_chunks, 2), 2**64 - 1, "<u8")  # zarr's mark of an absent chunk
        index[: self._chunks, 0] = np.arange(self._chunks) * self._layout.chunk_bytes
        index[: self._chunks, 1] = self._layout.chunk_bytes
        data = _with_crc(index.tobytes())
        self._stream.write(data)
        self._hash.update(data)
        self._shard.close()
        self.checksums[f"{self._name}/c/{len(self.checksums)}"] = self._hash.hexdigest()
        self._stream = None
        self._hash = xxhash.xxh3_64()
        self._chunks = 0


def _zarr_metadata(layout: ArrayLayout) -> bytes:
    """Returns the array's ``zarr.json``, as zarr itself writes it."""
    import zarr
    from zarr.codecs import Crc32cCodec

    store: dict[str, Any] = {}
    zarr.create_array(
        store=store,
        shape=(layout.length,),
        dtype=layout.dtype,
        chunks=(layout.chunk_items,),
        shards=(layout.chunk_items * layout.shard_chunks,),
        compressors=[Crc32cCodec()],
    )
    return store["zarr.json"].to_bytes()


class BlockCache:
    """A thread-safe LRU cache for blocks of remote shards, of at most `budget_bytes`."""

    def __init__(self, budget_bytes: int) -> None:
        self._blocks: LRUCache[tuple[str, int], bytes] = LRUCache(budget_bytes, getsizeof=len)
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        """The bytes that it holds."""
        return int(self._blocks.currsize)

    def read(self, fetch: Fetch, file: StoragePath, start: int, length: int) -> bytes:
        """Reads a range of a file through the cache. A range of more than two blocks bypasses it."""
        first = start // _CACHE_BLOCK_BYTES
        last = (start + length - 1) // _CACHE_BLOCK_BYTES
        if last > first + 1:
            return fetch(file, start, length)
        data = b"".join(self._block(fetch, file, index) for index in range(first, last + 1))
        return data[start % _CACHE_BLOCK_BYTES :][:length]

    def _block(self, fetch: Fetch, file: StoragePath, index: int) -> bytes:
        key = (file.path, index)
        with self._lock:
            block = self._blocks.get(key)
        if block is None:
            block = fetch(file, index * _CACHE_BLOCK_BYTES, _CACHE_BLOCK_BYTES)  # Unlocked, so that reads overlap.
            if len(block) <= self._blocks.maxsize:
                with self._lock:
                    self._blocks[key] = block
        return block


class ArrayReader:
    """Reads ranges of one array. `fetch` replaces `StoragePath.read_range`, for instance by a `ChangeGuard`'s."""

    def __init__(
        self, folder: StoragePath, layout: ArrayLayout, cache: BlockCache | None, fetch: Fetch | None = None
    ) -> None:
        self._folder = folder / "c"
        self._layout = layout
        self._dtype = np.dtype(layout.dtype).newbyteorder("<")
        fetch = fetch or type(folder).read_range
        self._read: Fetch = functools.partial(cache.read, fetch) if cache else fetch

    def __len__(self) -> int:
        return self._layout.length

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns items `start` to `stop`. Each chunk is checked against its CRC."""
        items = self._layout.chunk_items
        shard_chunks = self._layout.shard_chunks
        size = self._layout.chunk_bytes
        chunk = start // items
        end = -(-stop // items)
        payloads = []
        while chunk < end:
            shard, first = divmod(chunk, shard_chunks)
            count = min(end - chunk, shard_chunks - first)
            file = self._folder / str(shard)
            try:
                data = self._read(file, first * size, count * size)
            except FileNotFoundError:
                message = f"the dataset shard {file} is missing. Restore it or prepare it again."
                raise InputError(message, missing=file) from None
            for at in range(0, count * size, size):
                payload = data[at : at + size - CRC_BYTES]
                crc = data[at + size - CRC_BYTES : at + size]
                if len(crc) < CRC_BYTES or google_crc32c.value(payload) != int.from_bytes(crc, "little"):
                    raise InputError(
                        f"the dataset shard {file} is damaged in chunk {first + at // size}. "
                        "Restore it or prepare it again."
                    )
                payloads.append(payload)
            chunk += count
        # The last two arguments are the number of items, and the byte offset of `start` in the first chunk.
        return np.frombuffer(b"".join(payloads), self._dtype, stop - start, start % items * self._dtype.itemsize)
