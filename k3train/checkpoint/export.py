"""Streams a checkpoint into the released layout, in one process and a few tensors at a time."""

from __future__ import annotations

import json
from collections.abc import Callable

import torch
from torch import Tensor

from k3train.checkpoint.reader import CheckpointReader
from k3train.config.loader import from_dict
from k3train.data.chat.wording import STYLE_FILE, style_bytes
from k3train.data.manifest import TokenizerInfo
from k3train.errors import InputError, some
from k3train.model.pieces import Piece
from k3train.model.release.writer import ReleaseLayout
from k3train.rundir.checkpoints import UNFINISHED_EXPORT, Checkpoint
from k3train.rundir.pretrained import model_of
from k3train.storage import Location

MODEL_PREFIX = "model/"


class Export:
    """In the training precision, or `packed` as the release is. The MTP layer comes only as a tuned draft."""

    def __init__(self, checkpoint: Checkpoint, *, packed: bool) -> None:
        self._files, self._reader = checkpoint.model_files, CheckpointReader(checkpoint)
        state = self._reader.state
        config = from_dict(state["config"])
        unroll = config.drafts_at(checkpoint.step)
        model = model_of(state) if unroll else model_of(state).without_mtp
        self.layout = ReleaseLayout(model, getattr(torch, config.train.dtype), packed=packed, unroll=unroll)

    def write(self, out: Location, progress: Callable[[int], None] = lambda _: None) -> None:
        marker = out / UNFINISHED_EXPORT
        if out.is_file() or (out.names() and not marker.is_file()):
            found = some(out.names(), 3) or "a file"
            raise InputError(f"--out {out} already holds {found}. Choose a new or empty folder.")
        marker.write_bytes(b"")
        extra = {}
        for name in self._files.names():
            data = (self._files / name).read_bytes()
            if name == "config.json":
                extra = json.loads(data)
            else:
                (out / name).write_bytes(data)
        if style := TokenizerInfo.from_json(self._reader.state["tokenizer"]).chat:
            (out / STYLE_FILE).write_bytes(style_bytes(style))
        self.layout.write(out, self._fetch, progress, origin=extra)
        marker.remove()

    def _fetch(self, name: str, rows: slice) -> Tensor:
        name = MODEL_PREFIX + name
        if name not in self._reader.index.tensors:
            raise InputError(f"{self._reader.checkpoint.folder} lacks {name}")
        shape = tuple(self._reader.index.tensors[name]["shape"])
        values = torch.empty(rows.stop - rows.start, *shape[1:], dtype=torch.float32)
        self._reader.fill({name: Piece(values, shape, (rows.start, *(0 for _ in shape[1:])))})
        return values
