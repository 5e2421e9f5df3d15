"""Moving tokens into expert order, multiplying each group by its expert's matrix, and moving them back."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.kernels.precision import widen

_ALIGNMENT_BYTES = 16


def count(ids: Tensor, bins: int) -> Tensor:
    """How often each of 0 to `bins` − 1 occurs. Unlike `bincount`, it does not wait for the device."""
    ids = ids.flatten()
    return ids.new_zeros(bins).scatter_add_(0, ids, torch.ones_like(ids))


def inverse_permutation(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def permute(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """Rows `order` of `x` with each row repeated to make ``len(order)`` in all. `inverse` undoes `order`.

    The backward pass gathers too, where indexing would scatter with atomics, in no fixed order.
    """
    return _Permute.apply(x, order, inverse)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = len(order) // len(x) if len(x) else 1
        return x.index_select(0, order // ctx.copies if ctx.copies > 1 else order)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        d_x = d_y.index_select(0, *ctx.saved_tensors)
        return (d_x.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else d_x), None, None


def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    """The sum of `outputs` [tokens·k, width], in token order, weighted by `weights` [tokens, k], in float32."""
    return (widen(outputs).unflatten(0, weights.shape) * weights[..., None]).sum(1).to(outputs.dtype)


def grouped_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """`x` [pairs, in], sorted by expert with `counts` [E] rows each, times `weight` [E, out, in]."""
    return _padded_linear(x, weight, counts) if x.dtype == torch.float64 else _GroupedLinear.apply(x, weight, counts)


def grouped_weight_gradient(x: Tensor, d_y: Tensor, counts: Tensor) -> Tensor:
    """The gradient of `grouped_linear` with respect to its weight."""
    if not len(x):
        return x.new_zeros(len(counts), d_y.shape[1], x.shape[1])
    d_weight = F.grouped_mm(_aligned(d_y).T, _aligned(x), offs=counts.cumsum(0, dtype=torch.int32))
    if not x.is_cpu:  # Some GPU kernels leave the result of an empty group unwritten.
        d_weight.masked_fill_((counts == 0)[:, None, None], 0)
    return d_weight[:, : d_y.shape[1], : x.shape[1]]


def _grouped_product(x: Tensor, weight: Tensor, counts: Tensor, *, transposed: bool) -> Tensor:
    width = weight.shape[1 if transposed else 2]
    if not len(x):
        return x.new_empty(0, width)
    weight = _aligned(weight, both=True)
    y = F.grouped_mm(_aligned(x), weight.mT if transposed else weight, offs=counts.cumsum(0, dtype=torch.int32))
    return y if y.shape[1] == width else y[:, :width].contiguous()


class _GroupedLinear(torch.autograd.Function):
    """With no rows at all it still gives gradients, of zero, because other ranks wait for them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, counts)
        return _grouped_product(x, weight, counts, transposed=True)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, counts = ctx.saved_tensors
        d_weight = grouped_weight_gradient(x, d_y, counts) if ctx.needs_input_grad[1] else None
        return _grouped_product(d_y, weight, counts, transposed=False), d_weight, None


def _aligned(x: Tensor, both: bool = False) -> Tensor:
    """`grouped_mm` wants rows of a multiple of 16 bytes, which K3's own sizes have."""
    multiple = _ALIGNMENT_BYTES // x.element_size()
    padding = (0, -x.shape[-1] % multiple, 0, -x.shape[-2] % multiple if both else 0)
    return F.pad(x, padding) if any(padding) else x.contiguous()


def _padded_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """`grouped_mm` has no float64, which only checks use: pad every group to the longest."""
    real = torch.arange(int(counts.max()), device=x.device) < counts[:, None]
    padded = x.new_zeros(*real.shape, x.shape[1]).index_put((real,), x)
    return (padded @ weight.mT)[real]
