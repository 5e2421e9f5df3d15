"""A dense matmul that adds its result to a sum, which may be float32 although the operands are bfloat16."""

from __future__ import annotations

import torch
from torch import Tensor

from k3train.kernels import cpu


def add_matmul(total: Tensor | None, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Adds a·b to `total` in place, and returns it. Without a `total`, it returns a·b. The result has `dtype`.

    On a GPU that is one kernel, which adds its float32 accumulators to `total`. torch has no such kernel for a CPU, so
    there the product is first rounded to the operands' dtype. The tensors are matrices, and need no gradient.
    """
    if a.is_cpu:
        product = cpu.mm(a, b)
        return product.to(dtype) if total is None else total.add_(product)
    if dtype == a.dtype:
        return torch.mm(a, b) if total is None else total.addmm_(a, b)
    if total is None:
        return torch.mm(a, b, out_dtype=dtype)
    return torch.addmm(total, a, b, out_dtype=dtype, out=total)
