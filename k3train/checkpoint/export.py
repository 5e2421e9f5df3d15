"""Exports a checkpoint to the Hugging Face format, in one process and a few tensors at a time."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.serving_files import ServingFiles
from k3train.checkpoint.store.export_record import ExportRecord
from k3train.checkpoint.store.pretrained import model_of
from k3train.checkpoint.store.tiers import UNFINISHED_EXPORT, Checkpoint
from k3train.config.loader import from_dict
from k3train.data.manifest import TokenizerInfo
from k3train.errors import InputError, some
from k3train.model.hf.writer import HFLayout
from k3train.model.shard import TensorShard
from k3train.storage import StoragePath

MODEL_PREFIX = "model/"  # What the names of the model's tensors begin with in a checkpoint.


class Export:
    """Converts a checkpoint to a Hugging Face folder, in the training precision or `packed` to MXFP4 like the release.

    The multi-token prediction (MTP) layer is exported only if it was tuned as a draft model for speculative decoding.
    `warnings` say what a serving engine will not be able to do with the folder.
    """

    def __init__(self, checkpoint: Checkpoint, *, packed: bool) -> None:
        self._reader = CheckpointReader(checkpoint)
        state = self._reader.state
        config = from_dict(state["config"])
        # How many tokens the draft model was tuned to propose, or 0 if there is none.
        unroll = config.draft_tokens_at(checkpoint.step)
        model = model_of(state) if unroll else model_of(state).without_mtp
        self._serving = ServingFiles(model, TokenizerInfo.from_json(state["tokenizer"]), checkpoint.model_files)
        self.warnings = self._serving.warnings
        dtype = getattr(torch, config.train.dtype)
        self.layout = HFLayout(self._serving.model, dtype, packed=packed, unroll=unroll)
        self.record = ExportRecord.of(checkpoint, state, config, "mxfp4" if packed else config.train.dtype)

    def write(self, out: StoragePath, progress: Callable[[int], None] = lambda _: None) -> None:
        """Writes the folder `out`, which must be new, empty, or an unfinished export."""
        marker = out / UNFINISHED_EXPORT
        if out.is_file() or (out.names() and not marker.is_file()):
            found = some(out.names(), 3) or "a file"
            raise InputError(f"--out {out} already holds {found}. Choose a new or empty folder.")
        marker.write_bytes(b"")
        for name, data in self._serving.files.items():
            (out / name).write_bytes(data)
        self.record.write(out)
        self.layout.write(out, self._read_rows, progress, origin=self._serving.first_config)
        marker.remove()

    def _read_rows(self, name: str, rows: slice) -> Tensor:
        """Reads some rows of a model tensor, in float32."""
        name = MODEL_PREFIX + name
        if name not in self._reader.index.tensors:
            raise InputError(f"{self._reader.checkpoint.folder} lacks {name}")
        shape = tuple(self._reader.index.tensors[name]["shape"])
        values = torch.empty(rows.stop - rows.start, *shape[1:], dtype=torch.float32)
        self._reader.fill({name: TensorShard(values, shape, (rows.start, *(0 for _ in shape[1:])))})
        return values
