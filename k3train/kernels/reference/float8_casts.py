"""Casts a matmul's operands to FP8 with a scale for each row, by torchao. Only `k3train.kernels.float8` imports it."""

from __future__ import annotations

import torch
from torch import Tensor
from torchao.float8 import ScalingGranularity
from torchao.float8.float8_utils import tensor_to_scale, to_fp8_saturated

_E4M3 = torch.float8_e4m3fn


def cast_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the rows of `x` [..., rows, width] times their factors, in E4M3 and contiguous, and the factors.

    A row's factor [..., rows] is float32, and the largest power of two by which none of its values overflows.
    """
    factors = tensor_to_scale(
        x, _E4M3, scaling_granularity=ScalingGranularity.AXISWISE, axiswise_dim=-1, round_scales_to_power_of_2=True
    )
    return to_fp8_saturated(x * factors, _E4M3).contiguous(), factors[..., 0].contiguous()


def cast_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `cast_rows` of the transpose of `x`."""
    return cast_rows(x.mT)
