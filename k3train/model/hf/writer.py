"""Writes a model in the Hugging Face format, with only a few tensors in memory at a time."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.config import ModelConfig, hf_config
from k3train.config.hf_config import DRAFT_FILE, DRAFT_WEIGHTS, INDEX_FILE, SINGLE_FILE
from k3train.config.parameters import parameter_specs
from k3train.errors import InputError
from k3train.kernels.reference.quantize import GROUP
from k3train.model.hf import mxfp4
from k3train.model.hf.names import expert_name, storage_dtype
from k3train.model.safetensors_io import TensorSpec, as_bytes, encode_header
from k3train.storage import StoragePath

# Takes the name of one of our tensors and a range of its first dimension, and returns those rows.
Fetch = Callable[[str, slice], Tensor]
_VALUES_PER_FETCH = 1 << 18
# Matches model.safetensors, and shards such as model-00001-of-000096.safetensors.
_WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


class HFLayout:
    """Assigns a model's tensors to safetensors files, and writes them.

    As in the release, there is a file for each layer, then one for the embeddings and head, the projector, and the
    vision tower. A model of at most `single_file_bytes` has one file. With `packed`, it has the release's own storage:
    MXFP4 experts, bfloat16, and `A_log` padded to the size of a head. A draft, tuned for `unroll` steps, has files of
    its own, which the index and ``config.json`` do not mention.
    """

    def __init__(
        self, config: ModelConfig, dtype: torch.dtype, *, packed: bool, single_file_bytes: int = 0, unroll: int = 1
    ) -> None:
        hf_config.check_exportable(config)
        if packed and config.width_unfit_for_mxfp4:
            raise InputError(f"MXFP4 needs {config.width_unfit_for_mxfp4} to be a multiple of {GROUP}")
        self.config = config
        self.dtype = torch.bfloat16 if packed else dtype
        self.packed = packed
        self._parameters = parameter_specs(config)
        self._unroll = unroll
        sizes = {name: sum(spec.nbytes for spec in self.specs(name).values()) for name in self._parameters}
        self.total_bytes = sum(sizes.values())
        draft = [name for name in sizes if config.draft_blocks and name.startswith("mtp.")]
        self._indexed_bytes = self.total_bytes - sum(sizes.pop(name) for name in draft)
        groups: dict[int, list[str]] = {}
        for name in sizes:
            groups.setdefault(self._file_index(name), []).append(name)
        self.files = {
            f"model-{number:05d}-of-{len(groups):06d}.safetensors": groups[group]
            for number, group in enumerate(sorted(groups), 1)
        }
        if self.total_bytes <= single_file_bytes:
            self.files = {SINGLE_FILE: list(sizes)}
        if draft:
            self.files[DRAFT_WEIGHTS] = draft

    def _file_index(self, name: str) -> int:
        """Returns the position of a tensor's file among the files."""
        if name.startswith("layers."):
            return int(name.split(".")[1])
        after_layers = ("language_model", "mm_projector", "vision_tower", "mtp")
        part = "mtp" if name.startswith("mtp.") else self._parameters[name].hf_name.partition(".")[0]
        return self.config.num_hidden_layers + after_layers.index(part)

    def specs(self, name: str) -> dict[str, TensorSpec]:
        """Returns the stored tensors that one of our tensors becomes, in the order of their bytes."""
        parameter = self._parameters[name]
        shape = parameter.shape
        dtype = storage_dtype(parameter, self.dtype)
        if not parameter.is_expert_stack:
            if self.packed and parameter.hf_padded_length:
                shape = (max(shape[0], parameter.hf_padded_length),)
            return {parameter.hf_name: TensorSpec(shape, dtype)}
        experts, rows, columns = shape
        by_suffix = {"": TensorSpec((rows, columns), dtype)}
        if self.packed:
            by_suffix = {
                "_packed": TensorSpec((rows, columns // 2), torch.uint8),
                "_scale": TensorSpec((rows, columns // GROUP), torch.uint8),
            }
        return {
            expert_name(parameter, expert) + suffix: spec
            for expert in range(experts)
            for suffix, spec in by_suffix.items()
        }

    def write(
        self,
        folder: StoragePath,
        fetch: Fetch,
        progress: Callable[[int], None] = lambda _: None,
        origin: dict[str, Any] | None = None,
    ) -> None:
        """Writes the weights, the index and ``config.json``, and removes an older model's files.

        ``config.json`` is removed first and written last, so an interrupted folder is never taken for a model.
        `progress` is called with the bytes written so far. `origin` is the ``config.json`` of the pretrained model, if
        the run had one.
        """
        for stale in ("config.json", DRAFT_FILE, DRAFT_WEIGHTS):
            if (folder / stale).is_file():
                (folder / stale).remove()
        weight_map: dict[str, str] = {}
        written = 0
        for file, names in self.files.items():
            with (folder / file).create() as stream:
                # Wider dtypes go first, which keeps every tensor aligned.
                ordered = sorted(names, key=self._item_size, reverse=True)
                specs = {key: spec for name in ordered for key, spec in self.specs(name).items()}
                stream.write(encode_header(specs, {}))
                for name in ordered:
                    for block in self._blocks(name, fetch):
                        written += stream.write(as_bytes(block))
                        progress(written)
            if file != DRAFT_WEIGHTS:
                weight_map |= dict.fromkeys(specs, file)
        for file in folder.names():
            if _WEIGHT_FILES.fullmatch(file) and file not in self.files:
                (folder / file).remove()
        (folder / INDEX_FILE).write_json({"metadata": {"total_size": self._indexed_bytes}, "weight_map": weight_map})
        config = self.config
        dtype_name = str(self.dtype).removeprefix("torch.")
        if DRAFT_WEIGHTS in self.files:
            (folder / DRAFT_FILE).write_json(hf_config.draft_json(config, self._unroll))
            config = config.model_copy(update={"num_nextn_predict_layers": 0})
        (folder / "config.json").write_json(
            hf_config.config_json(config, dtype_name, mxfp4=self.packed, origin=origin or {})
        )

    def _item_size(self, name: str) -> int:
        """Returns the bytes per stored element of one of our tensors."""
        return next(iter(self.specs(name).values())).dtype.itemsize

    def _blocks(self, name: str, fetch: Fetch) -> Iterator[Tensor]:
        """Yields one of our tensors as it is stored, some rows at a time."""
        parameter = self._parameters[name]
        shape = parameter.shape
        step = max(1, _VALUES_PER_FETCH // math.prod(shape[1:]))
        for start in range(0, shape[0], step):
            values = fetch(name, slice(start, min(start + step, shape[0])))
            if self.packed and parameter.is_expert_stack:
                if not values.isfinite().all():
                    raise InputError(f"{parameter.hf_name} holds values that are not finite, which MXFP4 cannot store")
                for matrix in values:
                    yield from mxfp4.encode(matrix)
            elif self.packed and parameter.hf_padded_length:
                yield F.pad(values.float(), (0, max(0, parameter.hf_padded_length - len(values))))
            else:
                yield values.to(storage_dtype(parameter, self.dtype))
