"""Initial weights that depend on the seed and the tensor's name, and not on how the tensor is cut.

A tensor is tiled over its last two dimensions, and each tile has a random stream of its own. A rank draws only
the tiles that its piece touches.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import re
from collections.abc import Callable, Mapping

import numpy as np
import torch

from k3train.config import ModelConfig
from k3train.config.param_names import DRAFT_INPUT
from k3train.model.shard import TensorShard

_TILE = (32, 1024)
_STEP_RANGE = (0.001, 0.1)
Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


@torch.no_grad()
def initialise(pieces: Mapping[str, TensorShard], config: ModelConfig, seed: int) -> None:
    for name, piece in pieces.items():
        if name == DRAFT_INPUT:  # [0 0 I]
            piece.data.zero_().diagonal(piece.shape[1] - piece.shape[0] + piece.offset[0] - piece.offset[1]).fill_(1)
        elif isinstance(rule := _rule(name, piece, config), float):
            piece.data.fill_(rule)
        else:
            _draw_tiles(piece, rule, f"{seed}/{name}")


def _rule(name: str, piece: TensorShard, config: ModelConfig) -> float | Draw:
    if name.endswith(("A_log", "e_score_correction_bias", "res_proj.weight")):
        return 0.0
    if re.search(r"norm\d?\.weight$", name):
        return 1.0
    if name.endswith("dt_bias"):
        return _step_bias
    if name.endswith("conv1d.weight"):
        # PyTorch's default for a convolution. At a matrix's scale, KDA's output would start below its norm's ε.
        bound = piece.shape[-1] ** -0.5
        return lambda generator, shape: generator.uniform(-bound, bound, shape)
    if len(piece.shape) < 2:
        raise NotImplementedError(f"no initial value is defined for {name}")
    return lambda generator, shape: generator.standard_normal(shape, np.float32) * config.initializer_range


def _step_bias(generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """As in Mamba-2: the inverse softplus of a log-uniform step."""
    low, high = map(math.log, _STEP_RANGE)
    return np.log(np.expm1(np.exp(generator.uniform(low, high, shape))))


def _draw_tiles(piece: TensorShard, draw: Draw, key: str) -> None:
    dimensions = len(piece.shape)
    tile = list((1,) * (dimensions - 2) + _TILE[-dimensions:])
    if dimensions > 2 and math.prod(piece.shape[1:]) <= _TILE[1]:
        tile = [_TILE[0], *piece.shape[1:]]  # A convolution is a matrix with short rows.
    touched = [
        range(start // side * side, start + length, side)
        for start, length, side in zip(piece.offset, piece.data.shape, tile, strict=True)
    ]
    # Tiles are small, so a piece on a GPU is assembled on the host and copied once.
    host = piece if piece.data.is_cpu else piece.holding(torch.empty_like(piece.data, device="cpu"))
    for corner in itertools.product(*touched):
        size = tuple(min(side, total - start) for side, total, start in zip(tile, piece.shape, corner, strict=True))
        if overlap := host.overlap(corner, size):
            # torch's CPU generator keeps 32 bits of a seed, and K3 has 85 million tiles.
            entropy = int.from_bytes(hashlib.blake2b(f"{key}/{corner}".encode(), digest_size=16).digest())
            values = draw(np.random.Generator(np.random.PCG64(entropy)), size)
            overlap[0].copy_(torch.from_numpy(values)[overlap[1]])
    if host is not piece:
        piece.data.copy_(host.data)
