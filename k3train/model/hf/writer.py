"""Writes a model in the released layout, holding a few tensors at a time."""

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
from k3train.errors import InputError
from k3train.kernels.reference.quantize import GROUP
from k3train.model.hf import mxfp4
from k3train.model.hf.names import (
    expert_name,
    is_expert_stack,
    model_shapes,
    released_name,
    stored_dtype,
)
from k3train.model.safetensors_io import TensorSpec, as_bytes, encode_header
from k3train.storage import StoragePath

# Gives a range of the first dimension of one of our tensors.
Fetch = Callable[[str, slice], Tensor]
_FETCH_VALUES = 1 << 18
_OUR_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


class HFLayout:
    """The files of a model: one for each layer, then the embeddings and head, the projector, and the tower.

    With `packed`, it is the release's own form: MXFP4 experts, bfloat16, and `A_log` padded to the size of a head.
    A draft, tuned for `unroll` steps, has files of its own, of which the others say nothing.
    """

    def __init__(
        self, config: ModelConfig, dtype: torch.dtype, *, packed: bool, single_file_bytes: int = 0, unroll: int = 1
    ) -> None:
        if packed and config.unpackable:
            raise InputError(f"MXFP4 needs {config.unpackable} to be a multiple of {GROUP}")
        self.config = config
        self.dtype = torch.bfloat16 if packed else dtype
        self.packed = packed
        self._shapes = model_shapes(config)
        self._unroll = unroll
        sizes = {name: sum(spec.nbytes for spec in self.specs(name).values()) for name in self._shapes}
        self.total_bytes = sum(sizes.values())
        draft = [name for name in sizes if config.draft_blocks and name.startswith("mtp.")]
        self._indexed_bytes = self.total_bytes - sum(sizes.pop(name) for name in draft)
        groups: dict[int, list[str]] = {}
        for name in sizes:
            groups.setdefault(self._group(name), []).append(name)
        self.files = {
            f"model-{number:05d}-of-{len(groups):06d}.safetensors": groups[group]
            for number, group in enumerate(sorted(groups), 1)
        }
        if self.total_bytes <= single_file_bytes:
            self.files = {SINGLE_FILE: list(sizes)}
        if draft:
            self.files[DRAFT_WEIGHTS] = draft

    def _group(self, name: str) -> int:
        if name.startswith("layers."):
            return int(name.split(".")[1])
        later = ("language_model.", "mm_projector.", "vision_tower.")
        place = len(later) if name.startswith("mtp.") else later.index(released_name(name).partition(".")[0] + ".")
        return self.config.num_hidden_layers + place

    def specs(self, name: str) -> dict[str, TensorSpec]:
        """What one of our tensors becomes, in the order of its bytes."""
        shape = self._shapes[name]
        theirs = released_name(name)
        dtype = stored_dtype(name, self.dtype)
        if not is_expert_stack(name):
            padded = self.packed and name.endswith("A_log")
            return {theirs: TensorSpec((max(shape[0], self.config.kda_head_dim),) if padded else shape, dtype)}
        experts, rows, columns = shape
        parts = {"": TensorSpec((rows, columns), dtype)}
        if self.packed:
            parts = {
                "_packed": TensorSpec((rows, columns // 2), torch.uint8),
                "_scale": TensorSpec((rows, columns // GROUP), torch.uint8),
            }
        return {expert_name(theirs, e) + suffix: spec for e in range(experts) for suffix, spec in parts.items()}

    def write(
        self,
        folder: StoragePath,
        fetch: Fetch,
        progress: Callable[[int], None] = lambda _: None,
        origin: dict[str, Any] | None = None,
    ) -> None:
        """``config.json`` goes last, so an interrupted folder is never taken for a model.

        `progress` gets the bytes written so far. `origin` is the ``config.json`` that the weights began from.
        """
        for stale in ("config.json", DRAFT_FILE, DRAFT_WEIGHTS):
            if (folder / stale).is_file():
                (folder / stale).remove()
        weight_map: dict[str, str] = {}
        written = 0
        for file, names in self.files.items():
            with (folder / file).create() as stream:
                # Wider dtypes go first, which keeps every tensor aligned.
                by_name = sorted(
                    ((n, self.specs(n)) for n in names), key=lambda n: -next(iter(n[1].values())).dtype.itemsize
                )
                specs = {key: spec for _, parts in by_name for key, spec in parts.items()}
                stream.write(encode_header(specs, {}))
                for block in (block for name, _ in by_name for block in self._blocks(name, fetch)):
                    written += stream.write(as_bytes(block))
                    progress(written)
            weight_map |= dict.fromkeys(specs, file) if file != DRAFT_WEIGHTS else {}
        for file in folder.names():
            if _OUR_FILES.fullmatch(file) and file not in self.files:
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

    def _blocks(self, name: str, fetch: Fetch) -> Iterator[Tensor]:
        shape = self._shapes[name]
        step = max(1, _FETCH_VALUES // math.prod(shape[1:]))
        for start in range(0, shape[0], step):
            values = fetch(name, slice(start, min(start + step, shape[0])))
            if self.packed and is_expert_stack(name):
                if not values.isfinite().all():
                    raise InputError(
                        f"{released_name(name)} holds values that are not finite, which MXFP4 cannot store"
                    )
                for matrix in values:
                    yield from mxfp4.encode(matrix)
            elif self.packed and name.endswith("A_log"):
                yield F.pad(values.float(), (0, max(0, self.config.kda_head_dim - len(values))))
            else:
                yield values.to(stored_dtype(name, self.dtype))
