"""The grouped matmuls of the routed experts, on rows that are sorted by expert."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.kernels import cpu

_ALIGNMENT_BYTES = 16


def grouped_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """Applies each expert's matrix in `weight` [E, out, in] to its rows of `x` [pairs, in]. Returns [pairs, out].

    `x` is sorted by expert, and `counts` [E] gives each expert's number of rows.
    """
    if x.dtype == torch.float64:
        return _padded_linear(x, weight, counts)
    return _GroupedLinear.apply(x, weight, counts)


def grouped_weight_gradient(x: Tensor, d_y: Tensor, counts: Tensor) -> Tensor:
    """Returns the gradient [E, out, in] of `grouped_linear`'s weight, given that of its output, `d_y` [pairs, out]."""
    if not len(x):
        return x.new_zeros(len(counts), d_y.shape[1], x.shape[1])
    if cpu.uses_onednn(x, d_y, len(counts)):
        return cpu.grouped_transposed_matmul(d_y, x, counts)
    d_weight = F.grouped_mm(_aligned(d_y).T, _aligned(x), offs=counts.cumsum(0, dtype=torch.int32))
    if not x.is_cpu:  # Some GPU kernels leave the result of an empty group unwritten.
        d_weight.masked_fill_((counts == 0)[:, None, None], 0)
    return d_weight[:, : d_y.shape[1], : x.shape[1]]


def grouped_matmul(x: Tensor, weight: Tensor, counts: Tensor, *, transposed: bool) -> Tensor:
    """Multiplies each group of rows by its matrix, or by its transpose, for tensors that need no gradient."""
    width = weight.shape[1 if transposed else 2]
    if not len(x):
        return x.new_empty(0, width)
    if cpu.uses_onednn(x, weight, len(counts)):
        return cpu.grouped_matmul(x, weight.mT if transposed else weight, counts)
    weight = _aligned(weight, both=True)
    y = F.grouped_mm(_aligned(x), weight.mT if transposed else weight, offs=counts.cumsum(0, dtype=torch.int32))
    return y if y.shape[1] == width else y[:, :width].contiguous()


class _GroupedLinear(torch.autograd.Function):
    """`grouped_linear`. Even with no rows it returns gradients, of zero, because other ranks wait for them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, counts)
        return grouped_matmul(x, weight, counts, transposed=True)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, counts = ctx.saved_tensors
        d_weight = grouped_weight_gradient(x, d_y, counts) if ctx.needs_input_grad[1] else None
        return grouped_matmul(d_y, weight, counts, transposed=False), d_weight, None


def _aligned(x: Tensor, both: bool = False) -> Tensor:
    """Returns `x`, padded or copied if need be, so that `grouped_mm` accepts it. `both` pads the last two dimensions.

    A row's length must be a multiple of 16 bytes, as K3's are. On a GPU, so must the address at which each row starts.
    """
    multiple = _ALIGNMENT_BYTES // x.element_size()
    padding = (0, -x.shape[-1] % multiple, 0, -x.shape[-2] % multiple if both else 0)
    if any(padding):
        return F.pad(x, padding).contiguous()
    # A view into a larger buffer may be contiguous, and still start anywhere.
    misaligned = any(elements % multiple for elements in (x.storage_offset(), *x.stride()[:-1]))
    return x.clone(memory_format=torch.contiguous_format) if misaligned else x.contiguous()


def _padded_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """`grouped_linear` for float64, which checks use and `grouped_mm` lacks. It pads every group to the longest."""
    real = torch.arange(int(counts.max()), device=x.device) < counts[:, None]
    padded = x.new_zeros(*real.shape, x.shape[1]).index_put((real,), x)
    return (padded @ weight.mT)[real]
