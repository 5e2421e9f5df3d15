"""Block-wise FP8 compression and its inverse, each in one pass, with the same bits as the PyTorch backend.

The conversions are integer arithmetic, so they also run where Triton has no E4M3: before Ada, and in its interpreter.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.reference.fp8 import BLOCK
from k3train.kernels.triton.rows import load_wide, rows_of

_BLOCKS_PER_PROGRAM = 32
# The exponent's bias is 7 in FP8 and 127 in float32. So bits 20 to 26 of x·2⁻¹²⁰ are those of |x| in FP8, also where it
# is subnormal.
_TO_FP8_BIAS = tl.constexpr(2.0**-120)
_FROM_FP8_BIAS = tl.constexpr(2.0**120)


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """See `reference.fp8.to_fp8`."""
    blocks = triton.cdiv(len(x), BLOCK)
    values = x.new_empty(blocks, BLOCK, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(blocks, 1)
    grid = (triton.cdiv(blocks, _BLOCKS_PER_PROGRAM),)
    _to_fp8[grid](x.contiguous(), values.view(torch.int8), scales, len(x), _BLOCKS_PER_PROGRAM, BLOCK)
    return values, scales


def from_fp8(values: Tensor, scales: Tensor, length: int) -> Tensor:
    """See `reference.fp8.from_fp8`."""
    x = scales.new_empty(length)
    grid = (triton.cdiv(len(values), _BLOCKS_PER_PROGRAM),)
    _from_fp8[grid](values.view(torch.int8).contiguous(), scales.contiguous(), x, length, _BLOCKS_PER_PROGRAM, BLOCK)
    return x


@triton.jit
def _to_fp8(
    xs: tl.tensor, values: tl.tensor, scales: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """One program compresses ROWS blocks of `xs` [length] into `values` [blocks, COLUMNS] and `scales` [blocks]."""
    row = rows_of(tl.program_id(0), ROWS)
    at = row * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    store_fp8(values + at, scales + row, load_wide(xs + at, at < length), row * COLUMNS < length)


@triton.jit
def store_fp8(values: tl.tensor, scales: tl.tensor, x: tl.tensor, inside: tl.tensor) -> None:
    """Compresses each row of the float32 `x` as one block, to the pointers `values` and `scales` [ROWS, 1]."""
    largest = tl.max(magnitude_bits(x), 1, keep_dims=True)
    # The scale's biased exponent. FP8's largest value is 1.75·2⁸, and 0x200000 carries from a fraction of 0.75 on.
    exponent = tl.maximum(((tl.minimum(largest, 0x7F800000) + 0x200000) >> 23) - 8, 1)
    # 0x7F800000 is infinity, and 0x7FC00000 a NaN.
    scale = tl.where(largest < 0x7F800000, exponent << 23, 0x7FC00000).to(tl.float32, bitcast=True)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    tl.store(scales, scale, inside)
    tl.store(values, e4m3_bits(x, inverse), inside)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Returns the bits of |x|. Magnitudes are compared as integers, since a maximum of floats would ignore a NaN."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def e4m3_bits(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Returns the byte of the E4M3 value nearest to x·factor, for a power of two by which it does not overflow."""
    scaled = tl.abs(x) * factor
    # Adding and subtracting 2²⁰ times the leading bit rounds to 3 bits of fraction. Below 2⁻⁶ the spacing stays.
    large = (tl.maximum(scaled.to(tl.int32, bitcast=True) & 0x7F800000, 121 << 23) + (20 << 23)).to(
        tl.float32, bitcast=True
    )
    bits = ((scaled + large - large) * _TO_FP8_BIAS).to(tl.int32, bitcast=True) >> 20
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return bits | sign


@triton.jit
def _from_fp8(
    values: tl.tensor, scales: tl.tensor, xs: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """One program restores ROWS blocks of `xs` [length] from `values` [blocks, COLUMNS] and `scales` [blocks]."""
    row = rows_of(tl.program_id(0), ROWS)
    at = row * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(xs + at, load_fp8(values + at, scales + row, row * COLUMNS < length), at < length)


@triton.jit
def load_fp8(values: tl.tensor, scales: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Inverts `store_fp8`, and returns float32."""
    # The byte is signed, so its sign extends to bit 31. The mask clears the four bits in between.
    bits = (tl.load(values, inside, other=0).to(tl.int32) << 20) & ~0x78000000
    return bits.to(tl.float32, bitcast=True) * _FROM_FP8_BIAS * load_wide(scales, inside)
