"""One rank's file: safetensors, whose header holds a checksum for each block of rows of each tensor.

The manifest has the checksum of the header. So every byte is covered, and yet a reader checks only what it reads.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor

from k3train.checkpoint.store.tiers import DamagedCheckpoint, file_entry
from k3train.errors import InputError
from k3train.kernels.pinning import pin
from k3train.model.safetensors_io import SafetensorsFile, TensorSpec, as_bytes, encode_header, widest_first
from k3train.storage import Readable
from k3train.storage.timeouts import in_background

_BLOCK_BYTES = 1 << 20
_BLOCKS_A_READ = 8  # Fewer round trips to S3 or to another node.
_DIGEST = 16


def shard_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def _blocks(spec: TensorSpec) -> range:
    """The first row of each block."""
    return range(0, spec.shape[0], max(1, _BLOCK_BYTES * spec.shape[0] // spec.nbytes))


def blank_header(tensors: Mapping[str, Tensor]) -> tuple[bytes, dict[str, TensorSpec]]:
    """The header of their file with no checksum filled in, and the tensors in the file's order."""
    specs = widest_first({name: TensorSpec(tuple(t.shape), t.dtype) for name, t in tensors.items()})
    return encode_header(specs, {name: "0" * _DIGEST * len(_blocks(spec)) for name, spec in specs.items()}), specs


def shard_size(tensors: Mapping[str, Tensor]) -> int:
    """The bytes of their file, and so of its snapshot in host memory."""
    header, specs = blank_header(tensors)
    return len(header) + sum(spec.nbytes for spec in specs.values())


class Snapshot:
    """A rank's file as it will be stored, in host memory that is set aside once. Taking it is one plain copy."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        header, self._specs = blank_header(tensors)
        sizes = [len(header), *(spec.nbytes for spec in self._specs.values())]
        self._memory = torch.empty(sum(sizes), dtype=torch.uint8)
        self._copies = {
            name: part.view(spec.dtype).view(spec.shape)
            for (name, spec), part in zip(self._specs.items(), self._memory.split(sizes)[1:], strict=True)
        }
        self.bytes = as_bytes(self._memory)
        self._on_gpu = any(tensor.is_cuda for tensor in tensors.values())
        self._arrived: torch.cuda.Event | None = None
        # The first touch of a page costs more than the copy, so that is done beside the start-up.
        self._touched = in_background(lambda: self._memory.numpy()[:: mmap.PAGESIZE].fill(0))

    @torch.no_grad()
    def take(self, tensors: Mapping[str, Tensor]) -> None:
        """On a GPU the copies only join the stream, ahead of whatever changes the tensors next."""
        self._touched.result()
        if self._on_gpu and self._arrived is None:
            pin(self._memory)
        for name, copy in self._copies.items():
            copy.copy_(tensors[name], non_blocking=True)
        if self._on_gpu:
            self._arrived = torch.cuda.current_stream().record_event()

    def seal(self) -> dict[str, Any]:
        """Completes `bytes`, and gives the file's entry for the manifest."""
        if self._arrived:
            with torch.cuda.device(self._arrived.device):  # A new thread would begin on GPU 0.
                self._arrived.synchronize()
        checksums = {}
        for name, spec in self._specs.items():
            data = as_bytes(self._copies[name])
            size = _blocks(spec).step * spec.nbytes // spec.shape[0]
            checksums[name] = "".join(
                xxhash.xxh3_64_hexdigest(data[at : at + size]) for at in range(0, len(data), size)
            )
        header = encode_header(self._specs, checksums)
        self.bytes[: len(header)] = header
        return file_entry(len(self.bytes), header)


class ShardFile:
    def __init__(self, file: Readable, entry: dict[str, Any]) -> None:
        try:
            if (size := file.size()) != entry["size"]:
                raise DamagedCheckpoint(f"{file} has {size} bytes, not {entry['size']}")
            self._file = SafetensorsFile(file)
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{file} is missing") from None
        except InputError as error:
            raise DamagedCheckpoint(str(error)) from None
        if file_entry(size, self._file.header) != entry:
            raise DamagedCheckpoint(f"the header of {file} does not match its checksum")

    def blocks(self, name: str, start: int, stop: int) -> Iterator[tuple[int, Tensor]]:
        """The checked runs of blocks that hold rows `start` to `stop`, each with its first row."""
        firsts = _blocks(self._file.specs[name])
        wanted = range(start // firsts.step, -(-stop // firsts.step))
        for run in (wanted[at : at + _BLOCKS_A_READ] for at in range(0, len(wanted), _BLOCKS_A_READ)):
            rows = self._file.read(name, slice(firsts[run[0]], firsts[run[-1]] + firsts.step))
            for index, block in zip(run, rows.split(firsts.step), strict=True):
                checksum = self._file.metadata[name][index * _DIGEST : (index + 1) * _DIGEST]
                if xxhash.xxh3_64_hexdigest(as_bytes(block)) != checksum:
                    raise DamagedCheckpoint(f"{self._file.location} does not match its checksum, in {name}")
            yield firsts[run[0]], rows

    def verify(self, on_progress: Callable[[], None] = lambda: None) -> None:
        for name, spec in self._file.specs.items():
            for _ in self.blocks(name, 0, spec.shape[0]):
                on_progress()
