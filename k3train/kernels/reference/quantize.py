"""Microscaling (MX) quantization, shared by training, generation and export: MXFP4 weights and MXFP8 activations.

Each group of 32 values along the last dimension has a scale 2^k, with the least k that clips nothing. The scaled values
are rounded to the nearest value of the element type, with ties to even.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

GROUP = 32  # Values that share a scale.
BIAS = 127  # The exponent bias of float32, and of a stored scale.
PACKED_GROUP_BYTES = GROUP // 2 + 1  # In MXFP4: two values to a byte, and the scale.
_FRACTION_BITS = 23  # Of float32.


@dataclass(frozen=True)
class Element:
    """A small floating-point type, in which the values of an MX group are stored."""

    fraction_bits: int
    least_exponent: int  # Below 2 to this power, values are subnormal.
    largest: float

    @property
    def largest_bits(self) -> int:
        """The float32 bit pattern of the largest value."""
        return int(struct.unpack("<i", struct.pack("<f", self.largest))[0])

    @property
    def least_bits(self) -> int:
        """The float32 bit pattern of the least normal value."""
        return (self.least_exponent + BIAS) << _FRACTION_BITS

    @property
    def shift_bits(self) -> int:
        """What to add to the bit pattern of 2^e to get the large number that `nearest` adds and subtracts.

        Around that number, float32 values are as far apart as this type's values are at 2^e.
        """
        return ((_FRACTION_BITS - self.fraction_bits) << _FRACTION_BITS) + (1 << (_FRACTION_BITS - 1))


E2M1 = Element(fraction_bits=1, least_exponent=0, largest=6.0)  # Of MXFP4.
E4M3 = Element(fraction_bits=3, least_exponent=-6, largest=448.0)  # Of MXFP8.


def nearest(x: Tensor, element: Element) -> Tensor:
    """Rounds float32 `x` to the nearest value of the element type, saturating at its largest.

    Adding a large number and subtracting it again makes the hardware do the rounding.
    """
    clamped = x.clamp(-element.largest, element.largest)
    # The mask keeps float32's exponent bits, which gives 2^e for a value in [2^e, 2^(e+1)). The lower clamp gives
    # the element type's subnormals the spacing of its least normal values.
    exponents = (clamped.view(torch.int32) & (255 << _FRACTION_BITS)).clamp_(element.least_bits, element.largest_bits)
    large = exponents.add_(element.shift_bits).view(torch.float32)
    return clamped.add_(large).sub_(large).copysign_(x)


def quantize(x: Tensor, element: Element) -> tuple[Tensor, Tensor]:
    """Returns the quantized elements [..., groups, 32] in float32, and each group's exponent k [..., groups, 1]."""
    groups = x.float().unflatten(-1, (-1, GROUP))
    largest = groups.abs().amax(-1, keepdim=True).view(torch.int32) & 0x7FFFFFFF  # A NaN may have its sign bit set.
    # k = ceil(log2(largest / element.largest)), computed exactly on the bit patterns.
    exponents = ((largest - element.largest_bits + (1 << _FRACTION_BITS) - 1) >> _FRACTION_BITS).clamp_(-BIAS, BIAS - 1)
    return nearest(groups * _power_of_two(-exponents), element), exponents


def _power_of_two(exponents: Tensor) -> Tensor:
    """Returns 2^k exactly, down to k = −127, which is subnormal."""
    return ((exponents + BIAS) << _FRACTION_BITS).clamp_(min=1 << (_FRACTION_BITS - 1)).view(torch.float32)


def _round_trip(x: Tensor, element: Element) -> Tensor:
    elements, exponents = quantize(x, element)
    return elements.mul_(_power_of_two(exponents)).flatten(-2).to(x.dtype)


def round_to_mx(x: Tensor, element: Element) -> Tensor:
    """Fake quantization: returns `x` quantized and dequantized, in its own dtype, with a straight-through gradient."""
    return StraightThrough.apply(x, _round_trip, element)


class StraightThrough(torch.autograd.Function):
    """Applies a backend's `round_trip` in the forward pass, and passes the gradient through unchanged."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, round_trip: Callable[[Tensor, Element], Tensor], element: Element) -> Tensor:
        return round_trip(x, element)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None, None]:
        return d_y, None, None


def unpacked_width(weight: Tensor) -> int:
    """Returns the number of values in a row of `weight`, which is packed in MXFP4 if it is uint8."""
    width = weight.shape[-1]
    return width // PACKED_GROUP_BYTES * GROUP if weight.dtype == torch.uint8 else width


def unpack_mxfp4(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the values [..., in] of `packed` [..., in/2 + in/32], exactly. A row has its codes, and then its scales.

    A code is a sign bit, two bits of exponent and one of fraction. The even column is a byte's low half.
    """
    width = unpacked_width(packed)
    codes, scales = packed.split([width // 2, width // GROUP], -1)
    # The table of each byte's two values is computed, since a copy from the host would wait for the device.
    every_byte = torch.arange(256, device=packed.device)
    code = torch.stack([every_byte & 15, every_byte >> 4], 1)
    exponent = code >> 1 & 3
    fraction = code & 1
    magnitudes = torch.where(exponent > 0, (2 + fraction) << exponent, 2 * fraction) / 4
    pairs = torch.where(code < 8, magnitudes, -magnitudes).to(dtype)
    groups = pairs.index_select(0, codes.int().flatten()).view(*scales.shape, GROUP)
    powers = _power_of_two(scales.int() - BIAS).masked_fill_(scales == 255, torch.nan)  # The format's NaN.
    return groups.mul_(powers.to(dtype)[..., None]).flatten(-2)
