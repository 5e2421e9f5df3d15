"""The router's scores, which are float32 under any compute precision."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.kernels.precision import widen


def router_scores(x: Tensor, weight: Tensor) -> Tensor:
    """Returns σ(x·weightᵀ) [tokens, E] in float32 or wider, for `x` [tokens, d] and `weight` [E, d]."""
    return _Scores.apply(x, weight)


class _Scores(torch.autograd.Function):
    """Saves its inputs in their own dtype. Float32 copies would be among a layer's largest activations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            scores = F.linear(widen(x), widen(weight)).sigmoid_()
        ctx.save_for_backward(x, weight, scores)
        return scores

    @staticmethod
    def backward(ctx: Any, d_scores: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight, scores = ctx.saved_tensors
        d_logits = torch.ops.aten.sigmoid_backward(d_scores, scores)
        d_weight = (d_logits.T @ widen(x)).to(weight.dtype) if ctx.needs_input_grad[1] else None
        return (d_logits @ widen(weight)).to(x.dtype), d_weight
