"""Writes a sharded model as a Hugging Face folder, from all ranks at once and in the form in which it is served.

A rank writes one file for each layer, with its own experts. One rank of the stage adds the layer's other tensors, which
are gathered as in a forward pass. So no rank holds more than its share, or talks to a rank that it did not already.
The files sort by layer, because vLLM buffers a layer's new tensors until it has read all of them.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.checkpoint.coordination import gather_to_rank0
from k3train.config import hf_config
from k3train.kernels.reference.quantize import GROUP
from k3train.model.hf import mxfp4
from k3train.model.hf.names import expert_name
from k3train.model.hf.writer import HFLayout
from k3train.model.safetensors_io import TensorSpec, as_bytes, encode_header, widest_first
from k3train.parallel.fsdp import replicas_of, shards_of
from k3train.parallel.group import Group
from k3train.parallel.parallelize import ParallelModel
from k3train.parallel.sharding import placements_of
from k3train.posttrain.engines.weight_folders import served_format
from k3train.storage import locate
from k3train.storage.sharing import make_folders

_FROZEN_SUFFIX = "-frozen.safetensors"


@dataclass
class Share:
    """One rank's files of a folder."""

    files: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # The tensors of each file, on the host.
    linked: list[Path] = field(default_factory=list)  # Files of an earlier folder that this one has too.

    def write(self, folder: Path) -> None:
        for name, tensors in self.files.items():
            specs = widest_first({key: TensorSpec(tuple(x.shape), x.dtype) for key, x in tensors.items()})
            with locate(folder / name).create() as stream:
                stream.write(encode_header(specs, {}))
                for key in specs:
                    stream.write(as_bytes(tensors[key]))
        for file in self.linked:
            _link(file, folder)


