"""Bases and adapters for tests of LoRA."""

import zlib

import torch

from k3train.model.hf.writer import HFLayout
from k3train.model.init import initialize
from k3train.model.k3 import K3
from k3train.model.shard import whole_shards
from k3train.storage import locate


def save_base(model_config, folder, *, packed=True):
    """Writes a random model as the release is written: in MXFP4 and bfloat16, or else in float32."""
    model = K3(model_config)
    initialize(whole_shards(model), model_config, 5)
    state = model.state_dict()
    HFLayout(model_config, torch.float32, packed=packed).write(locate(folder), lambda name, rows: state[name][rows])
    return str(folder)


def draw_b(model, scale=0.02):
    """Gives every B the same random values in every layout. While B is zero, A has no gradient."""
    for name, shard in model.weights.items():
        if name.endswith("lora_B"):
            whole = torch.randn(shard.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
            if overlap := shard.overlap((0,) * whole.ndim, whole.shape):
                overlap[0].copy_(whole[overlap[1]] * scale)
