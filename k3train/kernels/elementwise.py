"""Norms. Each saves only its inputs and computes in float32."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from k3train.kernels.precision import widen


def rms_normalise(x: Tensor, eps: float) -> Tensor:
    """x / √(mean(x²) + eps) over the last dimension, in `x`'s dtype."""
    return _Normalise.apply(x, 1 / x.shape[-1], eps, 1.0)


def l2_normalise(x: Tensor, eps: float, scale: float = 1.0) -> Tensor:
    """scale·x / √(Σx² + eps) over the last dimension."""
    return _Normalise.apply(x, 1.0, eps, scale)


def gated_rms_norm(x: Tensor, weight: Tensor, gate: Tensor, eps: float) -> Tensor:
    """weight · x/rms(x) · σ(gate), for `x` and `gate` [..., D] and `weight` [D], in `gate`'s dtype."""
    return (weight * rms_normalise(widen(x), eps) * widen(gate).sigmoid()).to(gate.dtype)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, share: float, eps: float, scale: float) -> Tensor:
        wide = widen(x)
        inverse = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().mul_(share).add_(eps).rsqrt_()
        ctx.save_for_backward(x, inverse)
        ctx.share, ctx.scale = share, scale
        return (wide * (inverse * scale)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, inverse = ctx.saved_tensors
        d_x = d_y * (inverse * ctx.scale)
        along = (d_x * x).sum(-1, keepdim=True).mul_(inverse).mul_(inverse)
        return d_x.addcmul_(x, along, value=-ctx.share).to(x.dtype), None, None, None
