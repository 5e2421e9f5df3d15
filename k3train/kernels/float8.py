"""Matmuls on FP8 operands (``train.fp8_matmuls``), with torchao's scaling for each row.

The output and the input's gradient multiply E4M3 operands, with a scale for each row or column that is a power of two.
The weight's gradient keeps its bfloat16 operands, as in torchao's recipe ``rowwise_with_gw_hp``. It is added to its
float32 sum within the matmul, which a scaled matmul cannot do.

torchao's layers are not used, since they would replace the backward pass of `k3train.parallel.matmuls`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torchao.float8.float8_ops import addmm_float8_unwrapped

from k3train.errors import InputError
from k3train.kernels.products import GroupedProducts, Products
from k3train.kernels.reference import float8_casts, fp8
from k3train.kernels.registry import ops

_HOPPER = 9  # Its compute capability.
_MULTIPLE = 16  # The scaled matmuls take only weights whose sides are multiples of this.
Operand = tuple[Tensor, Tensor]  # Rows in E4M3 [..., rows, width], and the factors [..., rows] that scaled them.


class Casts(Protocol):
    """A backend's module `float8_casts`."""

    def cast_rows(self, x: Tensor) -> Operand: ...

    def cast_columns(self, x: Tensor) -> Operand: ...


def casts_for(device: torch.device) -> Casts:
    """Returns the casts of the backend that was selected for FP8 storage, whose rounding they share.

    Raises `InputError` for a GPU that lacks the matmuls, or on which Triton's casts differ from torchao's.
    """
    # torch's grouped matmul with a scale for each row has a kernel only for Hopper.
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] != _HOPPER:
        name = torch.cuda.get_device_name(device)
        raise InputError(f"train.fp8_matmuls=true needs a Hopper GPU, such as an H100 or H200, but this one is {name}")
    if ops.to_fp8 is fp8.to_fp8:
        return float8_casts
    fused: Casts = importlib.import_module("k3train.kernels.triton.float8_casts")
    if device.type == "cuda" and not _match_torchao(fused, device):
        raise InputError("Triton's FP8 casts differ from torchao's on this GPU. Set kernels.backend=torch.")
    return fused


def _match_torchao(casts: Casts, device: torch.device) -> bool:
    x = torch.randn(2, 80, 208, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    ours = *casts.cast_rows(x), *casts.cast_columns(x)
    theirs = *float8_casts.cast_rows(x), *float8_casts.cast_columns(x)
    return all(a.view(torch.int8).equal(b.view(torch.int8)) for a, b in zip(ours, theirs, strict=True))


def _restored(values: Tensor, factors: Tensor) -> Tensor:
    """Returns an operand's rows in bfloat16, which holds them exactly."""
    return values.bfloat16().div_(factors[..., None].bfloat16())


class Float8Products:
    """The `Products` of `plain` on FP8 operands. A CPU rounds the operands likewise, and multiplies them in bfloat16.

    A weight with a side shorter than `narrowest` is left to `plain`: its casts would take longer than its matmul.
    """

    def __init__(self, plain: Products, casts: Casts, narrowest: int) -> None:
        self._plain = plain
        self._casts = casts
        self._narrowest = narrowest

    def multiplier(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        plain = self._plain.multiplier(x)
        if not len(x) or not self._fits(x.shape[1]):
            return plain
        rows = self._casts.cast_rows(x)

        def multiply(weight: Tensor) -> Tensor:
            if not self._fits(weight.shape[-2]):
                return plain(weight)
            return self._multiply(*rows, *self._casts.cast_rows(weight))

        return multiply

    def add_input_gradient(self, total: Tensor | None, d_y: Tensor, weight: Tensor) -> Tensor:
        if not len(d_y) or not all(map(self._fits, weight.shape[-2:])):
            return self._plain.add_input_gradient(total, d_y, weight)
        d_x = self._multiply(*self._casts.cast_rows(d_y), *self._casts.cast_columns(weight))
        return d_x if total is None else total.add_(d_x)

    def add_weight_gradient(self, total: Tensor | None, x: Tensor, d_y: Tensor, dtype: torch.dtype) -> Tensor:
        return self._plain.add_weight_gradient(total, x, d_y, dtype)

    def _fits(self, side: int) -> bool:
        return side >= self._narrowest and side % _MULTIPLE == 0

    def _multiply(self, a: Tensor, a_factors: Tensor, b: Tensor, b_factors: Tensor) -> Tensor:
        """Returns a·bᵀ in bfloat16, for two operands. For the experts, `b` is a stack."""
        if a.is_cpu:
            return self._plain.multiplier(_restored(a, a_factors))(_restored(b, b_factors))
        # Without the fast accumulation, torch's kernels with a scale for each row are slow.
        if isinstance(self._plain, GroupedProducts):
            ends = self._plain.counts.cumsum(0, dtype=torch.int32)
            scales = a_factors.reciprocal(), b_factors.reciprocal()
            return torch._scaled_grouped_mm(a, b.mT, *scales, ends, out_dtype=torch.bfloat16, use_fast_accum=True)
        return addmm_float8_unwrapped(a, a_factors[:, None], b.T, b_factors[None], torch.bfloat16, use_fast_accum=True)
