"""Casts a matmul's bfloat16 operands to FP8 with a scale for each row, to the same bits as torchao.

torchao's own fused casts are not used: those of its release 0.18 cannot be imported with Triton 3.9.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.triton.fp8 import e4m3_bits, magnitude_bits
from k3train.kernels.triton.rows import load_wide, rows_of, tile

_TILE_ELEMENTS = 4096
_SIDE = 64  # Of a tile that is transposed.
_LEAST_MAGNITUDE = tl.constexpr(0x2B8CBCCC)  # The bits of 1e-12. torchao scales a row of less as if it had that.


def cast_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """See `reference.float8_casts.cast_rows`."""
    values = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    factors = x.new_empty(x.shape[:-1], dtype=torch.float32)
    rows, columns = tile(x.shape[-1], _TILE_ELEMENTS, widest=_TILE_ELEMENTS)
    grid = (triton.cdiv(factors.numel(), rows),)
    _cast_rows[grid](x.contiguous(), values.view(torch.int8), factors, factors.numel(), x.shape[-1], rows, columns)
    return values, factors


def cast_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    """See `reference.float8_casts.cast_columns`."""
    *stack, height, width = x.shape
    x = x.contiguous()
    largest = x.new_zeros(*stack, width, dtype=torch.int32)
    values = x.new_empty(*stack, width, height, dtype=torch.float8_e4m3fn)
    factors = torch.empty_like(largest, dtype=torch.float32)
    grid = (triton.cdiv(width, _SIDE), triton.cdiv(height, _SIDE), largest.numel() // width)
    _largest_in_columns[grid](x, largest, height, width, _SIDE)
    _cast_columns[grid](x, largest, values.view(torch.int8), factors, height, width, _SIDE)
    return values, factors


@triton.jit
def _factor(largest: tl.tensor) -> tl.tensor:
    """Returns the factor for a row whose largest magnitude has the bits `largest`, or a NaN if that is not finite."""
    clamped = tl.minimum(tl.maximum(largest, _LEAST_MAGNITUDE), 0x7F800000)  # That is infinity.
    # FP8's largest value is 1.75·2⁸, and 0x1FFFFF carries into the exponent from any fraction above 0.75.
    exponent = ((clamped + 0x1FFFFF) >> 23) - 8
    return tl.where(largest < 0x7F800000, (254 - exponent) << 23, 0x7FC00000).to(tl.float32, bitcast=True)


@triton.jit
def _cast_rows(
    xs: tl.tensor,
    values: tl.tensor,
    factors: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program casts ROWS rows of `xs` [count, WIDTH]. It reads them twice, the second time from the cache."""
    row = rows_of(tl.program_id(0), ROWS)
    largest = tl.zeros((ROWS, 1), tl.int32)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        x = load_wide(xs + row * WIDTH + column, (row < count) & (column < WIDTH))
        largest = tl.maximum(largest, tl.max(magnitude_bits(x), 1, keep_dims=True))
    factor = _factor(largest)
    tl.store(factors + row, factor, row < count)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        at = row * WIDTH + column
        inside = (row < count) & (column < WIDTH)
        tl.store(values + at, e4m3_bits(load_wide(xs + at, inside), factor), inside)


@triton.jit
def _load_tile(xs: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, SIDE: tl.constexpr) -> tl.tuple:
    """Returns this program's tile of `xs` [matrices, HEIGHT, WIDTH], its row and column numbers, and its matrix's."""
    column = tl.program_id(0) * SIDE + tl.arange(0, SIDE)[None, :]
    row = rows_of(tl.program_id(1), SIDE)
    matrix = tl.program_id(2).to(tl.int64)
    x = load_wide(xs + (matrix * HEIGHT + row) * WIDTH + column, (row < HEIGHT) & (column < WIDTH))
    return x, row, column, matrix


@triton.jit
def _largest_in_columns(
    xs: tl.tensor, largest: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, SIDE: tl.constexpr
) -> None:
    """Raises `largest` [matrices, WIDTH] to the bits of the largest magnitudes. A maximum is the same in any order."""
    x, _, column, matrix = _load_tile(xs, HEIGHT, WIDTH, SIDE)
    bits = tl.max(magnitude_bits(x), 0, keep_dims=True)
    tl.atomic_max(largest + matrix * WIDTH + column, bits, column < WIDTH, sem="relaxed")


@triton.jit
def _cast_columns(
    xs: tl.tensor,
    largest: tl.tensor,
    values: tl.tensor,
    factors: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """One program casts a tile into `values` [matrices, WIDTH, HEIGHT]. Those of the first rows write the factors."""
    x, row, column, matrix = _load_tile(xs, HEIGHT, WIDTH, SIDE)
    at = matrix * WIDTH + column
    factor = _factor(tl.load(largest + at, column < WIDTH, other=0))
    if tl.program_id(1) == 0:
        tl.store(factors + at, factor, column < WIDTH)
    tl.store(values + at * HEIGHT + row, e4m3_bits(x, factor), (row < HEIGHT) & (column < WIDTH))
