"""Reads any pieces of a model from a released folder, and no bytes of other rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from k3train.config import ModelConfig
from k3train.config.hf_config import DRAFT_WEIGHTS, SINGLE_FILE, weight_files
from k3train.errors import InputError, some
from k3train.kernels.reference.quantize import GROUP
from k3train.model.hf import mxfp4
from k3train.model.hf.names import (
    expert_name,
    is_expert_stack,
    model_shapes,
    released_name,
)
from k3train.model.safetensors_io import SafetensorsFile
from k3train.model.shard import TensorShard
from k3train.storage import StoragePath

_READ_VALUES = 1 << 21


class HFReader:
    """Opening checks every tensor's name against `config`; reading checks its shape."""

    def __init__(self, folder: StoragePath, config: ModelConfig) -> None:
        self._folder = folder
        self._config = config
        self._open = functools.lru_cache(maxsize=4)(self._open_file)
        self._files: dict[str, str] = {}
        self._files = weight_files(folder) or dict.fromkeys(self._open(SINGLE_FILE).specs, SINGLE_FILE)
        if config.draft_blocks:
            self._files |= dict.fromkeys(self._open(DRAFT_WEIGHTS).specs, DRAFT_WEIGHTS)
        self.shapes = model_shapes(config)
        expected = {key for name, shape in self.shapes.items() for key in self._stored_names(name, shape)}
        if missing := sorted(expected - self._files.keys()):
            raise InputError(f"{folder} lacks tensors that the model needs: {some(missing)}")
        if extra := sorted(self._files.keys() - expected):
            raise InputError(f"{folder} has tensors that the model has no place for: {some(extra)}")

    @torch.no_grad()
    def fill(self, pieces: Mapping[str, TensorShard]) -> None:
        for name, piece in pieces.items():
            theirs = released_name(name)
            if is_expert_stack(name):
                for expert, matrix in enumerate(piece.data, piece.offset[0]):
                    self._fill_one(expert_name(theirs, expert), TensorShard(matrix, piece.shape[1:], piece.offset[1:]))
            else:
                self._fill_one(theirs, piece)

    def _open_file(self, name: str) -> SafetensorsFile:
        try:
            return SafetensorsFile(self._folder / name)
        except FileNotFoundError:
            lost = some(tensor for tensor, file in self._files.items() if file == name)
            raise InputError(f"{self._folder / name} is missing; the index says that it holds {lost}") from None

    def _stored_names(self, name: str, shape: tuple[int, ...]) -> Iterator[str]:
        theirs = released_name(name)
        for key in [expert_name(theirs, e) for e in range(shape[0])] if is_expert_stack(name) else [theirs]:
            # The config's list of unquantised layers is incomplete in the release, so the names decide.
            packed = f"{key}_packed" in self._files or f"{key}_scale" in self._files
            yield from (f"{key}_packed", f"{key}_scale") if packed else (key,)

    def _read(self, name: str, shape: tuple[int, ...], rows: slice, *, packed: bool = False) -> Tensor:
        file = self._open(self._files[name])
        if name not in file.specs:
            raise InputError(f"{file.location} lacks {name}, which the index places there")
        spec = file.specs[name]
        if name.endswith("A_log") and spec.shape != shape and self._is_padding(file, name, shape[0]):
            return file.read(name, rows)
        if spec.shape != shape:
            raise InputError(f"{file.location}: {name} has shape {list(spec.shape)}, but the model needs {list(shape)}")
        if not (spec.dtype == torch.uint8 if packed else spec.dtype.is_floating_point):
            raise InputError(
                f"{file.location}: {name} is {spec.dtype}, but should be {'uint8' if packed else 'a float'}"
            )
        return file.read(name, rows)

    def _is_padding(self, file: SafetensorsFile, name: str, heads: int) -> bool:
        """The release pads the per-head `A_log` with zeros to the size of a head. Values there would be lost."""
        padded = file.specs[name].shape == (self._config.kda_head_dim,) and self._config.kda_head_dim > heads
        return padded and not file.read(name, slice(heads, None)).any()

    def _fill_one(self, name: str, piece: TensorShard) -> None:
        shape = piece.shape
        first = piece.offset[0]
        others = [slice(start, start + size) for start, size in zip(piece.offset, piece.data.shape, strict=True)][1:]
        step = max(1, _READ_VALUES // math.prod(shape[1:]))
        for start in range(0, len(piece.data), step):
            target = piece.data[start : start + step]
            rows = slice(first + start, first + start + len(target))
            if name in self._files:
                values = self._read(name, shape, rows)
            elif len(shape) != 2 or shape[1] % GROUP:
                raise InputError(f"{self._folder}: {name}_packed cannot be MXFP4 for a tensor of shape {list(shape)}")
            else:
                values = mxfp4.decode(
                    self._read(f"{name}_packed", (shape[0], shape[1] // 2), rows, packed=True),
                    self._read(f"{name}_scale", (shape[0], shape[1] // GROUP), rows, packed=True),
                )
            target.copy_(values[:, *others])
