"""Norms and the SiTU-GLU activation. Each saves only its inputs and computes in float32."""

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


def situ_glu(gate: Tensor, up: Tensor, gate_cap: float, up_cap: float) -> Tensor:
    """β₁·tanh(gate/β₁) · σ(gate) · β₂·tanh(up/β₂), with β₁ and β₂ the caps."""
    return _SituGlu.apply(gate, up, gate_cap, up_cap)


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


def _factors(gate: Tensor, up: Tensor, gate_cap: float, up_cap: float) -> tuple[Tensor, Tensor, Tensor]:
    gate = widen(gate)
    return (gate / gate_cap).tanh_(), gate.sigmoid(), (widen(up) / up_cap).tanh_()


class _SituGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, gate_cap: float, up_cap: float) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.caps = gate_cap, up_cap
        capped_gate, sigmoid, capped_up = _factors(gate, up, gate_cap, up_cap)
        return capped_gate.mul_(sigmoid).mul_(capped_up).mul_(gate_cap * up_cap).to(gate.dtype)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        gate_cap, up_cap = ctx.caps
        capped_gate, sigmoid, capped_up = _factors(gate, up, gate_cap, up_cap)
        shared = sigmoid * d_y
        d_up = torch.ops.aten.tanh_backward(shared * capped_gate, capped_up).mul_(gate_cap)
        shared *= capped_up.mul_(up_cap)
        d_gate = torch.ops.aten.tanh_backward(shared, capped_gate)
        d_gate.addcmul_(shared.mul_(capped_gate), sigmoid.sub_(1), value=-gate_cap)
        return d_gate.to(gate.dtype), d_up.to(up.dtype), None, None
