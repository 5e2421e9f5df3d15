"""Fake quantization to MXFP4 or MXFP8, and unpacking of MXFP4: each in one pass, with the PyTorch backend's bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.reference.quantize import GROUP, Element, StraightThrough, unpacked_width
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


def unpack_mxfp4(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """See `reference.quantize.unpack_mxfp4`."""
    y = packed.new_empty((*packed.shape[:-1], unpacked_width(packed)), dtype=dtype)
    groups = y.numel() // GROUP
    grid = (triton.cdiv(groups, _GROUPS_PER_PROGRAM),)
    _unpack_groups[grid](packed.contiguous(), y, groups, y.shape[-1] // GROUP, _GROUPS_PER_PROGRAM, GROUP)
    return y


@triton.jit
def _unpack_groups(
    packed: tl.tensor,
    y: tl.tensor,
    groups: tl.tensor,
    GROUPS_IN_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program unpacks ROWS groups into `y` [groups, COLUMNS]. A row of `packed` has GROUPS_IN_ROW of them."""
    group = rows_of(tl.program_id(0), ROWS)
    inside = group < groups
    column = tl.arange(0, COLUMNS)[None, :]
    within_row = group % GROUPS_IN_ROW
    row = packed + (group - within_row) * (COLUMNS // 2 + 1)
    byte = tl.load(row + within_row * (COLUMNS // 2) + column // 2, inside, other=0).to(tl.int32)
    scale = tl.load(row + GROUPS_IN_ROW * (COLUMNS // 2) + within_row, inside, other=0).to(tl.int32)
    code = (byte >> (column % 2 * 4)) & 15
    exponent = (code >> 1) & 3
    fraction = code & 1
    magnitude = tl.where(exponent > 0, (2 + fraction) << exponent, 2 * fraction).to(tl.float32) * 0.25
    # The scale is a float32's exponent bits. 0x400000 is 2^−127, which is subnormal, and 255 stands for NaN.
    power = tl.where(scale == 255, 0x7FC00000, tl.maximum(scale << 23, 0x400000)).to(tl.float32, bitcast=True)
    signed = ((magnitude * power).to(tl.int32, bitcast=True) | ((code & 8) << 28)).to(tl.float32, bitcast=True)
    tl.store(y + group * COLUMNS + column, signed, inside)
