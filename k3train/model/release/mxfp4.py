"""MXFP4: 4-bit floats (E2M1), two to a byte, with a power-of-two scale for each run of 32 input columns."""

from __future__ import annotations

import torch
from torch import Tensor

GROUP = 32
_BIAS = 127
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SIGN_BIT = 8


def _powers(scale: Tensor) -> Tensor:
    """2^(scale − 127), exactly. The format keeps 255 for NaN."""
    table = torch.tensor([2.0 ** (code - _BIAS) for code in range(255)] + [torch.nan], device=scale.device)
    return table[scale.int()]


def decode(packed: Tensor, scale: Tensor) -> Tensor:
    """`packed` [out, in/2] and `scale` [out, in/32], both uint8, to float32 [out, in]."""
    values = torch.tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)], device=packed.device)
    every_byte = torch.arange(256, device=packed.device)
    pairs = torch.stack([values[every_byte & 15], values[every_byte >> 4]], 1)  # The even column is the low nibble.
    groups = pairs.index_select(0, packed.flatten().int()).view(*scale.shape, GROUP)
    return groups.mul_(_powers(scale)[..., None]).flatten(-2)


def encode(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest values, ties to even, under the smallest scale that clips nothing: 2^⌈log₂(max/6)⌉.

    Values that came from `decode` are kept exactly.
    """
    groups = weight.float().unflatten(-1, (-1, GROUP))
    largest = groups.abs().amax(-1)
    mantissa, exponent = torch.frexp(largest)  # 6 is 0.75·2³.
    scale = torch.where(largest > 0, exponent - 3 + (mantissa > 0.75) + _BIAS, 0).clamp(0, 254).to(torch.uint8)
    x = groups.abs().div_(_powers(scale)[..., None])
    # The grid's step is 0.5 up to 2, then 1 up to 4, then 2. Rounding half to even gives the even code in each range.
    codes = torch.where(x < 2, (2 * x).round_(), torch.where(x < 4, x.round() + 2, (x / 2).round_() + 4))
    codes = (codes.clamp_(max=7).to(torch.uint8) + groups.signbit().to(torch.uint8) * _SIGN_BIT).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scale
