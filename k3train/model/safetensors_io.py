"""Safetensors files that are written a tensor at a time and read a range of rows at a time, on any storage.

The safetensors library needs all of a file's tensors in memory to write it, and reads only local files.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from k3train.errors import InputError
from k3train.storage import Readable

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH_BYTES = 8  # A file begins with the length of its JSON header, in this many bytes.
_MAX_HEADER = 100 << 20


@dataclass(frozen=True)
class TensorSpec:
    """The shape and type of a tensor in a file."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def encode_header(specs: Mapping[str, TensorSpec], metadata: Mapping[str, str]) -> bytes:
    """Returns the bytes that precede the data of `specs`. The data must follow in the same order, without gaps."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    position = 0
    for name, spec in specs.items():
        offsets = [position, position + spec.nbytes]
        header[name] = {"dtype": DTYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": offsets}
        position += spec.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    # Pads the header, so that the data starts at a multiple of 8 bytes.
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def widest_first(specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Returns `specs` with the widest dtypes first, so that every tensor is aligned to its own dtype."""
    return dict(sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize))


def as_bytes(tensor: Tensor) -> memoryview:
    """Returns a tensor's bytes. For a contiguous CPU tensor this is a writable view, not a copy."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


class SafetensorsFile:
    """A safetensors file that is open for reading. Opening it reads only the header."""

    def __init__(self, location: Readable) -> None:
        self.location = location
        prefix = location.read_range(0, _LENGTH_BYTES)
        length = int.from_bytes(prefix, "little")
        self.header = prefix + (location.read_range(_LENGTH_BYTES, length) if length <= _MAX_HEADER else b"")
        try:
            entries = json.loads(self.header[_LENGTH_BYTES:])
            self.metadata: dict[str, str] = entries.pop("__metadata__", None) or {}
            self.specs = {name: TensorSpec(tuple(e["shape"]), DTYPES[e["dtype"]]) for name, e in entries.items()}
            self._starts = {name: len(self.header) + e["data_offsets"][0] for name, e in entries.items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            is_pointer = prefix == b"version "
            cause = "it is a Git LFS pointer; run git lfs pull" if is_pointer else f"bad header ({error!r:.80})"
            raise InputError(f"{location} is not a readable safetensors file: {cause}") from None

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """Reads a tensor, or a range of its first dimension."""
        spec = self.specs[name]
        start, stop, _ = rows.indices(spec.shape[0] if spec.shape else 1)
        row_bytes = TensorSpec(spec.shape[1:], spec.dtype).nbytes
        tensor = torch.empty((stop - start, *spec.shape[1:]) if spec.shape else (), dtype=spec.dtype)
        if self.location.read_into(self._starts[name] + start * row_bytes, as_bytes(tensor)) < tensor.nbytes:
            raise InputError(f"{self.location} is cut short, inside {name}")
        return tensor
