"""Reads shards of a model's tensors from a folder in the Hugging Face format, without reading other rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from k3train.config import ModelConfig
from k3train.config.hf_config import DRAFT_WEIGHTS, SINGLE_FILE, weight_files
from k3train.config.parameters import ParameterSpec, parameter_specs
from k3train.errors import InputError, some
from k3train.kernels.reference.quantize import GROUP, unpacked_width
from k3train.model.hf import mxfp4
from k3train.model.hf.names import expert_name, model_shapes
from k3train.model.safetensors_io import SafetensorsFile
from k3train.model.shard import TensorShard
from k3train.storage import StoragePath

_VALUES_PER_READ = 1 << 21


class HFReader:
    """An open folder of weights. Opening checks the tensors' names against `config`; reading checks their shapes."""

    def __init__(self, folder: StoragePath, config: ModelConfig) -> None:
        self._folder = folder
        self._specs = parameter_specs(config)
        self._padded_lengths = {
            spec.hf_name: spec.hf_padded_length for spec in self._specs.values() if spec.hf_padded_length
        }
        self._open = functools.lru_cache(maxsize=4)(self._open_file)
        self._files: dict[str, str] = {}  # Each stored tensor's file. `_open` reads it for its error message.
        self._files = weight_files(folder) or dict.fromkeys(self._open(SINGLE_FILE).specs, SINGLE_FILE)
        if config.draft_blocks:
            self._files |= dict.fromkeys(self._open(DRAFT_WEIGHTS).specs, DRAFT_WEIGHTS)
        self.shapes = model_shapes(config)
        expected = {name for spec in self._specs.values() for name in self._stored_names(spec)}
        if missing := sorted(expected - self._files.keys()):
            raise InputError(f"{folder} lacks tensors that the model needs: {some(missing)}")
        if extra := sorted(self._files.keys() - expected):
            raise InputError(f"{folder} has tensors that the model has no place for: {some(extra)}")

    @torch.no_grad()
    def fill(self, shards: Mapping[str, TensorShard]) -> None:
        """Reads each shard's values into its `data`. The keys are our names, not Hugging Face's.

        A packed shard gets the stored bytes, so its tensor must be `stored_packed`.
        """
        for name, shard in shards.items():
            spec = self._specs[name]
            if spec.is_expert_stack:
                fill = self._fill_packed if shard.is_packed else self._fill_one
                for expert, matrix in enumerate(shard.data, shard.offset[0]):
                    fill(expert_name(spec, expert), TensorShard(matrix, shard.shape[1:], shard.offset[1:]))
            else:
                self._fill_one(spec.hf_name, shard)

    def stored_packed(self, name: str) -> bool:
        """Returns whether the folder has all of one of our tensors in MXFP4."""
        return all(stored.endswith(("_packed", "_scale")) for stored in self._stored_names(self._specs[name]))

    def _open_file(self, name: str) -> SafetensorsFile:
        try:
            return SafetensorsFile(self._folder / name)
        except FileNotFoundError:
            lost = some(tensor for tensor, file in self._files.items() if file == name)
            raise InputError(f"{self._folder / name} is missing; the index says that it holds {lost}") from None

    def _stored_names(self, spec: ParameterSpec) -> Iterator[str]:
        """Yields the names that the folder must have for one of our tensors."""
        names = [spec.hf_name]
        if spec.is_expert_stack:
            names = [expert_name(spec, expert) for expert in range(spec.shape[0])]
        for name in names:
            # The release's config.json does not list all of its unquantized layers, so the stored names decide.
            if f"{name}_packed" in self._files or f"{name}_scale" in self._files:
                yield f"{name}_packed"
                yield f"{name}_scale"
            else:
                yield name

    def _read(self, name: str, shape: tuple[int, ...], rows: slice, *, packed: bool = False) -> Tensor:
        """Returns some rows of a stored tensor, after checking its shape and dtype."""
        file = self._open(self._files[name])
        if name not in file.specs:
            raise InputError(f"{file.location} lacks {name}, which the index places there")
        spec = file.specs[name]
        if spec.shape != shape and self._is_zero_padded(file, name, shape[0]):
            return file.read(name, rows)
        if spec.shape != shape:
            raise InputError(f"{file.location}: {name} has shape {list(spec.shape)}, but the model needs {list(shape)}")
        if not (spec.dtype == torch.uint8 if packed else spec.dtype.is_floating_point):
            raise InputError(
                f"{file.location}: {name} is {spec.dtype}, but should be {'uint8' if packed else 'a float'}"
            )
        return file.read(name, rows)

    def _is_zero_padded(self, file: SafetensorsFile, name: str, length: int) -> bool:
        """Returns whether a vector of `length` is stored with the release's padding, as `A_log` is.

        Padding that is not all zero is refused, because its values would be lost.
        """
        padded_length = self._padded_lengths.get(name, 0)
        is_padded = padded_length > length and file.specs[name].shape == (padded_length,)
        return is_padded and not file.read(name, slice(length, None)).any()

    def _read_mxfp4(self, name: str, shape: tuple[int, ...], rows: slice) -> tuple[Tensor, Tensor]:
        """Returns the codes and the scales of some rows of the matrix `name`, whose values have `shape`."""
        return (
            self._read(f"{name}_packed", (shape[0], shape[1] // 2), rows, packed=True),
            self._read(f"{name}_scale", (shape[0], shape[1] // GROUP), rows, packed=True),
        )

    def _fill_packed(self, name: str, shard: TensorShard) -> None:
        """Fills `shard`, which has whole rows of a packed matrix, with the stored bytes."""
        rows = slice(shard.offset[0], shard.offset[0] + len(shard.data))
        shard.data.copy_(torch.cat(self._read_mxfp4(name, (shard.shape[0], unpacked_width(shard.data)), rows), 1))

    def _fill_one(self, name: str, shard: TensorShard) -> None:
        """Fills `shard` from the stored tensor `name`, some rows at a time, and unpacks MXFP4."""
        shape = shard.shape
        first = shard.offset[0]
        others = [slice(start, start + size) for start, size in zip(shard.offset, shard.data.shape, strict=True)][1:]
        step = max(1, _VALUES_PER_READ // math.prod(shape[1:]))
        for start in range(0, len(shard.data), step):
            target = shard.data[start : start + step]
            rows = slice(first + start, first + start + len(target))
            if name in self._files:
                values = self._read(name, shape, rows)
            elif len(shape) != 2 or shape[1] % GROUP:
                raise InputError(f"{self._folder}: {name}_packed cannot be MXFP4 for a tensor of shape {list(shape)}")
            else:
                values = mxfp4.decode(*self._read_mxfp4(name, shape, rows))
            target.copy_(values[:, *others])
