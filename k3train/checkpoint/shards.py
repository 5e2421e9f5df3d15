"""One rank's file: safetensors, whose header holds a checksum for each block of rows of each tensor.

The manifest has the checksum of the header. So every byte is covered, and yet a reader checks only what it reads.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import xxhash
from torch import Tensor

from k3train.errors import InputError
from k3train.model.tensorfile import Spec, TensorFile, as_bytes, encode_header, widest_first
from k3train.rundir.checkpoints import DamagedCheckpoint, file_entry
from k3train.storage import Location

_BLOCK_BYTES = 1 << 20
_DIGEST = 16


def shard_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def _blocks(spec: Spec) -> range:
    """The first row of each block."""
    return range(0, spec.shape[0], max(1, _BLOCK_BYTES * spec.shape[0] // spec.nbytes))


def write_shard(file: Location, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Gives the file's entry for the manifest. A GPU's tensors pass through the host a block at a time."""
    specs = widest_first({name: Spec(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()})
    checksums = {name: "0" * _DIGEST * len(_blocks(spec)) for name, spec in specs.items()}
    with file.create() as stream:
        stream.write(encode_header(specs, checksums))
        for name, spec in specs.items():
            digests = []
            for block in map(as_bytes, tensors[name].split(_blocks(spec).step)):
                digests.append(xxhash.xxh3_64_hexdigest(block))
                stream.write(block)
            checksums[name] = "".join(digests)
        size, header = stream.tell(), encode_header(specs, checksums)
        stream.seek(0)
        stream.write(header)
    return file_entry(size, header)


class Shard:
    def __init__(self, file: Location, entry: dict[str, Any]) -> None:
        try:
            if (size := file.size()) != entry["size"]:
                raise DamagedCheckpoint(f"{file} has {size} bytes, not {entry['size']}")
            self._file = TensorFile(file)
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{file} is missing") from None
        except InputError as error:
            raise DamagedCheckpoint(str(error)) from None
        if file_entry(size, self._file.header) != entry:
            raise DamagedCheckpoint(f"the header of {file} does not match its checksum")

    def blocks(self, name: str, start: int, stop: int) -> Iterator[tuple[int, Tensor]]:
        """The checked blocks that hold rows `start` to `stop`, each with its first row."""
        firsts = _blocks(self._file.specs[name])
        for index in range(start // firsts.step, -(-stop // firsts.step)):
            block = self._file.read(name, slice(firsts[index], firsts[index] + firsts.step))
            if xxhash.xxh3_64_hexdigest(as_bytes(block)) != self._file.metadata[name][index * _DIGEST :][:_DIGEST]:
                raise DamagedCheckpoint(f"{self._file.location} does not match its checksum, in {name}")
            yield firsts[index], block

    def verify(self) -> None:
        for name, spec in self._file.specs.items():
            for _ in self.blocks(name, 0, spec.shape[0]):
                pass
