"""Writes a sharded model's LoRA adapters for an engine.

PEFT's layout has one file, so rank 0 writes it, and has one tensor in memory at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from k3train.model.hf.peft import WEIGHTS_FILE, PeftLayout
from k3train.parallel.parallelize import ParallelModel
from k3train.storage import locate


@torch.no_grad()
def write_adapters(model: ParallelModel, folder: Path, heartbeat: Callable[[], None]) -> None:
    """Writes the adapters in the dtype of training. All ranks call it together, and only rank 0 may raise `OSError`."""
    config = model.config
    assert config.lora
    layout = PeftLayout(config.model, config.lora, model.dtype, config.model.pretrained)
    remaining = dict.fromkeys(layout.files[WEIGHTS_FILE])

    def fetch(name: str, rows: slice = slice(None)) -> Tensor:
        del remaining[name]
        heartbeat()
        return _whole(model, name)[rows]

    try:
        if model.mesh.world.rank == 0:
            layout.write(locate(folder), fetch)
    except OSError:
        for name in list(remaining):  # The other ranks are waiting in these collectives.
            fetch(name)
        raise
    for name in list(remaining):
        fetch(name)


def _whole(model: ParallelModel, name: str) -> Tensor:
    """Returns a whole tensor on all ranks, by an all-reduce in which each value is nonzero on one rank at most."""
    whole = torch.zeros(model.specs[name].shape, dtype=model.dtype, device=model.mesh.device)
    shard = model.weights.get(name)
    if shard and shard.primary and (common := shard.overlap((0,) * whole.ndim, whole.shape)):
        values, place = common
        whole[place] = values
    return model.mesh.world.all_reduce(whole)
