"""The SiTU-GLU activation.

SiTU-GLU is a SwiGLU with the soft caps β₁ = `gate_cap` and β₂ = `up_cap`. With w a row's routing weight, or 1:

    y = w · β₁·tanh(gate/β₁) · σ(gate) · β₂·tanh(up/β₂)
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.triton.rows import load_wide, logistic, row_sums, rows_of, tile


def situ_glu(gate: Tensor, up: Tensor, gate_cap: float, up_cap: float, weights: Tensor | None = None) -> Tensor:
    """See `reference.situ_glu.situ_glu`."""
    weights = None if weights is None else weights.contiguous()
    return _SituGlu.apply(gate.contiguous(), up.contiguous(), weights, float(gate_cap), float(up_cap))


class _SituGlu(torch.autograd.Function):
    """SiTU-GLU. It saves only its inputs."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weights: Tensor | None, gate_cap: float, up_cap: float) -> Tensor:
        count = gate.shape[:-1].numel()
        width = gate.shape[-1]
        rows, columns = tile(width, 2048, 1024)  # A tile has 2048 elements, in at most 1024 columns.
        ctx.save_for_backward(gate, up, weights)
        ctx.grid = (triton.cdiv(count, rows),)
        ctx.settings = (count, gate_cap, up_cap, width, rows, columns)
        y = torch.empty_like(gate)
        _situ_forward[ctx.grid](gate, up, weights, y, *ctx.settings)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        gradients = [None if x is None else torch.empty_like(x) for x in inputs]
        _situ_backward[ctx.grid](*inputs, d_y.contiguous(), *gradients, *ctx.settings)
        return *gradients, None, None


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Returns tanh(x) as 2σ(2x) − 1, or by its Taylor series near zero, where that difference loses precision.

    The hardware's own tanh has only 11 bits.
    """
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.04, series, 2 * logistic(2 * x) - 1)


@triton.jit
def activation(
    gate: tl.tensor, up: tl.tensor, weight: tl.tensor, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr
) -> tl.tensor:
    return _tanh(gate * (1 / GATE_CAP)) * logistic(gate) * _tanh(up * (1 / UP_CAP)) * (weight * GATE_CAP * UP_CAP)


@triton.jit
def activation_gradients(
    gate: tl.tensor, up: tl.tensor, weight: tl.tensor, d_y: tl.tensor, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the gradients of `gate` and `up`, and the terms of the weight's gradient without their factor β₁·β₂."""
    capped_gate = _tanh(gate * (1 / GATE_CAP))
    sigmoid = logistic(gate)
    capped_up = _tanh(up * (1 / UP_CAP))
    shared = d_y * sigmoid
    slope = 1 - capped_gate * capped_gate + GATE_CAP * capped_gate * (1 - sigmoid)
    d_gate = shared * capped_up * slope * (weight * UP_CAP)
    d_up = shared * capped_gate * (1 - capped_up * capped_up) * (weight * GATE_CAP)
    return d_gate, d_up, shared * capped_gate * capped_up


@triton.jit
def _situ_forward(
    gates: tl.tensor,
    ups: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program computes ROWS rows of `y` from `gates` and `ups`, all [count, WIDTH], COLUMNS channels at a time.

    `weights` [count] holds the routing weights, or is None.
    """
    row = rows_of(tl.program_id(0), ROWS)
    weight = 1.0 if weights is None else load_wide(weights + row, row < count)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        at = row * WIDTH + column
        inside = (row < count) & (column < WIDTH)
        gate = load_wide(gates + at, inside)
        up = load_wide(ups + at, inside)
        tl.store(y + at, activation(gate, up, weight, GATE_CAP, UP_CAP), inside)


@triton.jit
def _situ_backward(
    gates: tl.tensor,
    ups: tl.tensor,
    weights: tl.tensor,
    d_y: tl.tensor,
    d_gates: tl.tensor,
    d_ups: tl.tensor,
    d_weights: tl.tensor,
    count: tl.tensor,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program computes ROWS rows of `d_gates` and `d_ups` [count, WIDTH], and of `d_weights` [count] if given."""
    row = rows_of(tl.program_id(0), ROWS)
    weight = 1.0 if weights is None else load_wide(weights + row, row < count)
    d_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        at = row * WIDTH + column
        inside = (row < count) & (column < WIDTH)
        gate = load_wide(gates + at, inside)
        up = load_wide(ups + at, inside)
        d_output = load_wide(d_y + at, inside)
        d_gate, d_up, d_weight_terms = activation_gradients(gate, up, weight, d_output, GATE_CAP, UP_CAP)
        tl.store(d_gates + at, d_gate, inside)
        tl.store(d_ups + at, d_up, inside)
        d_weight += d_weight_terms
    if weights is not None:
        tl.store(d_weights + row, row_sums(d_weight) * (GATE_CAP * UP_CAP), row < count)
