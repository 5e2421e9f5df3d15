"""The short depthwise causal convolution that Kimi Delta Attention (KDA) applies to q, k and v."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.kernels.precision import widen


def short_convolution(x: Tensor, weight: Tensor, documents: Documents) -> Tensor:
    """Convolves `x` [B, T, channels] with `weight` [channels, taps] within each document, and applies SiLU.

    The last tap multiplies the current token. It computes in float32, and returns `x`'s dtype.
    """
    return _Convolution.apply(x, weight, documents.device_offsets if documents.packed else None)


def _weights_and_masks(x: Tensor, weight: Tensor, offsets: Tensor | None) -> tuple[Tensor, list[Tensor | None]]:
    """Returns the weight as [lags, channels] in `x`'s dtype, and a mask for each lag.

    Lag 0 is the current token. A mask [B, T − lag, 1] is 1 where the token `lag` back belongs to the same document. It
    is None where nothing needs masking.
    """
    by_lag = weight.to(x.dtype).flip(1).T[: max(x.shape[1], 1)].contiguous()
    masks: list[Tensor | None] = [None] * len(by_lag)
    if offsets is not None:
        for lag in range(1, len(by_lag)):
            masks[lag] = (offsets[:, lag:, None] >= lag).to(x.dtype)
    return by_lag, masks


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask


def _convolve(x: Tensor, by_lag: Tensor, masks: list[Tensor | None]) -> Tensor:
    """Sums shifted copies of `x`. With few taps and channels last, that is several times faster than `conv1d`."""
    y = x * by_lag[0]
    for lag in range(1, len(by_lag)):
        y[:, lag:].addcmul_(_masked(x[:, :-lag], masks[lag]), by_lag[lag])
    return y


class _Convolution(torch.autograd.Function):
    """Convolution and SiLU. It saves only its inputs, and recomputes the convolution in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, offsets: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, offsets)
        wide = widen(x)
        return F.silu(_convolve(wide, *_weights_and_masks(wide, weight, offsets)), inplace=True).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, offsets = ctx.saved_tensors
        wide = widen(x)
        by_lag, masks = _weights_and_masks(wide, weight, offsets)
        d_sum = _convolve(wide, by_lag, masks)
        torch.ops.aten.silu_backward(d_y.to(wide.dtype), d_sum, grad_input=d_sum)
        d_x = d_sum * by_lag[0]
        d_weight = wide.new_zeros(weight.shape[::-1])
        d_weight[-1] = (d_sum * wide).sum((0, 1))
        for lag in range(1, len(by_lag)):
            d_masked = _masked(d_sum[:, lag:], masks[lag])
            d_x[:, :-lag].addcmul_(d_masked, by_lag[lag])
            d_weight[-1 - lag] = (d_masked * wide[:, :-lag]).sum((0, 1))
        return d_x.to(x.dtype), d_weight.T.to(weight.dtype).contiguous(), None
