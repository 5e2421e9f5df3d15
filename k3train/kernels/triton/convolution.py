"""The short depthwise causal convolution of Kimi Delta Attention, with a kernel size of TAPS, fused with its SiLU.

Each row of the batch is divided into *spans* of consecutive tokens. A thread walks along one span for a few channels,
and keeps a *window* of the last TAPS inputs in registers. So every value is read once, and the backward pass recomputes
each activation once. The window and the weights are tuples indexed by lag, where 0 is the current token.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.kernels.triton.rows import load_wide, logistic, rows_of, tile

_TILE_ELEMENTS = 512
# Short spans keep a GPU full. The backward pass writes partial sums for each span, so it wants longer ones.
_SHORTEST_SPAN = 8
_LONGEST_FORWARD_SPAN = 32
_LONGEST_BACKWARD_SPAN = 128
_PROGRAMS = 1024  # Spans are sized to give about this many.
# The depth of the software pipeline: how many tokens are being loaded while one is computed.
_STAGES = tl.constexpr(6)


def short_convolution(x: Tensor, weight: Tensor, documents: Documents) -> Tensor:
    """See `reference.convolution.short_convolution`."""
    offsets = documents.device_offsets.expand(x.shape[:2]).contiguous() if documents.packed else None
    return _Convolution.apply(x.contiguous(), weight.T.contiguous(), offsets)


def _launch_settings(x: Tensor, taps: int, longest: int) -> tuple[tuple[int, int], tuple[int, ...]]:
    """Returns the grid (tiles of spans, tiles of channels), and the kernels' arguments from `batch` onward."""
    batch, length, width = x.shape
    rows, columns = tile(width, _TILE_ELEMENTS, _TILE_ELEMENTS)
    span = min(longest, max(_SHORTEST_SPAN, x.numel() // (_TILE_ELEMENTS * _PROGRAMS)))
    grid = triton.cdiv(batch * triton.cdiv(length, span), rows), triton.cdiv(width, columns)
    return grid, (batch, length, span, width, taps, rows, columns)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, by_tap: Tensor, offsets: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, by_tap, offsets)
        grid, settings = _launch_settings(x, len(by_tap), _LONGEST_FORWARD_SPAN)
        y = torch.empty_like(x)
        _convolution_forward[grid](x, by_tap, offsets, y, *settings, num_warps=2)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor, None]:
        x, by_tap, offsets = ctx.saved_tensors
        grid, settings = _launch_settings(x, len(by_tap), _LONGEST_BACKWARD_SPAN)
        d_x = torch.empty_like(x)
        partial = x.new_empty(grid[0], *by_tap.shape, dtype=torch.float32)
        _convolution_backward[grid](x, by_tap, offsets, d_y.contiguous(), d_x, partial, *settings, num_warps=2)
        return d_x, partial.sum(0).to(by_tap.dtype), None