class ServedWeights:
    """Makes the folders of one model. Frozen tensors are written once, and later folders link to their files.

    For each folder, all ranks call `collect` together and write their `Share`. Rank 0 then calls `finish`, and all
    call `note_outcome`.
    """

    def __init__(self, model: ParallelModel) -> None:
        self._model = model
        self._layout = HFLayout(model.config.model.without_mtp, model.dtype, packed=self._is_packed)
        self._last: Path | None = None  # The last complete folder.
        self._frozen_files: list[str] = []
        self._weight_map: dict[str, str] = {}  # Only rank 0 has it.

    @property
    def _is_packed(self) -> bool:
        return served_format(self._model.config) == "mxfp4"

    @torch.no_grad()
    def collect(self, heartbeat: Callable[[], None]) -> Share:
        """Copies this rank's share of the weights to the host."""
        model = self._model
        stage = model.mesh.stage
        share = Share()
        for index, names in enumerate(self._layout.files.values()):
            is_writer = stage.rank == index * stage.size // len(self._layout.files)
            for name in names:
                is_frozen = name in model.frozen
                if (name not in model.weights and name not in model.biases) or (is_frozen and self._last):
                    continue
                stored = self._experts(name, index) if model.specs[name].is_expert_stack else self._dense(name)
                kept = dict(stored)
                if kept and (is_writer or model.specs[name].is_expert_stack):
                    suffix = _FROZEN_SUFFIX if is_frozen else ".safetensors"
                    file = share.files.setdefault(f"model-{index:05d}-rank-{model.mesh.world.rank:05d}{suffix}", {})
                    file.update({key: tensor.cpu() for key, tensor in kept.items()})
            heartbeat()
        if self._last:
            share.linked = [self._last / name for name in self._frozen_files]
        else:
            self._frozen_files = [name for name in share.files if name.endswith(_FROZEN_SUFFIX)]
            listings = gather_to_rank0({name: list(tensors) for name, tensors in share.files.items()})
            self._weight_map = {key: name for files in listings for name, keys in files.items() for key in keys}
        return share

    def _dense(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """Yields a whole tensor as it is stored, with its name. All ranks of the stage take part."""
        model = self._model
        mesh = model.mesh
        ((stored_name, stored),) = self._layout.specs(name).items()
        if name in model.biases:
            yield stored_name, model.biases[name].data
            return
        spec = model.specs[name]
        split = placements_of(spec, mesh).model_parallel
        rows = spec.shape[0] if split.dim else -(-spec.shape[0] // split.parts)
        whole = _gather(model.weights[name].data.to(stored.dtype), shards_of(mesh.dense_shards), 0, rows)
        if split.parts > 1:
            whole = _gather(whole, mesh.tp, split.dim, spec.shape[split.dim])
        # The release pads some vectors with zeros.
        yield stored_name, whole if whole.shape == stored.shape else F.pad(whole, (0, stored.shape[0] - len(whole)))

    def _experts(self, name: str, turn: int) -> Iterator[tuple[str, Tensor]]:
        """Yields the stored matrices that this rank writes of a stack. Ranks with the same experts take turns."""
        model = self._model
        mesh = model.mesh
        spec = model.specs[name]
        shard = model.weights[name]
        stack = self._as_served(shard.data)
        replicas = replicas_of(mesh.expert_shards)
        place = replicas.rank
        writers = replicas.size
        if placements_of(spec, mesh).fsdp.dim == 1:  # A rank has only some rows of each expert.
            shards = shards_of(mesh.expert_shards)
            stack = _gather(stack, shards, 1, spec.shape[1])
            place = place * shards.size + shards.rank
            writers *= shards.size
        for expert, matrix in enumerate(stack, shard.offset[0]):
            if (expert + turn) % writers != place:
                continue
            stored_name = expert_name(spec, expert)
            if self._is_packed:
                scales = matrix.shape[1] // (GROUP // 2 + 1)
                yield f"{stored_name}_packed", matrix[:, :-scales]
                yield f"{stored_name}_scale", matrix[:, -scales:]
            else:
                yield stored_name, matrix

    def _as_served(self, stack: Tensor) -> Tensor:
        """Returns experts in the served dtype or else in MXFP4, with each row's scales after its values."""
        if not self._is_packed:
            return stack.to(self._layout.dtype)
        if stack.dtype == torch.uint8:
            return stack
        width = stack.shape[2] // 2 + stack.shape[2] // GROUP
        packed = stack.new_empty((*stack.shape[:2], width), dtype=torch.uint8)
        for target, matrix in zip(packed, stack, strict=True):
            torch.cat(mxfp4.encode(matrix), -1, out=target)
        return packed

    def finish(self, folder: Path, origin: dict[str, Any]) -> None:
        """Writes the index and then ``config.json``, which keeps from `origin` what an export's would."""
        layout = self._layout
        if self._last:
            _link(self._last / hf_config.INDEX_FILE, folder)
        else:
            index = {"metadata": {"total_size": layout.total_bytes}, "weight_map": self._weight_map}
            locate(folder / hf_config.INDEX_FILE).write_json(index)
        dtype = str(layout.dtype).removeprefix("torch.")
        values = hf_config.config_json(layout.config, dtype, mxfp4=layout.packed, origin=origin)
        locate(folder / "config.json").write_json(values)

    def note_outcome(self, folder: Path | None) -> None:
        """Takes the folder that is now complete, or None after a failure. The next is then written in full."""
        self._last = folder


def _gather(part: Tensor, group: Group, dim: int, length: int) -> Tensor:
    """Joins the ranks' parts of a tensor whose dimension `dim`, of `length`, was divided as by `torch.chunk`."""
    if group.size == 1:
        return part
    padded = part.new_zeros(*part.shape[:dim], -(-length // group.size), *part.shape[dim + 1 :])
    padded.narrow(dim, 0, part.shape[dim]).copy_(part)
    return group.stack(padded).movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, length)


def _link(file: Path, folder: Path) -> None:
    """Gives `folder` a hard link to `file`, or a copy on a file system that has no links."""
    make_folders(str(folder))
    target = folder / file.name
    target.unlink(missing_ok=True)
    try:
        os.link(file, target)
    except OSError:
        with file.open("rb") as source, locate(target).create() as stream:
            shutil.copyfileobj(source, stream)
