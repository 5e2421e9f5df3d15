"""Faster float32 matmuls and tanh for AMD processors with AVX-512.

torch sends these operations to MKL, which does not use AVX-512 on AMD. oneDNN, which torch also includes, multiplies
twice as fast there. The choice depends on the processor and the shapes, never on a timing, so results repeat bit for
bit. On other hardware, `linear`, `mm`, `bmm` and `baddbmm` call the torch function of the same name. `tanh(x, cap)`
differs from torch's in that it divides by a soft cap first: it returns tanh(x/cap) on any hardware.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Below these sizes, the overhead of a call outweighs the gain: a weight's shorter side, a matmul's rows, and the number
# of values in a tanh.
_NARROWEST = 128
_FEWEST_ROWS = 64
_FEWEST_VALUES = 1 << 14
# oneDNN generates code for each new shape, so an expert's rows, which vary, are padded to a multiple of this.
_ROW_MULTIPLE = 32


def _mkl_is_slow() -> bool:
    backends = torch.backends
    cpuinfo = Path("/proc/cpuinfo")
    if not (backends.mkl.is_available() and backends.mkldnn.is_available() and cpuinfo.exists()):
        return False
    with cpuinfo.open() as lines:
        return backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in lines.read(256)


_MKL_IS_SLOW = _mkl_is_slow()


def _is_eligible(x: Tensor) -> bool:
    """Returns whether `x` may take the fast path: a plain float32 CPU tensor, outside autocast and torch.compile."""
    if not (_MKL_IS_SLOW and x.is_cpu and x.dtype == torch.float32) or torch.compiler.is_compiling():
        return False
    enabled = bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")
    return enabled and type(x) in (Tensor, nn.Parameter)


def uses_onednn(x: Tensor, weight: Tensor, groups: int = 1) -> bool:
    """Returns whether oneDNN is faster for the rows of `x` [..., in], split among `groups` matrices like `weight`."""
    if min(weight.shape[-2:]) < _NARROWEST or x.numel() < _FEWEST_ROWS * groups * x.shape[-1]:
        return False
    return _is_eligible(x) and _is_eligible(weight)


def _onednn_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Returns a·b. oneDNN reads a row-major or column-major `b` in place, and copies an `a` that is not contiguous."""
    b = b if b.is_contiguous() or b.T.is_contiguous() else b.contiguous()
    # The operator takes b transposed, as `F.linear` does. The last four arguments ask for no bias and no activation.
    return torch.ops.mkldnn._linear_pointwise(a.detach(), b.detach().T, None, "none", [], "")


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` without a bias: `x` [..., in] and `weight` [out, in] give [..., out]."""
    if not uses_onednn(x, weight):
        return F.linear(x, weight)
    return _Linear.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])


class _Linear(torch.autograd.Function):
    """x·weightᵀ through oneDNN. It saves each input only if the other needs a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        for_x, for_weight = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        return _onednn_matmul(x, weight.T)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        d_x = None if weight is None else linear(d_y, weight.T)
        d_weight = None if x is None else linear(d_y.T, x.T)
        return d_x, d_weight


def mm(a: Tensor, b: Tensor) -> Tensor:
    """`torch.mm`, for tensors that need no gradient."""
    return _onednn_matmul(a, b) if uses_onednn(a, b) else torch.mm(a, b)


def bmm(a: Tensor, b: Tensor) -> Tensor:
    """`torch.bmm`, for tensors that need no gradient."""
    if not (len(a) and uses_onednn(a, b, len(a))):
        return torch.bmm(a, b)
    return torch.stack(list(map(_onednn_matmul, a, b)))


def baddbmm(c: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float = 1.0) -> Tensor:
    """`torch.baddbmm`, beta·c + alpha·a·b, for tensors that need no gradient."""
    if not (len(a) and uses_onednn(a, b, len(a))):
        return torch.baddbmm(c, a, b, beta=beta, alpha=alpha)
    result = torch.mul(c, beta, out=c.new_empty(c.shape))
    for part, matmul in zip(result, map(_onednn_matmul, a, b), strict=True):
        part.add_(matmul, alpha=alpha)
    return result


def grouped_matmul(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """Multiplies each group of rows of `x` [rows, in] by its matrix in `weight` [E, in, out].

    `counts` [E] gives the rows of each group. Call it only where `uses_onednn` is true.
    """
    y = x.new_empty(len(x), weight.shape[2])
    start = 0
    for matrix, count in zip(weight, counts.tolist(), strict=True):
        if count:
            y[start : start + count] = _onednn_matmul(_padded_rows(x, start, count), matrix)[:count]
        start += count
    return y


def grouped_transposed_matmul(a: Tensor, b: Tensor, counts: Tensor) -> Tensor:
    """Returns aᵀ·b [E, m, n] for each group of rows of `a` [rows, m] and `b` [rows, n].

    `counts` [E] gives the rows of each group. Call it only where `uses_onednn` is true.
    """
    y = a.new_empty(len(counts), a.shape[1], b.shape[1])
    start = 0
    for matrix, count in zip(y, counts.tolist(), strict=True):
        if count:
            matrix[:] = _onednn_matmul(_padded_rows(a, start, count).T, _padded_rows(b, start, count))
        else:
            matrix[:] = 0
        start += count
    return y


def _padded_rows(x: Tensor, start: int, count: int) -> Tensor:
    return F.pad(x[start : start + count], (0, 0, 0, -count % _ROW_MULTIPLE))


def tanh(x: Tensor, cap: float) -> Tensor:
    """Returns tanh(x/cap), for a tensor that needs no gradient."""
    if not (_is_eligible(x) and x.numel() >= _FEWEST_VALUES):
        return (x / cap).tanh_()
    # With z = x/cap, tanh(z) = ½ / (½ + 1/expm1(2z)). That is exact at 0 and ±∞ and, unlike 2σ(2z) − 1, it keeps its
    # precision near 0.
    y = (x * (2 / cap)).expm1_().reciprocal_().add_(0.5)
    return torch.div(0.5, y, out=y)
