"""The gradient of the routed experts' input, added to that from their other matrix."""

from __future__ import annotations

from torch import Tensor

from k3train.kernels.reference.grouped_linear import grouped_matmul


def add_grouped_input_gradient(total: Tensor, d_y: Tensor, weight: Tensor, counts: Tensor) -> None:
    """Multiplies each expert's rows of `d_y` [pairs, out] by its matrix in `weight` [E, out, in], and adds to `total`.

    `d_y` and `total` [pairs, in] are sorted by expert, and `counts` [E] gives each expert's number of rows. The product
    is rounded to the tensors' dtype before it is added.
    """
    total.add_(grouped_matmul(d_y, weight, counts, transposed=False))
