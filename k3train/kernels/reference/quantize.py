"""The one quantiser of training, generation and export: MXFP4 for weights and MXFP8 for activations.

Each run of 32 values along the last dimension has a scale 2^k, with the least k that clips nothing. Values go to the
nearest of the element type, and ties to the even one.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

GROUP = 32
BIAS = 127  # Of float32's exponent, and of a stored scale.
_FRACTION = 23


@dataclass(frozen=True)
class Element:
    fraction_bits: int
    least_exponent: int  # Below 2 to this power, values are subnormal.
    largest: float

    @property
    def largest_bits(self) -> int:
        return int(struct.unpack("<i", struct.pack("<f", self.largest))[0])

    @property
    def least_bits(self) -> int:
        return (self.least_exponent + BIAS) << _FRACTION

    @property
    def shift_bits(self) -> int:
        """Takes the bits of 2^e to those of the number whose float32 neighbours are as far apart as elements at 2^e."""
        return ((_FRACTION - self.fraction_bits) << _FRACTION) + (1 << (_FRACTION - 1))


E2M1 = Element(1, 0, 6.0)
E4M3 = Element(3, -6, 448.0)


def nearest(x: Tensor, element: Element) -> Tensor:
    """Of float32 `x`, saturating. Adding a large number and taking it away leaves the rounding to the hardware."""
    clamped = x.clamp(-element.largest, element.largest)
    exponents = (clamped.view(torch.int32) & (255 << _FRACTION)).clamp_(element.least_bits, element.largest_bits)
    large = exponents.add_(element.shift_bits).view(torch.float32)
    return clamped.add_(large).sub_(large).copysign_(x)


def quantise(x: Tensor, element: Element) -> tuple[Tensor, Tensor]:
    """The elements [..., groups, 32] in float32, and each group's k [..., groups, 1]."""
    groups = x.float().unflatten(-1, (-1, GROUP))
    largest = groups.abs().amax(-1, keepdim=True).view(torch.int32) & 0x7FFFFFFF
    exponents = ((largest - element.largest_bits + (1 << _FRACTION) - 1) >> _FRACTION).clamp_(-BIAS, BIAS - 1)
    return nearest(groups * _power(-exponents), element), exponents


def _power(exponents: Tensor) -> Tensor:
    """2^k exactly, from k = −127, which is subnormal."""
    return ((exponents + BIAS) << _FRACTION).clamp_(min=1 << (_FRACTION - 1)).view(torch.float32)


def _rounded(x: Tensor, element: Element) -> Tensor:
    elements, exponents = quantise(x, element)
    return elements.mul_(_power(exponents)).flatten(-2).to(x.dtype)


def round_to_mx(x: Tensor, element: Element) -> Tensor:
    """What `x` would decode to, in its own dtype. The gradient passes straight through."""
    return StraightThrough.apply(x, _rounded, element)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rounded: Callable[[Tensor, Element], Tensor], element: Element) -> Tensor:
        return rounded(x, element)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None, None]:
        return d_y, None, None
