"""The precision in which operators compute statistics, decays and sums: float32, or float64 in checks."""

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """Returns `x` in float32, unless its dtype is wider already."""
    return x if x.dtype == torch.float32 else x.to(torch.promote_types(x.dtype, torch.float32))
