"""The gated RMSNorm of Kimi Delta Attention's output, y = weight · x/rms(x) · σ(gate). It saves only its inputs."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.triton.rows import load_wide, logistic, row_sums, rows_of, tile

# A program of the backward pass takes several tiles, so that there are fewer partial sums of the weight's gradient.
_STEPS = 16  # The most tiles that it takes.
_PROGRAMS = 2048  # The number of programs that fills a GPU.


def gated_rms_norm(x: Tensor, weight: Tensor, gate: Tensor, eps: float) -> Tensor:
    """See `reference.norms.gated_rms_norm`."""
    return _GatedNorm.apply(x.contiguous(), weight.contiguous(), gate.contiguous(), eps)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gate: Tensor, eps: float) -> Tensor:
        count = x.shape[:-1].numel()
        width = x.shape[-1]
        rows, columns = tile(width, 2048)  # A tile has whole rows, and about 2048 elements.
        ctx.save_for_backward(x, weight, gate)
        ctx.tiles = triton.cdiv(count, rows)
        ctx.settings = (count, eps, width, rows, columns)
        y = torch.empty_like(gate)
        _gated_norm_forward[(ctx.tiles,)](x, weight, gate, y, *ctx.settings)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, gate = ctx.saved_tensors
        steps = min(_STEPS, ctx.tiles // _PROGRAMS + 1)
        partial = weight.new_empty(triton.cdiv(ctx.tiles, steps), len(weight), dtype=torch.float32)
        d_x = torch.empty_like(x)
        d_gate = torch.empty_like(gate)
        tensors = x, weight, gate, d_y.contiguous(), d_x, partial, d_gate
        _gated_norm_backward[(len(partial),)](*tensors, steps, *ctx.settings, num_warps=8)
        return d_x, partial.sum(0).to(weight.dtype), d_gate, None


@triton.jit
def _gated_norm_forward(
    xs: tl.tensor,
    weights: tl.tensor,
    gates: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program computes ROWS rows of `y` from `xs` and `gates`, all [count, WIDTH], and `weights` [WIDTH]."""
    row = rows_of(tl.program_id(0), ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    at = row * WIDTH + column
    inside = (row < count) & (column < WIDTH)
    x = load_wide(xs + at, inside)
    gate = load_wide(gates + at, inside)
    weight = load_wide(weights + column, column < WIDTH)
    tl.store(y + at, x * tl.rsqrt(row_sums(x * x) / WIDTH + eps) * weight * logistic(gate), inside)


@triton.jit
def _gated_norm_backward(
    xs: tl.tensor,
    weights: tl.tensor,
    gates: tl.tensor,
    d_y: tl.tensor,
    d_x: tl.tensor,
    d_weights: tl.tensor,
    d_gates: tl.tensor,
    steps: tl.tensor,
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
        x = load_wide(xs + at, inside)
        gate = load_wide(gates + at, inside)
        d_output = load_wide(d_y + at, inside)
        inverse = tl.where(row < count, tl.rsqrt(row_sums(x * x) / WIDTH + eps), 0.0)
        normalized = x * inverse
        sigmoid = logistic(gate)
        d_weight += d_output * sigmoid * normalized
        d_normalized = d_output * sigmoid * weight
        d_y_times_y = d_normalized * normalized
        tl.store(d_gates + at, d_y_times_y * (1 - sigmoid), inside)
        tl.store(d_x + at, (d_normalized - normalized * (row_sums(d_y_times_y) / WIDTH)) * inverse, inside)
    tl.store(d_weights + program * WIDTH + column, tl.sum(d_weight, 0, keep_dims=True), column < WIDTH)
