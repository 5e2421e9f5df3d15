"""The three matmuls of a linear layer or of the routed experts: the output, the input's gradient and the weight's.

These classes are only the arithmetic, on matrices of rows and outside autograd. `k3train.parallel.matmuls` decides when
each matmul runs, and where its result goes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from k3train.kernels import cpu
from k3train.kernels.reference.add_matmul import add_matmul
from k3train.kernels.reference.grouped_linear import grouped_matmul, grouped_weight_gradient
from k3train.kernels.registry import ops


class Products(Protocol):
    """The matmuls for `x` [rows, in], `weight` [..., out, in] and the output's gradient `d_y` [rows, out].

    A method that takes a `total` adds to it in place and returns it, or returns a new tensor if it is None.
    """

    def multiplier(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """Returns a call that gives x·weightᵀ, for any of the weights that share the input."""

    def add_input_gradient(self, total: Tensor | None, d_y: Tensor, weight: Tensor) -> Tensor: ...

    def add_weight_gradient(self, total: Tensor | None, x: Tensor, d_y: Tensor, dtype: torch.dtype) -> Tensor: ...


class DenseProducts:
    """The `Products` of a linear layer."""

    def multiplier(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda weight: cpu.mm(x, weight.T)

    def add_input_gradient(self, total: Tensor | None, d_y: Tensor, weight: Tensor) -> Tensor:
        return add_matmul(total, d_y, weight, d_y.dtype)

    def add_weight_gradient(self, total: Tensor | None, x: Tensor, d_y: Tensor, dtype: torch.dtype) -> Tensor:
        return add_matmul(total, d_y.T, x, dtype)


class GroupedProducts:
    """The `Products` of a stack of experts. The rows are sorted by expert, and `counts` [E] has each one's number.

    A frozen stack may be packed in MXFP4. It is then unpacked for each matmul, and only the packed one is kept.
    """

    def __init__(self, counts: Tensor) -> None:
        self.counts = counts

    def multiplier(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda weight: grouped_matmul(x, _unpacked(weight, x.dtype), self.counts, transposed=True)

    def add_input_gradient(self, total: Tensor | None, d_y: Tensor, weight: Tensor) -> Tensor:
        weight = _unpacked(weight, d_y.dtype)
        if total is None:
            return grouped_matmul(d_y, weight, self.counts, transposed=False)
        ops.add_grouped_input_gradient(total, d_y, weight, self.counts)
        return total

    def add_weight_gradient(self, total: Tensor | None, x: Tensor, d_y: Tensor, dtype: torch.dtype) -> Tensor:
        accumulate = total is not None
        if total is None:
            if x.is_cpu:  # The operator would copy the product into a new tensor.
                return grouped_weight_gradient(x, d_y, self.counts).to(dtype).contiguous()
            total = x.new_empty(len(self.counts), d_y.shape[1], x.shape[1], dtype=dtype)
        ops.add_grouped_weight_gradient(total, x, d_y, self.counts, accumulate)
        return total


def _unpacked(stack: Tensor, dtype: torch.dtype) -> Tensor:
    return ops.unpack_mxfp4(stack, dtype) if stack.dtype == torch.uint8 else stack
