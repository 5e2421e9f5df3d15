"""Initial weights that depend on the seed and the tensor's name, but not on how the tensor is sharded.

A tensor is tiled over its last two dimensions, and each tile has a random stream of its own. A rank draws only the
tiles that its shard touches.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np
import torch

from k3train.config import ModelConfig
from k3train.config.lora import LoraConfig
from k3train.config.lora_parameters import specs_with_lora
from k3train.config.parameters import Init
from k3train.model.shard import TensorShard

_TILE = (32, 1024)  # Rows and columns.
_STEP_RANGE = (0.001, 0.1)  # Of softplus(dt_bias).
Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


@torch.no_grad()
def initialize(
    shards: Mapping[str, TensorShard], config: ModelConfig, seed: int, lora: LoraConfig | None = None
) -> None:
    """Fills each shard with its part of the initial value that the table of parameters gives its tensor."""
    specs = specs_with_lora(config, lora)
    for name, shard in shards.items():
        init = specs[name].init
        if init is Init.ZEROS:
            shard.data.zero_()
        elif init is Init.ONES:
            shard.data.fill_(1.0)
        elif init is Init.PASS_LAST_INPUT:
            # The matrix [0 … 0 I], whose output is the last part of its input. This shard gets its part of the I.
            rows, columns = shard.shape
            shard.data.zero_().diagonal(columns - rows + shard.offset[0] - shard.offset[1]).fill_(1)
        else:
            _draw_tiles(shard, _distribution(init, shard.shape, config), f"{seed}/{name}")


def _distribution(init: Init, shape: tuple[int, ...], config: ModelConfig) -> Draw:
    if init is Init.STEP_BIAS:
        return _step_bias
    if init is Init.UNIFORM:
        # PyTorch's default for a convolution, and PEFT's for an adapter's A. With convolutions at a matrix's scale,
        # KDA's output would start below its norm's ε.
        bound = shape[-1] ** -0.5
        return lambda generator, size: generator.uniform(-bound, bound, size)
    return lambda generator, size: generator.standard_normal(size, np.float32) * config.initializer_range


def _step_bias(generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Draws `dt_bias` as Mamba-2 does: the inverse softplus of a log-uniform step size."""
    low, high = map(math.log, _STEP_RANGE)
    return np.log(np.expm1(np.exp(generator.uniform(low, high, shape))))


def _draw_tiles(shard: TensorShard, draw: Draw, key: str) -> None:
    """Fills `shard` tile by tile. Each tile's generator is seeded by `key` and the tile's position."""
    dimensions = len(shard.shape)
    tile = list((1,) * (dimensions - 2) + _TILE[-dimensions:])
    if dimensions > 2 and math.prod(shard.shape[1:]) <= _TILE[1]:
        tile = [_TILE[0], *shard.shape[1:]]  # A convolution is a matrix with short rows.
    touched = [
        range(start // side * side, start + length, side)
        for start, length, side in zip(shard.offset, shard.data.shape, tile, strict=True)
    ]
    # Tiles are small, so a shard on a GPU is assembled on the host and copied once.
    host = shard if shard.data.is_cpu else shard.holding(torch.empty_like(shard.data, device="cpu"))
    for corner in itertools.product(*touched):
        size = tuple(min(side, total - start) for side, total, start in zip(tile, shard.shape, corner, strict=True))
        if overlap := host.overlap(corner, size):
            # Not torch's CPU generator: it keeps only 32 bits of a seed, and K3 has 85 million tiles.
            entropy = int.from_bytes(hashlib.blake2b(f"{key}/{corner}".encode(), digest_size=16).digest())
            values = draw(np.random.Generator(np.random.PCG64(entropy)), size)
            target, within_tile = overlap
            target.copy_(torch.from_numpy(values)[within_tile])
    if host is not shard:
        shard.data.copy_(host.data)
