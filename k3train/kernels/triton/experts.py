"""Token permutation to and from expert order, and the SiTU-GLU activation.

A *pair* is a token with one of the experts chosen for it. `copies` is the k of top-k routing, so token t has the pairs
t·copies to t·copies + copies − 1. `order` [pairs] lists the pairs sorted by expert, and `inverse` [pairs] is each
pair's index in `order`.

SiTU-GLU is a SwiGLU with the soft caps β₁ = `gate_cap` and β₂ = `up_cap`. With w a row's routing weight, or 1:

    y = w · β₁·tanh(gate/β₁) · σ(gate) · β₂·tanh(up/β₂)
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.reference.experts import PermuteFunction
from k3train.kernels.triton.rows import load_wide, logistic, row_sums, rows_of, tile


def permute(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """See `reference.experts.permute`."""
    copies = len(order) // len(x) if len(x) else 1
    return PermuteFunction.apply(x, order, inverse, copies, _spread, _collect)


def combine(x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
    """See `reference.experts.combine`."""
    return PermuteFunction.apply(x, order, inverse, copies, _collect, _spread)


def situ_glu(gate: Tensor, up: Tensor, gate_cap: float, up_cap: float, weights: Tensor | None = None) -> Tensor:
    """See `reference.experts.situ_glu`."""
    weights = None if weights is None else weights.contiguous()
    return _SituGlu.apply(gate.contiguous(), up.contiguous(), weights, float(gate_cap), float(up_cap))


def _spread(x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
    pairs = x.new_empty(len(inverse), *x.shape[1:])
    _move(x.contiguous(), pairs, inverse, copies, spread=True)
    return pairs


def _collect(x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
    tokens = x.new_empty(len(inverse) // copies, *x.shape[1:])
    _move(tokens, x.contiguous(), inverse, copies, spread=False)
    return tokens


def _move(tokens: Tensor, pairs: Tensor, inverse: Tensor, copies: int, *, spread: bool) -> None:
    """Launches `_move_rows`, which writes `pairs` if `spread`, and otherwise `tokens`."""
    if tokens.numel():
        width = tokens.shape[1:].numel()
        # A tile has 2048 elements, or 1024 if each goes to or comes from several rows, in at most 512 columns.
        rows, columns = tile(width, 2048 if copies == 1 else 1024, 512)
        grid = (triton.cdiv(len(tokens), rows) * triton.cdiv(width, columns),)
        _move_rows[grid](tokens, pairs, inverse.contiguous(), len(tokens), width, copies, spread, rows, columns)


@triton.jit
def _move_rows(
    tokens: tl.tensor,
    pairs: tl.tensor,
    inverse: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    COPIES: tl.constexpr,
    SPREAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program moves a tile [ROWS, COLUMNS] of `tokens` [count, WIDTH] to or from `pairs` [count·COPIES, WIDTH].

    With SPREAD it copies each token to its COPIES rows, which `inverse` lists. Otherwise it sums those rows into the
    token, in float32. Both directions go token by token, so each row is read or written once.
    """
    column_tiles = (WIDTH + COLUMNS - 1) // COLUMNS
    row = rows_of(tl.program_id(0) // column_tiles, ROWS)
    column = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < count) & (column < WIDTH)
    value = tl.load(tokens + row * WIDTH + column, inside) if SPREAD else tl.zeros((ROWS, COLUMNS), tl.float32)
    for copy in tl.static_range(COPIES):
        pair = pairs + tl.load(inverse + row * COPIES + copy, row < count, other=0).to(tl.int64) * WIDTH + column
        if SPREAD:
            tl.store(pair, value, inside)
        else:
            value += load_wide(pair, inside)
    if not SPREAD:
        tl.store(tokens + row * WIDTH + column, value, inside)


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
        activation = _tanh(gate * (1 / GATE_CAP)) * logistic(gate) * _tanh(up * (1 / UP_CAP))
        tl.store(y + at, activation * (weight * GATE_CAP * UP_CAP), inside)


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
        capped_gate = _tanh(gate * (1 / GATE_CAP))
        sigmoid = logistic(gate)
        capped_up = _tanh(up * (1 / UP_CAP))
        shared = d_output * sigmoid
        slope = 1 - capped_gate * capped_gate + GATE_CAP * capped_gate * (1 - sigmoid)
        tl.store(d_gates + at, shared * capped_up * slope * (weight * UP_CAP), inside)
        tl.store(d_ups + at, shared * capped_gate * (1 - capped_up * capped_up) * (weight * GATE_CAP), inside)
        d_weight += shared * capped_gate * capped_up
    if weights is not None:
        tl.store(d_weights + row, row_sums(d_weight) * (GATE_CAP * UP_CAP), row < count)
