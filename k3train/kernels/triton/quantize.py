"""Fake quantization to MXFP4 or MXFP8 in one pass, with the same bits as the PyTorch backend."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.reference.quantize import GROUP, Element, StraightThrough
from k3train.kernels.triton.rows import load_wide, rows_of

_GROUPS_PER_PROGRAM = 128


def round_to_mx(x: Tensor, element: Element) -> Tensor:
    """See `reference.quantize.round_to_mx`."""
    return StraightThrough.apply(x, _round_trip, element)


def _round_trip(x: Tensor, element: Element) -> Tensor:
    groups = x.unflatten(-1, (-1, GROUP)).numel() // GROUP  # This raises unless a row is whole groups.
    x = x.contiguous()
    y = torch.empty_like(x)
    bits = (element.largest_bits, element.least_bits, element.shift_bits)
    _round_groups[(triton.cdiv(groups, _GROUPS_PER_PROGRAM),)](x, y, groups, *bits, _GROUPS_PER_PROGRAM, GROUP)
    return y


@triton.jit
def _round_groups(
    xs: tl.tensor,
    y: tl.tensor,
    groups: tl.tensor,
    LARGEST: tl.constexpr,
    LEAST: tl.constexpr,
    SHIFT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program quantizes and dequantizes ROWS groups of `xs` [groups, COLUMNS] into `y`, with a scale 2^k for each.

    LARGEST, LEAST and SHIFT are the bit patterns of the `Element`. The steps are those of `reference.quantize`.
    """
    row = rows_of(tl.program_id(0), ROWS)
    at = row * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = row < groups
    x = load_wide(xs + at, inside)
    bits = x.to(tl.int32, bitcast=True)
    # Magnitudes are compared as integers, since a maximum of floats would ignore a NaN.
    magnitudes = bits & 0x7FFFFFFF
    # k = ceil(log2(the group's largest / the element type's largest)). A float32 has 23 fraction bits, so adding
    # 0x7FFFFF before the shift rounds up. Its exponent's bias is 127, so (127 − k) << 23 is 2^−k.
    k = tl.minimum(tl.maximum((tl.max(magnitudes, 1, keep_dims=True) - LARGEST + 0x7FFFFF) >> 23, -127), 126)
    scaled = tl.abs(x) * ((127 - k) << 23).to(tl.float32, bitcast=True)
    # 0x7F800000 keeps the exponent bits. Adding and subtracting `large` then rounds to the element type's spacing.
    exponents = tl.minimum(tl.maximum(scaled.to(tl.int32, bitcast=True) & 0x7F800000, LEAST), LARGEST)
    large = (exponents + SHIFT).to(tl.float32, bitcast=True)
    # The factor is 2^k. 0x400000 is 2^−127, which is subnormal.
    rounded = (scaled + large - large) * tl.maximum((k + 127) << 23, 0x400000).to(tl.float32, bitcast=True)
    # bits ^ magnitudes is the sign bit of x.
    signed = (rounded.to(tl.int32, bitcast=True) | (bits ^ magnitudes)).to(tl.float32, bitcast=True)
    tl.store(y + at, signed, inside)
