"""RMS, L2 and gated RMS normalization. Each computes in float32, and saves its inputs but no float32 copy of them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from k3train.kernels.precision import widen


def rms_normalize(x: Tensor, eps: float) -> Tensor:
    """Returns x / √(mean(x²) + eps) over the last dimension, in `x`'s dtype."""
    return _Normalize.apply(x, 1 / x.shape[-1], eps, 1.0)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Returns weight · x/rms(x) for `x` [..., D] and `weight` [D], in the wider of their dtypes."""
    return weight * rms_normalize(x, eps)


def l2_normalize(x: Tensor, eps: float, scale: float = 1.0) -> Tensor:
    """Returns scale·x / √(Σx² + eps) over the last dimension."""
    return _Normalize.apply(x, 1.0, eps, scale)


def gated_rms_norm(x: Tensor, weight: Tensor, gate: Tensor, eps: float) -> Tensor:
    """Returns weight · x/rms(x) · σ(gate) in `gate`'s dtype, for `x` and `gate` [..., D] and `weight` [D]."""
    return _GatedNorm.apply(x, weight, gate, eps)


def inverse_norm(x: Tensor, factor: float, eps: float) -> Tensor:
    """Returns 1 / √(factor·Σx² + eps) as [..., 1], for `x` in float32 or wider. `factor` is 1/D for RMS, 1 for L2."""
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().mul_(factor).add_(eps).rsqrt_()


def rms_gradients(d_y: Tensor, normalized: Tensor, inverse: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The backward pass of RMSNorm, y = weight·normalized, where normalized = x·inverse and inverse = 1/rms(x).

    Returns the gradients of x and of the weight, and the elementwise d_y·y, from which a gate's gradient follows.
    """
    d_y_times_y = d_y * normalized
    d_weight = d_y_times_y.reshape(-1, len(weight)).sum(0)
    d_y_times_y *= weight
    d_x = (d_y * weight).addcmul_(normalized, d_y_times_y.mean(-1, keepdim=True), value=-1)
    return d_x.mul_(inverse), d_weight.to(weight.dtype), d_y_times_y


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
        d_x, d_weight, d_y_times_y = rms_gradients(d_y * sigmoid, wide * inverse, inverse, weight)
        return d_x.to(x.dtype), d_weight, d_y_times_y.mul_(sigmoid.neg_().add_(1)).to(gate.dtype), None


class _Normalize(torch.autograd.Function):
    """scale·x / √(factor·Σx² + eps), which covers both RMS and L2 normalization."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float, eps: float, scale: float) -> Tensor:
        wide = widen(x)
        inverse = inverse_norm(wide, factor, eps)
        ctx.save_for_backward(x, inverse)
        ctx.factor = factor
        ctx.scale = scale
        return (wide * (inverse * scale)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, inverse = ctx.saved_tensors
        d_x = d_y * (inverse * ctx.scale)
        radial = (d_x * x).sum(-1, keepdim=True).mul_(inverse).mul_(inverse)
        return d_x.addcmul_(x, radial, value=-ctx.factor).to(x.dtype), None, None, None
