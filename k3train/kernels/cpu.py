"""Products and tanh that go round MKL on AMD's processors with AVX-512, which MKL does not use there.

oneDNN, which torch also carries, multiplies twice as fast. The choice rests on the processor and the shapes, never on a
timing, so results repeat bit for bit. Anywhere else, each function here is the torch function that it is named for.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Under these, oneDNN's cost for a call eats its gain: the width of a weight, and the values of an elementwise pass.
_NARROWEST = 128
_FEWEST_ROWS = 64
_FEWEST_VALUES = 1 << 14
# oneDNN generates code for each new shape, so an expert's rows, which vary, are padded to a multiple of this.
_ROWS = 32


def _mkl_is_slow() -> bool:
    backends = torch.backends
    about = Path("/proc/cpuinfo")
    if not (backends.mkl.is_available() and backends.mkldnn.is_available() and about.exists()):
        return False
    with about.open() as lines:
        return backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in lines.read(256)


_MKL_IS_SLOW = _mkl_is_slow()


def _plain(x: Tensor) -> bool:
    if not (_MKL_IS_SLOW and x.is_cpu and x.dtype == torch.float32) or torch.compiler.is_compiling():
        return False
    wanted = bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")
    return wanted and type(x) in (Tensor, nn.Parameter)


def suits(x: Tensor, weight: Tensor, groups: int = 1) -> bool:
    """Whether oneDNN is the faster for the rows of `x` [..., in], shared by `groups` matrices like `weight`."""
    if min(weight.shape[-2:]) < _NARROWEST or x.numel() < _FEWEST_ROWS * groups * x.shape[-1]:
        return False
    return _plain(x) and _plain(weight)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a·b. oneDNN reads `b` as it lies, by rows or by columns, and copies an `a` that is not contiguous."""
    b = b if b.is_contiguous() or b.T.is_contiguous() else b.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a.detach(), b.detach().T, None, "none", [], "")


def linear(x: Tensor, weight: Tensor) -> Tensor:
    if not suits(x, weight):
        return F.linear(x, weight)
    return _Linear.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        for_x, for_weight = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        return _product(x, weight.T)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        return None if weight is None else linear(d_y, weight.T), None if x is None else linear(d_y.T, x.T)


def bmm(a: Tensor, b: Tensor) -> Tensor:
    """Without a gradient."""
    return torch.stack(list(map(_product, a, b))) if len(a) and suits(a, b, len(a)) else torch.bmm(a, b)


def baddbmm(c: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float = 1.0) -> Tensor:
    """Without a gradient."""
    if not (len(a) and suits(a, b, len(a))):
        return torch.baddbmm(c, a, b, beta=beta, alpha=alpha)
    result = torch.mul(c, beta, out=c.new_empty(c.shape))
    for part, product in zip(result, map(_product, a, b), strict=True):
        part.add_(product, alpha=alpha)
    return result


def grouped_product(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """`x` [pairs, in], in groups of `counts` rows, times `weight` [E, in, out]. Only where oneDNN `suits`."""
    y = x.new_empty(len(x), weight.shape[2])
    start = 0
    for matrix, count in zip(weight, counts.tolist(), strict=True):
        if count:
            y[start : start + count] = _product(_padded(x, start, count), matrix)[:count]
        start += count
    return y


def grouped_outer_product(a: Tensor, b: Tensor, counts: Tensor) -> Tensor:
    """aᵀ·b for each group of `counts` rows. Only where oneDNN `suits`."""
    y = a.new_empty(len(counts), a.shape[1], b.shape[1])
    start = 0
    for matrix, count in zip(y, counts.tolist(), strict=True):
        matrix[:] = _product(_padded(a, start, count).T, _padded(b, start, count)) if count else 0
        start += count
    return y


def _padded(x: Tensor, start: int, count: int) -> Tensor:
    return F.pad(x[start : start + count], (0, 0, 0, -count % _ROWS))


def tanh(x: Tensor, cap: float) -> Tensor:
    """tanh(x/cap), without a gradient."""
    if not (_plain(x) and x.numel() >= _FEWEST_VALUES):
        return (x / cap).tanh_()
    # ½ / (½ + 1/(e²ˣ − 1)) is exact at 0 and ±∞ and, unlike 2σ(2x) − 1, keeps its digits near 0.
    y = (x * (2 / cap)).expm1_().reciprocal_().add_(0.5)
    return torch.div(0.5, y, out=y)
