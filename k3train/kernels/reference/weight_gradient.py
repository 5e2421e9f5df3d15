"""The routed experts' weight gradient, added to the float32 sum over micro-batches."""

from __future__ import annotations

import torch
from torch import Tensor

from k3train.kernels.reference.grouped_linear import grouped_weight_gradient


def add_grouped_weight_gradient(total: Tensor, x: Tensor, d_y: Tensor, counts: Tensor, accumulate: bool) -> None:
    """Adds each expert's d_yᵀ·x to its matrix in `total` [E, out, in], which may have a wider dtype.

    `x` [pairs, in] and `d_y` [pairs, out] are sorted by expert, and `counts` [E] gives each expert's number of rows.
    Unless `accumulate`, the products replace what `total` holds, which may then be uninitialized, and an expert without
    rows gets zeros. This backend rounds each product to the dtype of `x` before it adds it.
    """
    if x.dtype == torch.float64:  # Checks use it, and `grouped_mm` lacks it.
        rows = counts.tolist()
        products = torch.stack([a.T @ b for a, b in zip(d_y.split(rows), x.split(rows), strict=True)])
    else:
        products = grouped_weight_gradient(x, d_y, counts)
    if accumulate:
        total.add_(products)
    else:
        total.copy_(products)