@triton.jit
def _spans(batch: tl.tensor, length: tl.tensor, span: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Locates this program's spans. Each result is [ROWS, 1].

    Returns a span's first token among all B·T, the number of tokens before it in its row, and the number from it to the
    row's end. Both numbers are 0 for a span beyond the batch.
    """
    index = rows_of(tl.program_id(0), ROWS)
    in_row = (length + span - 1) // span
    row = index // in_row
    before = (index % in_row * span).to(tl.int32)
    return row * length + before, tl.where(row < batch, before, 0), tl.where(row < batch, length - before, 0)


@triton.jit
def _load_weights_and_window(
    x: tl.tensor, by_tap: tl.tensor, before: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, TAPS: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """Returns the weights by lag, and the window as it was at the token before the one that `x` points to."""
    weights: tl.tuple = ()
    window: tl.tuple = ()
    for lag in tl.static_range(TAPS):
        weights += (load_wide(by_tap + (TAPS - 1 - lag) * WIDTH + column, column < WIDTH),)
        window += (load_wide(x - (lag + 1) * WIDTH, (lag < before) & (column < WIDTH)),)
    return weights, window


@triton.jit
def _slide(window: tl.tuple, x: tl.tensor, inside: tl.tensor, TAPS: tl.constexpr) -> tl.tuple:
    """Returns the window advanced by one token, whose input is `x`.

    The `tl.where` is there because Triton prefetches only in loops that carry no value over unchanged. It costs no more
    than the move that it replaces.
    """
    slid: tl.tuple = (x,)
    for lag in tl.static_range(TAPS - 1):
        slid += (tl.where(inside, window[lag], 0.0),)
    return slid


@triton.jit
def _mask_by_document(x: tl.tensor, offset: tl.tensor, LAG: tl.constexpr) -> tl.tensor:
    """Returns `x`, or zero where the token `LAG` back belongs to another document."""
    return x if LAG == 0 else tl.where(offset >= LAG, x, 0.0)


@triton.jit
def _load_offset(offsets: tl.tensor, token: tl.tensor, valid: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    """Returns the token's offset in its document. Without `offsets` it is TAPS, which masks nothing."""
    return TAPS if offsets is None else tl.load(offsets + token, valid, other=0).to(tl.int32)


@triton.jit
def _convolve(window: tl.tuple, weights: tl.tuple, offset: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    total = window[0] * weights[0]
    for lag in tl.static_range(1, TAPS):
        total += _mask_by_document(window[lag], offset, lag) * weights[lag]
    return total


@triton.jit
def _convolution_forward(
    x: tl.tensor,
    by_tap: tl.tensor,
    offsets: tl.tensor,
    y: tl.tensor,
    batch: tl.tensor,
    length: tl.tensor,
    span: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program computes `y` for ROWS spans of `span` tokens and for COLUMNS channels.

    `x` and `y` are [batch, length, WIDTH], `by_tap` is the weight as [TAPS, WIDTH], and `offsets` is [batch, length] or
    None.
    """
    first, before, remaining = _spans(batch, length, span, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    weights, window = _load_weights_and_window(x + first * WIDTH + column, by_tap, before, column, WIDTH, TAPS)
    for step in tl.range(span, num_stages=_STAGES):
        at = (first + step) * WIDTH + column
        inside = (step < remaining) & (column < WIDTH)
        window = _slide(window, load_wide(x + at, inside), inside, TAPS)
        total = _convolve(window, weights, _load_offset(offsets, first + step, step < remaining, TAPS), TAPS)
        tl.store(y + at, total * logistic(total), inside)


@triton.jit
def _convolution_backward(
    x: tl.tensor,
    by_tap: tl.tensor,
    offsets: tl.tensor,
    d_y: tl.tensor,
    d_x: tl.tensor,
    d_by_tap: tl.tensor,
    batch: tl.tensor,
    length: tl.tensor,
    span: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program computes `d_x` for ROWS spans of `span` tokens and for COLUMNS channels.

    It writes its sum for the weight's gradient to `d_by_tap` [tiles of spans, TAPS, WIDTH]. A token's gradient is
    complete only when the token leaves the window, so the walk continues TAPS − 1 tokens past the span.
    """
    first, before, remaining = _spans(batch, length, span, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    weights, window = _load_weights_and_window(x + first * WIDTH + column, by_tap, before, column, WIDTH, TAPS)
    zero = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_weights = (zero,) * TAPS
    d_window = (zero,) * TAPS
    for step in tl.range(span + TAPS - 1, num_stages=_STAGES):
        at = (first + step) * WIDTH + column
        inside = (step < remaining) & (column < WIDTH)
        window = _slide(window, load_wide(x + at, inside), inside, TAPS)
        offset = _load_offset(offsets, first + step, step < remaining, TAPS)
        total = _convolve(window, weights, offset, TAPS)
        sigmoid = logistic(total)
        d_total = load_wide(d_y + at, inside) * sigmoid * (1 + total * (1 - sigmoid))
        d_in_span = tl.where(step < span, d_total, 0.0)
        next_d_weights: tl.tuple = ()
        next_d_window: tl.tuple = ()
        for lag in tl.static_range(TAPS):
            next_d_weights += (d_weights[lag] + d_in_span * _mask_by_document(window[lag], offset, lag),)
            next_d_window += (
                _mask_by_document(d_total, offset, lag) * weights[lag] + (d_window[lag - 1] if lag else zero),
            )
        d_weights = next_d_weights
        d_window = next_d_window
        # The position in the span of the oldest token in the window, whose gradient is now complete.
        leaving = tl.full((ROWS, 1), step - (TAPS - 1), tl.int32)
        complete = (leaving >= 0) & (leaving < remaining) & (column < WIDTH)
        tl.store(d_x + at - (TAPS - 1) * WIDTH, d_window[TAPS - 1], complete)
    for lag in tl.static_range(TAPS):
        row = tl.program_id(0).to(tl.int64) * TAPS + TAPS - 1 - lag
        tl.store(d_by_tap + row * WIDTH + column, tl.sum(d_weights[lag], 0, keep_dims=True), column < WIDTH)
