"""Exports a checkpoint to the Hugging Face format or to PEFT's, in one process and a few tensors at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from k3train.checkpoint.merge import Merge
from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.serving_files import ServingFiles
from k3train.checkpoint.store.base import base_of, find_base, lora_of
from k3train.checkpoint.store.export_record import ExportRecord
from k3train.checkpoint.store.pretrained import model_of
from k3train.checkpoint.store.tiers import UNFINISHED_EXPORT, Checkpoint
from k3train.checkpoint.weights import MODEL_PREFIX, AdaptedWeights, rows_of
from k3train.config.loader import from_dict
from k3train.config.lora_checks import has_mxfp4_experts
from k3train.config.phases import phase_at
from k3train.data.manifest import TokenizerInfo
from k3train.errors import InputError, some
from k3train.model.hf.peft import PeftLayout
from k3train.model.hf.writer import HFLayout
from k3train.storage import StoragePath, locate

Progress = Callable[[int], None]


class FolderExport(ABC):
    """What all exports share. `weights` names the format, for the record.

    `warnings` say what a serving engine will not be able to do with the folder. Writing it may add to them.
    """

    layout: HFLayout | PeftLayout

    def __init__(self, checkpoint: Checkpoint, weights: str | None) -> None:
        self._reader = CheckpointReader(checkpoint)
        state = self._reader.state
        self._config = from_dict(state["config"])
        # How many tokens the draft model was tuned to propose, or 0 if there is none.
        self._unroll = self._config.draft_tokens_at(checkpoint.step)
        model = model_of(state) if self._unroll else model_of(state).without_mtp
        self._serving = ServingFiles(model, TokenizerInfo.from_json(state["tokenizer"]), checkpoint.model_files)
        self._dtype = getattr(torch, self._config.train.dtype)
        self.warnings = self._serving.warnings
        self.record = ExportRecord.of(checkpoint, state, self._config, weights or self._config.train.dtype)

    def write(self, out: StoragePath, progress: Progress = lambda _: None) -> None:
        """Writes the folder `out`, which must be new, empty, or an unfinished export."""
        marker = out / UNFINISHED_EXPORT
        if out.is_file() or (out.names() and not marker.is_file()):
            found = some(out.names(), 3) or "a file"
            raise InputError(f"--out {out} already holds {found}. Choose a new or empty folder.")
        marker.write_bytes(b"")
        for name, data in self._serving.files.items():
            (out / name).write_bytes(data)
        self._write_weights(out, progress)
        self.record.write(out)
        marker.remove()

    @abstractmethod
    def _write_weights(self, out: StoragePath, progress: Progress) -> None: ...

    def _read_rows(self, name: str, rows: slice) -> Tensor:
        """Reads some rows of a model tensor, in float32."""
        name = MODEL_PREFIX + name
        if name not in self._reader.index.tensors:
            raise InputError(f"{self._reader.checkpoint.folder} lacks {name}")
        shard = rows_of(tuple(self._reader.index.tensors[name]["shape"]), rows)
        self._reader.fill({name: shard})
        return shard.data


class Export(FolderExport):
    """Converts a checkpoint to a Hugging Face folder, in the training precision or `packed` to MXFP4 like the release.

    The multi-token prediction (MTP) layer is exported only if it was tuned as a draft model for speculative decoding.
    LoRA's adapters are merged into their base, which is looked for at `base` first.
    """

    layout: HFLayout

    def __init__(self, checkpoint: Checkpoint, *, packed: bool, base: str | None = None) -> None:
        super().__init__(checkpoint, "mxfp4" if packed else None)
        self.layout = HFLayout(self._serving.model, self._dtype, packed=packed, unroll=self._unroll)
        self._merge = None
        if base_of(self._reader.state):
            weights = AdaptedWeights(self._reader, base)
            self._merge = Merge(weights, self.layout.dtype, packed=packed)
            self.record = replace(self.record, base=weights.record.path)
            if packed and any(".experts." in name for name in weights.adapted):
                self.warnings.append(
                    "the merged experts are rounded to MXFP4, which drops what is small in their adapters' update"
                )

    def _write_weights(self, out: StoragePath, progress: Progress) -> None:
        fetch = self._merge.read_rows if self._merge else self._read_rows
        self.layout.write(out, fetch, progress, origin=self._serving.first_config)
        if self._merge:
            self.warnings += self._merge.warnings()
            self.record = replace(self.record, merge_errors=self._merge.errors)


class AdapterExport(FolderExport):
    """Converts a LoRA checkpoint to an adapter in PEFT's layout. It names the base, which it does not read."""

    layout: PeftLayout

    def __init__(self, checkpoint: Checkpoint, *, base: str | None = None) -> None:
        super().__init__(checkpoint, "peft")
        state = self._reader.state
        lora = lora_of(state)
        record = base_of(state)
        if not (lora and record):
            raise InputError(
                f"--format peft writes LoRA's adapters, and {checkpoint.folder} was trained without train.lora. "
                "Choose --format plain or mxfp4."
            )
        try:
            path = find_base(checkpoint, state, base)
        except InputError:
            path = record.path
            self.warnings.append(f"the adapter needs its base, and {path} is gone or has changed")
        else:
            self._warn_unless_servable(path, record.packed or phase_at(self._config, checkpoint.step).qat)
        self.record = replace(self.record, base=path)
        self.layout = PeftLayout(self._serving.model, lora, self._dtype, path)

    def _warn_unless_servable(self, path: str | None, needs_mxfp4: bool) -> None:
        if path is None:
            self.warnings.append("the base was drawn from run.seed, so no folder has it. Only a merged export is whole")
        elif not (locate(path) / "config.json").is_file():
            option = " --format mxfp4" if needs_mxfp4 else ""
            self.warnings.append(
                f"the base is a checkpoint. Serve the adapter on its export: k3 checkpoint export {path}{option}"
            )
        elif needs_mxfp4 and not has_mxfp4_experts(path):
            self.warnings.append(f"train.qat rounded the experts of {path}. Serve the adapter on them in MXFP4")

    def _write_weights(self, out: StoragePath, progress: Progress) -> None:
        self.layout.write(out, self._read_rows, progress)
