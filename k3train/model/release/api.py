"""A whole model from and to the released layout."""

from __future__ import annotations

import os

import torch
from torch import nn

from k3train.config import released
from k3train.errors import InputError
from k3train.model.k3 import K3
from k3train.model.pieces import whole_pieces
from k3train.model.release.names import stored_dtype
from k3train.model.release.reader import ReleasedFolder
from k3train.model.release.writer import ReleaseLayout
from k3train.storage import locate

_SINGLE_FILE_BYTES = 1 << 30


def load_model(folder: str | os.PathLike[str], dtype: torch.dtype = torch.float32) -> nn.Module:
    """Reads a local or ``s3://`` folder in the released layout, plain or MXFP4, into a model on the CPU.

    Router biases and KDA's decay, convolutions and output norm stay in float32 under a narrower `dtype`.
    """
    location = locate(folder)
    config = released.read_config(location)
    weights = ReleasedFolder(location, config)
    with torch.device("meta"):
        model = K3(config)
    empty = {name: torch.empty(t.shape, dtype=stored_dtype(name, dtype)) for name, t in model.state_dict().items()}
    model.load_state_dict(empty, assign=True)
    weights.fill(whole_pieces(model))
    return model


def save_model(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes a model from `load_model` in the released layout, in its own precision, over any model that is there."""
    if not isinstance(model, K3):
        raise InputError(f"save_model takes a model from load_model, not a {type(model).__name__}")
    state = model.state_dict()
    layout = ReleaseLayout(model.config, model.lm_head.weight.dtype, packed=False, single_file_bytes=_SINGLE_FILE_BYTES)
    layout.write(locate(folder), lambda name, rows: state[name][rows])
