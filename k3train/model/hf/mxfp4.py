"""Packs and unpacks MXFP4: 4-bit floats (E2M1), two to a byte, with a power-of-two scale for each 32 input columns."""

from __future__ import annotations

import torch
from torch import Tensor

from k3train.kernels.reference.quantize import BIAS, E2M1, GROUP, quantize

# The value of each 3-bit code. The fourth bit is the sign.
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SIGN_BIT = 8


def _powers(scale: Tensor) -> Tensor:
    """Returns 2^(scale − 127), exactly. The format reserves 255 for NaN."""
    table = torch.tensor([2.0 ** (code - BIAS) for code in range(255)] + [torch.nan], device=scale.device)
    return table[scale.int()]


def decode(packed: Tensor, scale: Tensor) -> Tensor:
    """Unpacks `packed` [out, in/2] with `scale` [out, in/32], both uint8, to float32 [out, in]."""
    values = torch.tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)], device=packed.device)
    every_byte = torch.arange(256, device=packed.device)
    pairs = torch.stack([values[every_byte & 15], values[every_byte >> 4]], 1)  # The even column is the low nibble.
    groups = pairs.index_select(0, packed.flatten().int()).view(*scale.shape, GROUP)
    return groups.mul_(_powers(scale)[..., None]).flatten(-2)


def encode(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `packed` and `scale` for a weight, rounded as in quantization-aware training.

    Values that came from `decode` are kept exactly.
    """
    elements, exponents = quantize(weight, E2M1)
    signs = elements.signbit().to(torch.uint8) * _SIGN_BIT
    magnitudes = torch.tensor(_MAGNITUDES, device=weight.device)
    codes = (torch.bucketize(elements.abs_(), magnitudes, out_int32=True).to(torch.uint8) + signs).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4, (exponents[..., 0] + BIAS).to(torch.uint8)
