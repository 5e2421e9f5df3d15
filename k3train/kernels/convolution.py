"""KDA's short causal convolution."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.kernels.precision import widen


def short_convolution(x: Tensor, weight: Tensor, documents: Documents) -> Tensor:
    """SiLU of a convolution of `x` [B, T, channels] by `weight` [channels, taps] that restarts at each document.

    The last tap is the current token. It computes in float32, and gives `x`'s dtype.
    """
    wide = widen(x)
    offsets = documents.device_offsets[..., None] if documents.packed else None
    return F.silu(_Convolution.apply(wide, weight.to(wide.dtype).flip(1).T.contiguous(), offsets)).to(x.dtype)


def _reaching(x: Tensor, offsets: Tensor | None, lag: int) -> Tensor:
    """`x`, which belongs to tokens `lag` onward, zeroed where the token `lag` back is of another document."""
    return x if offsets is None or lag == 0 else x * (offsets[:, lag:] >= lag)


class _Convolution(torch.autograd.Function):
    """Shifted sums in place: with few taps and channels last, several times faster than `conv1d`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, by_lag: Tensor, offsets: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, by_lag, offsets)
        y = x * by_lag[0]
        for lag in range(1, min(len(by_lag), x.shape[1])):
            y[:, lag:].addcmul_(_reaching(x[:, :-lag], offsets, lag), by_lag[lag])
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor, None]:
        x, by_lag, offsets = ctx.saved_tensors
        d_x, d_weight = d_y * by_lag[0], torch.zeros_like(by_lag)
        d_weight[0] = (d_y * x).sum((0, 1))
        for lag in range(1, min(len(by_lag), x.shape[1])):
            reaching = _reaching(d_y[:, lag:], offsets, lag)
            d_x[:, :-lag].addcmul_(reaching, by_lag[lag])
            d_weight[lag] = (reaching * x[:, :-lag]).sum((0, 1))
        return d_x, d_weight, None
