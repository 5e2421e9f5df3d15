"""Reads a model's weights in any sharding: from a Hugging Face folder, a checkpoint, or adapters and their base."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from k3train.checkpoint.coordination import read_once
from k3train.checkpoint.reader import CheckpointMetadata, CheckpointReader, UnreadableCheckpoint
from k3train.checkpoint.store.base import Base, base_of, find_base, lora_of
from k3train.checkpoint.store.pretrained import checkpoint_at, damaged_checkpoint_error
from k3train.checkpoint.store.tiers import Checkpoint, DamagedCheckpoint
from k3train.checkpoint.value_checksums import ValueChecksums
from k3train.config import ModelConfig, hf_config
from k3train.config.loader import from_dict
from k3train.config.lora_parameters import adapted_names, adapter_names, specs_with_lora
from k3train.config.parameters import parameter_specs
from k3train.config.phases import phase_at
from k3train.errors import InputError, some
from k3train.kernels.reference.quantize import E2M1, round_to_mx, unpack_mxfp4
from k3train.model.hf.names import storage_dtype
from k3train.model.hf.packed_base import fill_and_pack
from k3train.model.hf.reader import HFReader
from k3train.model.init import initialize
from k3train.model.shard import TensorShard
from k3train.storage import locate

MODEL_PREFIX = "model/"  # What the names of the model's tensors begin with in a checkpoint.
Shards = Mapping[str, TensorShard]
T = TypeVar("T")


class Weights(ABC):
    """A source of weights. `names` are the tensors that it has, and `path` is its folder."""

    names: Collection[str]
    path: str | None

    @abstractmethod
    def fill(self, shards: Shards, *, may_round: bool = False) -> None:
        """Fills `shards` in place. Only if it `may_round` does it fill packed experts from values not in MXFP4."""


class FolderWeights(Weights):
    """A Hugging Face folder, with its `draft` if that is wanted."""

    def __init__(self, path: str, *, draft: bool) -> None:
        model = hf_config.read_config(locate(path))
        self._reader = HFReader(locate(path), hf_config.with_draft(locate(path), model)[0] if draft else model)
        self.names = self._reader.shapes.keys()
        self.path = path

    def fill(self, shards: Shards, *, may_round: bool = False) -> None:
        if missing := shards.keys() - set(self.names):
            raise InputError(f"{self.path} lacks {min(missing)}")
        reader = self._reader
        as_stored = {name: shard for name, shard in shards.items() if shard.is_packed and reader.stored_packed(name)}
        reader.fill(as_stored)
        others = {name: shard for name, shard in shards.items() if name not in as_stored}
        fill_and_pack(reader.fill, others, may_round=may_round)


class CheckpointWeights(Weights):
    """The tensors of the model that a checkpoint holds.

    Its failures are not those on which a resume sets a checkpoint aside, since it may be a resumed checkpoint's base.
    """

    def __init__(self, reader: CheckpointReader) -> None:
        self._reader = reader
        self.names = {name.removeprefix(MODEL_PREFIX) for name in reader.index.tensors if name.startswith(MODEL_PREFIX)}
        self.path = str(reader.checkpoint.folder)

    def fill(self, shards: Shards, *, may_round: bool = False) -> None:
        stored = {MODEL_PREFIX + name: shard for name, shard in shards.items()}
        try:
            fill_and_pack(self._reader.fill, stored, may_round=may_round)
        except DamagedCheckpoint as error:
            raise damaged_checkpoint_error(self._reader.checkpoint, error) from None
        except UnreadableCheckpoint as error:
            raise OSError(str(error)) from None


class SeedWeights(Weights):
    """The initial weights of `model`."""

    def __init__(self, model: ModelConfig, seed: int) -> None:
        self._model = model
        self._seed = seed
        self.names = parameter_specs(model).keys()
        self.path = None

    def fill(self, shards: Shards, *, may_round: bool = False) -> None:
        fill_and_pack(lambda floats: initialize(floats, self._model, self._seed), shards, may_round=True)


class AdaptedWeights(Weights):
    """A LoRA checkpoint with its base, whose `record` says where it is now. `named` is a further place to look.

    The base is read as the run held it: in its precision, and packed or not. So it can be compared with the recorded
    checksums, whatever it is then converted to. In a job, all ranks call every method together.
    """

    def __init__(self, reader: CheckpointReader, named: str | None = None) -> None:
        state = reader.state
        config = from_dict(state["config"])
        lora = lora_of(state)
        record = base_of(state)
        assert lora and record
        self.lora = lora
        self.record: Base = replace(record, path=_on_rank0(lambda: find_base(reader.checkpoint, state, named)))
        self.adapters = CheckpointWeights(reader)
        self.names = {*record.checksums, *self.adapters.names}
        self.path = self.adapters.path
        self._specs = specs_with_lora(config.model, lora)
        self._unpacked = parameter_specs(config.model)
        self.adapted = frozenset(adapted_names(config.model, lora))
        self._has_qat = phase_at(config, max(state["step"], 1)).qat
        self._checksums = ValueChecksums(record.checksums)
        self._base: Weights
        if self.record.path is None:
            model = config.model.model_copy(update={"initializer_range": record.initializer_range})
            self._base = SeedWeights(model, record.seed)
        else:
            self._base = open_weights(self.record.path, draft=any(name.startswith("mtp.") for name in record.checksums))

    @torch.no_grad()
    def fill(self, shards: Shards, *, may_round: bool = False) -> None:
        """Fills the shards of a model without adapters, with the adapters merged into the base."""
        self.fill_base(shards)
        for name, shard in shards.items():
            self._round_as_trained(name, shard)
            if name in self.adapted:
                self.add_update(name, shard)

    def fill_unmerged(self, shards: Shards) -> None:
        """Fills the shards of a model that has these adapters."""
        self.fill_base({name: shard for name, shard in shards.items() if name not in self.adapters.names})
        self.adapters.fill({name: shard for name, shard in shards.items() if name in self.adapters.names})

    @torch.no_grad()
    def fill_base(self, shards: Shards) -> None:
        """Fills `shards` with the base alone. Raises `InputError` if that is not what the run trained on."""
        self._read_base(shards)
        device = next(iter(shards.values())).data.device if shards else torch.device("cpu")
        self._compare(self._checksums.take_all(device))

    def base_rows(self, name: str, rows: slice) -> TensorShard:
        """Reads rows of the base in one process, in float32. A change is found with the tensor's last rows."""
        shard = rows_of(self._unpacked[name].shape, rows)
        self._read_base({name: shard})
        if (checksum := self._checksums.take(name)) is not None:
            self._compare({name: checksum})
        self._round_as_trained(name, shard)
        return shard

    def verify_base(self) -> None:
        """Reads the whole base in one process, and compares it with the checksums."""
        for name in self.record.checksums:
            shape = self._unpacked[name].shape
            step = 1 if self._specs[name].is_expert_stack else shape[0]
            for first in range(0, shape[0], step):
                self.base_rows(name, slice(first, first + step))

    def add_update(self, name: str, shard: TensorShard) -> None:
        """Adds its part of scale·B·A to a shard of an adapted matrix."""
        if not shard.data.numel():
            return
        *first_expert, row, column = shard.offset
        *experts, rows, columns = shard.data.shape
        rank = self.lora.rank or 0
        a_name, b_name = adapter_names(name)
        a = shard.data.new_empty((*experts, rank, columns), dtype=torch.float32)
        b = shard.data.new_empty((*experts, rows, rank), dtype=torch.float32)
        self.adapters.fill(
            {
                a_name: TensorShard(a, self._specs[a_name].shape, (*first_expert, 0, column)),
                b_name: TensorShard(b, self._specs[b_name].shape, (*first_expert, row, 0)),
            }
        )
        for matrix, own_a, own_b in zip(*map(_matrices, (shard.data, a, b)), strict=True):
            matrix += self.lora.scale * own_b @ own_a

    def _read_base(self, shards: Shards) -> None:
        if missing := shards.keys() - self.record.checksums.keys():
            raise InputError(f"{self.path} lacks {min(missing)}")
        dtypes = {name: self._held_dtype(name) for name in shards}
        direct = {name: shard for name, shard in shards.items() if shard.data.dtype == dtypes[name]}
        self._base.fill(direct, may_round=True)
        for name, shard in shards.items():
            held = shard
            if name not in direct:
                assert not shard.is_packed, "the checks refuse to pack a base that its run had not packed"
                spec = self._specs[name]
                size = (*shard.data.shape[:-1], spec.shape[-1]) if spec.packed else shard.data.shape
                held = replace(shard, data=shard.data.new_empty(size, dtype=dtypes[name]), shape=spec.shape)
                self._base.fill({name: held}, may_round=True)
                if spec.packed:
                    for matrix, packed in zip(shard.data, held.data, strict=True):
                        matrix.copy_(unpack_mxfp4(packed, torch.float32))
                else:
                    shard.data.copy_(held.data)
            self._checksums.add(name, held)

    def _held_dtype(self, name: str) -> torch.dtype:
        spec = self._specs[name]
        return torch.uint8 if spec.packed else storage_dtype(spec, getattr(torch, self.record.dtype))

    def _round_as_trained(self, name: str, shard: TensorShard) -> None:
        """Rounds experts that the run held unpacked, but that its passes rounded under ``train.qat``."""
        if self._has_qat and not self.record.packed and self._specs[name].is_expert_stack:
            for matrix in shard.data:
                matrix.copy_(round_to_mx(matrix, E2M1))

    def _compare(self, found: Mapping[str, int]) -> None:
        if changed := [name for name, checksum in found.items() if checksum != self.record.checksums[name]]:
            raise self.record.error(f"has changed, in {some(changed, 3)}")


