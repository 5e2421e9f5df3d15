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
    return _Convolution.apply(x, weight, documents.device_offsets if documents.packed else None)


def _taps(x: Tensor, weight: Tensor, offsets: Tensor | None) -> tuple[Tensor, list[Tensor | None]]:
    """The weight [lags, channels] in `x`'s dtype. And for each lag, 1 for each token whose document is that old."""
    by_lag = weight.to(x.dtype).flip(1).T[: max(x.shape[1], 1)].contiguous()
    lags = range(len(by_lag))
    return by_lag, [None if offsets is None or not lag else (offsets[:, lag:, None] >= lag).to(x.dtype) for lag in lags]


def _reaching(x: Tensor, inside: Tensor | None) -> Tensor:
    return x if inside is None else x * inside


def _convolve(x: Tensor, by_lag: Tensor, inside: list[Tensor | None]) -> Tensor:
    """Shifted sums in place: with few taps and channels last, several times faster than `conv1d`."""
    y = x * by_lag[0]
    for lag in range(1, len(by_lag)):
        y[:, lag:].addcmul_(_reaching(x[:, :-lag], inside[lag]), by_lag[lag])
    return y


class _Convolution(torch.autograd.Function):
    """Saves only its inputs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, offsets: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, offsets)
        wide = widen(x)
        return F.silu(_convolve(wide, *_taps(wide, weight, offsets)), inplace=True).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, offsets = ctx.saved_tensors
        wide = widen(x)
        by_lag, inside = _taps(wide, weight, offsets)
        d_sum = _convolve(wide, by_lag, inside)
        torch.ops.aten.silu_backward(d_y.to(wide.dtype), d_sum, grad_input=d_sum)
        d_x = d_sum * by_lag[0]
        d_weight = wide.new_zeros(weight.shape[::-1])
        d_weight[-1] = (d_sum * wide).sum((0, 1))
        for lag in range(1, len(by_lag)):
            reaching = _reaching(d_sum[:, lag:], inside[lag])
            d_x[:, :-lag].addcmul_(reaching, by_lag[lag])
            d_weight[-1 - lag] = (reaching * wide[:, :-lag]).sum((0, 1))
        return d_x.to(x.dtype), d_weight.T.to(weight.dtype).contiguous(), None
