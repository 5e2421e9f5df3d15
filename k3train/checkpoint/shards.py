"""A rank's shard file: safetensors, with a checksum in the header for each block of rows of each tensor.

The manifest has the checksum of the header. So every byte is covered, and yet a reader checks only what it reads.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor

from k3train.checkpoint.store.shard_copy import DIGEST_LENGTH, rows_per_block
from k3train.checkpoint.store.tiers import DamagedCheckpoint, file_entry
from k3train.errors import InputError
from k3train.kernels.pinning import pin
from k3train.model.safetensors_io import SafetensorsFile, TensorSpec, as_bytes, encode_header, widest_first
from k3train.storage import Readable
from k3train.storage.timeouts import in_background

_BLOCKS_PER_READ = 8  # Fewer round trips to S3 or to another node.


def shard_name(rank: int) -> str:
    """Returns the name of a rank's shard file."""
    return f"rank-{rank:05d}.safetensors"


def _block_starts(spec: TensorSpec) -> range:
    """Returns the first row of each block. The range's step is the number of rows in a block."""
    return range(0, spec.shape[0], rows_per_block(spec.shape[0], spec.nbytes))


def blank_header(tensors: Mapping[str, Tensor]) -> tuple[bytes, dict[str, TensorSpec]]:
    """Returns the header of a file of `tensors` with zeros for its checksums, and their specs in the file's order."""
    specs = widest_first({name: TensorSpec(tuple(t.shape), t.dtype) for name, t in tensors.items()})
    return encode_header(
        specs, {name: "0" * DIGEST_LENGTH * len(_block_starts(spec)) for name, spec in specs.items()}
    ), specs


def shard_size(tensors: Mapping[str, Tensor]) -> int:
    """Returns the size in bytes of a file of `tensors`, which is also that of its snapshot in host memory."""
    header, specs = blank_header(tensors)
    return len(header) + sum(spec.nbytes for spec in specs.values())


class Snapshot:
    """A rank's shard file, byte for byte, in host memory that is allocated once.

    `take` copies the tensors in, on the main thread. `seal` then adds the checksums in the background, after which
    `bytes` can be written out.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        header, self._specs = blank_header(tensors)
        sizes = [len(header), *(spec.nbytes for spec in self._specs.values())]
        self._memory = torch.empty(sum(sizes), dtype=torch.uint8)
        # Each tensor's place in the buffer, as a view with its dtype and shape. The header comes first.
        self._copies = {
            name: part.view(spec.dtype).view(spec.shape)
            for (name, spec), part in zip(self._specs.items(), self._memory.split(sizes)[1:], strict=True)
        }
        self.bytes = as_bytes(self._memory)
        self._on_gpu = any(tensor.is_cuda for tensor in tensors.values())
        self._copied: torch.cuda.Event | None = None
        # A page's first fault costs more than the copy, so the pages are touched in the background during start-up.
        self._pages_touched = in_background(lambda: self._memory.numpy()[:: mmap.PAGESIZE].fill(0))

    @torch.no_grad()
    def take(self, tensors: Mapping[str, Tensor]) -> None:
        """Copies the tensors' values. On a GPU this only queues the copies, which run before any later update."""
        self._pages_touched.result()
        if self._on_gpu and self._copied is None:
            # Page-locked memory lets the copies run asynchronously. This is done once, at the first save.
            pin(self._memory)
        for name, copy in self._copies.items():
            copy.copy_(tensors[name], non_blocking=True)
        if self._on_gpu:
            self._copied = torch.cuda.current_stream().record_event()

    def seal(self) -> dict[str, Any]:
        """Waits for the copies, writes the checksums into the header, and returns the file's manifest entry."""
        if self._copied:
            with torch.cuda.device(self._copied.device):  # A new thread would begin on GPU 0.
                self._copied.synchronize()
        checksums = {}
        for name, spec in self._specs.items():
            data = as_bytes(self._copies[name])
            # The bytes in one block: its rows times the bytes in a row.
            size = _block_starts(spec).step * spec.nbytes // spec.shape[0]
            checksums[name] = "".join(
                xxhash.xxh3_64_hexdigest(data[at : at + size]) for at in range(0, len(data), size)
            )
        header = encode_header(self._specs, checksums)
        self.bytes[: len(header)] = header
        return file_entry(len(self.bytes), header)


class ShardFile:
    """An open shard file whose size and header match its manifest `entry`. A mismatch raises `DamagedCheckpoint`."""

    def __init__(self, file: Readable, entry: dict[str, Any]) -> None:
        try:
            size = file.size()
            if size != entry["size"]:
                raise DamagedCheckpoint(f"{file} has {size} bytes, not {entry['size']}")
            self._file = SafetensorsFile(file)
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{file} is missing") from None
        except InputError as error:
            raise DamagedCheckpoint(str(error)) from None
        if file_entry(size, self._file.header) != entry:
            raise DamagedCheckpoint(f"the header of {file} does not match its checksum")

    def blocks(self, name: str, start: int, stop: int) -> Iterator[tuple[int, Tensor]]:
        """Yields (first row, rows) for the blocks of tensor `name` that cover rows `start` to `stop`, verified.

        Several blocks come at a time. They are whole, so they may reach beyond those rows.
        """
        starts = _block_starts(self._file.specs[name])
        # The indices of the blocks to read. `starts.step` is the number of rows in a block.
        wanted = range(start // starts.step, math.ceil(stop / starts.step))
        for at in range(0, len(wanted), _BLOCKS_PER_READ):
            group = wanted[at : at + _BLOCKS_PER_READ]
            rows = self._file.read(name, slice(starts[group[0]], starts[group[-1]] + starts.step))
            for index, block in zip(group, rows.split(starts.step), strict=True):
                checksum = self._file.metadata[name][index * DIGEST_LENGTH : (index + 1) * DIGEST_LENGTH]
                if xxhash.xxh3_64_hexdigest(as_bytes(block)) != checksum:
                    raise DamagedCheckpoint(f"{self._file.location} does not match its checksum, in {name}")
            yield starts[group[0]], rows

    def verify(self, on_progress: Callable[[], None] = lambda: None) -> None:
        """Reads the whole file, and checks every checksum. `on_progress` is called after each read."""
        for name, spec in self._file.specs.items():
            for _ in self.blocks(name, 0, spec.shape[0]):
                on_progress()
