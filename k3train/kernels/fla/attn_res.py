"""Attention Residuals through `fused_attnres` of the flash-linear-attention (fla) library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from fla.ops.attnres import fused_attnres
from torch import Tensor

from k3train.errors import InputError

_ALIGNMENT_BYTES = 16


def mix_and_norm(sources: Sequence[Tensor], query: Tensor, weight: Tensor, eps: float) -> Tensor:
    """See `reference.attn_res.mix_and_norm`. Raises `InputError` for a hidden size that fla cannot handle."""
    dtype = sources[-1].dtype
    if len(query) * dtype.itemsize % _ALIGNMENT_BYTES:  # Its kernels assume this without checking.
        raise InputError(f"fla needs hidden states of a multiple of {_ALIGNMENT_BYTES} bytes, not {len(query)} {dtype}")
    return _MixAndNorm.apply(eps, query, weight, *(x.to(dtype) for x in sources))


def _fused(eps: float, query: Tensor, weight: Tensor, *sources: Tensor) -> Tensor:
    # The weight of the keys' RMSNorm is already folded into `query`, so fla gets ones.
    return fused_attnres(query, sources, torch.ones_like(query), weight, rms_eps=eps)


class _MixAndNorm(torch.autograd.Function):
    """Calls fla without a graph, saves the inputs itself, and recomputes the forward pass during the backward pass.

    fla keeps the sources in an attribute of its graph, where saved-tensor hooks cannot see them. Every sublayer's input
    would then stay on the GPU, even if it was meant to be offloaded or stored in FP8.
    """

    @staticmethod
    def forward(ctx: Any, eps: float, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.eps = eps
        # fla's result is a view, which autograd would not let a caller change in place.
        return _fused(eps, *inputs).detach()

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            y = _fused(ctx.eps, *inputs)
        return None, *torch.autograd.grad(y, inputs, d_y)
