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
    return _GatedNorm.apply(x, weight, gate, eps)


def inverse_norm(x: Tensor, share: float, eps: float) -> Tensor:
    """1 / √(share·Σx² + eps) [..., 1], for an `x` of float32 or wider."""
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().mul_(share).add_(eps).rsqrt_()


def rms_gradients(d_y: Tensor, normal: Tensor, inverse: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For y = weight·normal with normal = x·inverse: the gradients of x and of the weight, and d_y·y."""
    along = d_y * normal
    d_weight = along.reshape(-1, len(weight)).sum(0)
    along *= weight
    d_x = (d_y * weight).addcmul_(normal, along.mean(-1, keepdim=True), value=-1)
    return d_x.mul_(inverse), d_weight.to(weight.dtype), along


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gate: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight, gate)
        ctx.eps = eps
        wide = widen(x)
        y = wide * inverse_norm(wide, 1 / x.shape[-1], eps)
        return y.mul_(weight).mul_(widen(gate).sigmoid()).to(gate.dtype)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, gate = ctx.saved_tensors
        wide = widen(x)
        sigmoid = widen(gate).sigmoid()
        inverse = inverse_norm(wide, 1 / x.shape[-1], ctx.eps)
        d_x, d_weight, along = rms_gradients(d_y * sigmoid, wide * inverse, inverse, weight)
        return d_x.to(x.dtype), d_weight, along.mul_(sigmoid.neg_().add_(1)).to(gate.dtype), None


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, share: float, eps: float, scale: float) -> Tensor:
        wide = widen(x)
        inverse = inverse_norm(wide, share, eps)
        ctx.save_for_backward(x, inverse)
        ctx.share = share
        ctx.scale = scale
        return (wide * (inverse * scale)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, inverse = ctx.saved_tensors
        d_x = d_y * (inverse * ctx.scale)
        along = (d_x * x).sum(-1, keepdim=True).mul_(inverse).mul_(inverse)
        return d_x.addcmul_(x, along, value=-ctx.share).to(x.dtype), None, None, None
