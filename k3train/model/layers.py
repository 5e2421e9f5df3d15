"""The small layers that the rest is made of. Their weights start empty: `init.py` or a checkpoint fills them."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from k3train.config import ModelConfig
from k3train.kernels.cpu import linear
from k3train.kernels.reference.norms import rms_normalise
from k3train.kernels.registry import ops


class Weight(nn.Module):
    """One tensor, under the name that the release gives it."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))

    def extra_repr(self) -> str:
        return " × ".join(map(str, self.weight.shape))


class Linear(Weight):
    def __init__(self, in_width: int, out_width: int) -> None:
        super().__init__(out_width, in_width)
        self.product: Callable[[Tensor, Tensor], Tensor] = linear

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.weight)


class Embedding(Weight):
    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__(vocab_size, width)
        self.lookup: Callable[[Tensor, Tensor], Tensor] = F.embedding

    def forward(self, ids: Tensor) -> Tensor:
        return self.lookup(ids, self.weight)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * rms_normalise(x, eps)


class RMSNorm(Weight):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width)
        self.eps = eps
        self.normalise: Callable[[Tensor, Tensor, float], Tensor] = _rms_norm

    def forward(self, x: Tensor) -> Tensor:
        return self.normalise(x, self.weight, self.eps)


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.caps = config.activation_situ_beta, config.activation_situ_linear_beta
        self.gate_proj = Linear(config.hidden_size, width)
        self.up_proj = Linear(config.hidden_size, width)
        self.down_proj = Linear(width, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ops.situ_glu(self.gate_proj(x), self.up_proj(x), *self.caps))
