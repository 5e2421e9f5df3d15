"""Builds small random models with a draft."""

from pathlib import Path

import torch

from k3train import load_config
from k3train.model.hf.load_save import filled_model
from k3train.model.init import initialize
from k3train.model.k3 import K3
from k3train.model.shard import whole_shards

FROZEN_DRAFT = Path(__file__).parents[1] / "frozen" / "v1" / "draft"
# Three blocks, with both mixers. Wide weights leave no term too small to show a mistake.
SIZES = ["model.num_hidden_layers=3", "model.attn_res_block_size=1", "model.initializer_range=0.15"]


def random_drafter(*overrides, qat=False, dtype=torch.float32) -> K3:
    """Returns a random model whose draft reads all three blocks, and whose AttnRes queries are not zero."""
    config = load_config("tiny", [*SIZES, "draft.tune=true", *overrides]).model
    random = torch.Generator().manual_seed(0)
    source = K3(config)
    initialize(pieces := whole_shards(source), config, 0)
    for name, piece in pieces.items():
        if name.endswith(("feature_proj.weight", "res_proj.weight")):
            piece.data.add_(torch.randn(piece.shape, generator=random), alpha=0.1)

    def fill(wanted):
        for name, piece in wanted.items():
            piece.data.copy_(pieces[name].data)

    model = filled_model(config, fill, dtype, qat=qat)
    model.draft_tokens = 3
    return model


def finish(generator):
    while len(generator):
        generator.step()