def rows_of(shape: tuple[int, ...], rows: slice) -> TensorShard:
    """Returns an uninitialized float32 shard with some `rows` of a tensor."""
    values = torch.empty(rows.stop - rows.start, *shape[1:], dtype=torch.float32)
    return TensorShard(values, shape, (rows.start, *(0 for _ in shape[1:])))


def _matrices(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 3 else tensor[None]


def weights_of(reader: CheckpointReader) -> CheckpointWeights | AdaptedWeights:
    """Returns the weights of a checkpoint's model."""
    return AdaptedWeights(reader) if base_of(reader.state) else CheckpointWeights(reader)


def open_weights(path: str, *, draft: bool) -> Weights:
    """Opens a run, a checkpoint or a Hugging Face folder. In a job, all ranks call it together."""
    found = _on_rank0(lambda: _read_metadata(path))
    if found is None:
        return FolderWeights(path, draft=draft)
    checkpoint, metadata = found
    return weights_of(CheckpointReader(checkpoint, records=metadata))


def _read_metadata(path: str) -> tuple[Checkpoint, CheckpointMetadata] | None:
    """Opens the checkpoint at `path`, or returns None for a Hugging Face folder. Only adapters need their state."""
    if (checkpoint := checkpoint_at(path)) is None:
        return None
    try:
        metadata = CheckpointMetadata.read(checkpoint)
    except DamagedCheckpoint as error:
        raise damaged_checkpoint_error(checkpoint, error) from None
    except UnreadableCheckpoint as error:
        raise OSError(str(error)) from None
    return checkpoint, metadata if base_of(metadata.state) else replace(metadata, state={})


def _on_rank0(read: Callable[[], T]) -> T:
    """Does `read_once`, and raises its error on every rank."""

    def result_or_error() -> T | Exception:
        try:
            return read()
        except (InputError, OSError) as error:
            return error

    found = read_once(result_or_error)
    if isinstance(found, Exception):
        raise found
    return found
