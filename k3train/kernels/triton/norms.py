"""RMSNorm, y = weight · x/rms(x), and its gated form for Kimi Delta Attention's output, which multiplies by σ(gate).

Both save only their inputs. One pair of kernels serves both: without a gate, its arguments are None.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.triton.rows import as_matrix, load_wide, logistic, row_sums, rows_of, tile

# A program of the backward pass takes several tiles, so that there are fewer partial sums of the weight's gradient.
_STEPS = 16  # The most tiles that it takes.
_PROGRAMS = 512  # It takes no more than leave this many programs, to fill a GPU.


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """See `reference.norms.rms_norm`."""
    return _Norm.apply(x, weight.contiguous(), None, eps)


def gated_rms_norm(x: Tensor, weight: Tensor, gate: Tensor, eps: float) -> Tensor:
    """See `reference.norms.gated_rms_norm`."""
    return _Norm.apply(x, weight.contiguous(), gate.contiguous(), eps)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gate: Tensor | None, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight, gate)
        matrix = as_matrix(x)
        count, width = matrix.shape
        rows, columns = tile(width, 2048)  # A tile has whole rows, and about 2048 elements.
        ctx.tiles = triton.cdiv(count, rows)
        ctx.settings = (count, eps, width, rows, columns)
        ctx.warps = min(rows * columns // 256, 16)
        y = x.new_empty(x.shape, dtype=torch.result_type(x, weight) if gate is None else gate.dtype)
        _norm_forward[(ctx.tiles,)](matrix, weight, gate, y, matrix.stride(0), *ctx.settings, num_warps=ctx.warps // 2)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, gate = ctx.saved_tensors
        matrix = as_matrix(x)
        steps = max(1, min(_STEPS, ctx.tiles // _PROGRAMS))
        partial = weight.new_empty(triton.cdiv(ctx.tiles, steps), len(weight), dtype=torch.float32)
        d_x = x.new_empty(x.shape)
        d_gate = None if gate is None else torch.empty_like(gate)
        tensors = matrix, weight, gate, d_y.contiguous(), d_x, partial, d_gate
        _norm_backward[(len(partial),)](*tensors, steps, matrix.stride(0), *ctx.settings, num_warps=ctx.warps)
        return d_x, partial.sum(0).to(weight.dtype), d_gate, None


@triton.jit
def _norm_forward(
    xs: tl.tensor,
    weights: tl.tensor,
    gates: tl.tensor,
    ys: tl.tensor,
    x_stride: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program computes ROWS rows of `ys` from `xs` and `gates`, all [count, WIDTH], and `weights` [WIDTH]."""
    row = rows_of(tl.program_id(0), ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    at = row * WIDTH + column
    inside = (row < count) & (column < WIDTH)
    x = load_wide(xs + row * x_stride + column, inside)
    y = x * tl.rsqrt(row_sums(x * x) / WIDTH + eps) * load_wide(weights + column, column < WIDTH)
    if gates is not None:
        y *= logistic(load_wide(gates + at, inside))
    tl.store(ys + at, y, inside)


@triton.jit
def _norm_backward(
    xs: tl.tensor,
    weights: tl.tensor,
    gates: tl.tensor,
    d_y: tl.tensor,
    d_x: tl.tensor,
    d_weights: tl.tensor,
    d_gates: tl.tensor,
    steps: tl.tensor,
    x_stride: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program computes `d_x` and `d_gates` [count, WIDTH] for `steps` consecutive tiles of ROWS rows.

    It writes its sum for the weight's gradient to its row of `d_weights` [programs, WIDTH].
    """
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    weight = load_wide(weights + column, column < WIDTH)
    d_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(steps):
        row = rows_of(program * steps + step, ROWS)
        at = row * WIDTH + column
        inside = (row < count) & (column < WIDTH)
        x = load_wide(xs + row * x_stride + column, inside)
        d_output = load_wide(d_y + at, inside)
        if gates is not None:
            sigmoid = logistic(load_wide(gates + at, inside))
            d_output *= sigmoid
        inverse = tl.where(row < count, tl.rsqrt(row_sums(x * x) / WIDTH + eps), 0.0)
        normalized = x * inverse
        d_weight += d_output * normalized
        d_normalized = d_output * weight
        d_y_times_y = d_normalized * normalized
        if gates is not None:
            tl.store(d_gates + at, d_y_times_y * (1 - sigmoid), inside)
        tl.store(d_x + at, (d_normalized - normalized * (row_sums(d_y_times_y) / WIDTH)) * inverse, inside)
    tl.store(d_weights + program * WIDTH + column, tl.sum(d_weight, 0, keep_dims=True), column < WIDTH)
