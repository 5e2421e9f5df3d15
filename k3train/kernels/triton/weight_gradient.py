"""The routed experts' weight gradient as one grouped matmul, which adds its float32 accumulators to the running sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.triton.attention.tiles import matmul


def add_grouped_weight_gradient(total: Tensor, x: Tensor, d_y: Tensor, counts: Tensor, accumulate: bool) -> None:
    """See `reference.weight_gradient.add_grouped_weight_gradient`."""
    experts, outputs, inputs = total.shape
    grid = (triton.cdiv(inputs, 128), triton.cdiv(outputs, 128), experts)
    ends = counts.cumsum(0, dtype=torch.int32)
    tensors = total, x.contiguous(), d_y.contiguous(), ends
    _add_weight_gradient[grid](*tensors, *total.stride(), outputs, inputs, accumulate, 128, 128, 32, num_warps=4)


@triton.jit
def _add_weight_gradient(
    totals: tl.tensor,
    xs: tl.tensor,
    d_ys: tl.tensor,
    ends: tl.tensor,
    expert_stride: tl.tensor,
    output_stride: tl.tensor,
    input_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program computes a tile [HEIGHT, WIDTH] of one expert's matrix, from ROWS of the expert's rows at a time."""
    expert = tl.program_id(2).to(tl.int64)
    start = tl.load(ends + expert - 1, expert > 0, other=0)
    end = tl.load(ends + expert)
    if ACCUMULATE and start == end:
        return
    output = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
    column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    product = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for first in range(start, end, ROWS):
        row = tl.cast(first, tl.int64) + tl.arange(0, ROWS)[:, None]
        d_y = tl.load(d_ys + row * OUTPUTS + output[None, :], (row < end) & (output[None, :] < OUTPUTS), other=0.0)
        x = tl.load(xs + row * INPUTS + column, (row < end) & (column < INPUTS), other=0.0)
        product = matmul(d_y.T, x, product)
    at = totals + expert * expert_stride + output[:, None].to(tl.int64) * output_stride + column * input_stride
    inside = (output[:, None] < OUTPUTS) & (column < INPUTS)
    if ACCUMULATE:
        product += tl.load(at, inside)
    tl.store(at, product, inside)
