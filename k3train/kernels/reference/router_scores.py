"""The router's scores, which are float32 under any compute precision."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from k3train.kernels.precision import widen


def router_scores(x: Tensor, weight: Tensor) -> Tensor:
    """Returns σ(x·weightᵀ) [tokens, E] in float32 or wider, for `x` [tokens, d] and `weight` [E, d]."""
    return _Scores.apply(x, weight)


def _wide_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Returns a·b in float32 or wider, without rounding.

    The product of two bfloat16 values is exact in float32, so a GPU's tensor cores can do that without copies.
    """
    if a.is_cpu or a.dtype != b.dtype or a.element_size() > 2:
        return widen(a) @ widen(b)
    return torch.mm(a, b, out_dtype=torch.float32)


class _Scores(torch.autograd.Function):
    """Saves its inputs in their own dtype, and rounds the logits' gradient to it, as any other linear layer's is."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            scores = _wide_matmul(x, weight.T).sigmoid_()
        ctx.save_for_backward(x, weight, scores)
        return scores

    @staticmethod
    def backward(ctx: Any, d_scores: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight, scores = ctx.saved_tensors
        d_logits = torch.ops.aten.sigmoid_backward(d_scores, scores).to(weight.dtype)
        # Autograd casts this to the weight's `grad_dtype`, which is float32 in training.
        d_weight = _wide_matmul(d_logits.T, x) if ctx.needs_input_grad[1] else None
        return (d_logits @ weight).to(x.dtype), d_weight
