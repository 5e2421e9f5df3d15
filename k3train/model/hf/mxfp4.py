"""Packs and unpacks MXFP4: 4-bit floats (E2M1), two to a byte, with a power-of-two scale for each 32 input columns."""

from __future__ import annotations

import torch
from torch import Tensor

from k3train.kernels.reference.quantize import BIAS, E2M1, quantize, unpack_mxfp4

# The value of each 3-bit code. The fourth bit is the sign.
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SIGN_BIT = 8


def decode(packed: Tensor, scale: Tensor) -> Tensor:
    """Unpacks `packed` [out, in/2] with `scale` [out, in/32], both uint8, to float32 [out, in]."""
    return unpack_mxfp4(torch.cat([packed, scale], -1), torch.float32)


def encode(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `packed` and `scale` for a weight, rounded as in quantization-aware training.

    Values that came from `decode` are kept exactly.
    """
    elements, exponents = quantize(weight, E2M1)
    signs = elements.signbit().to(torch.uint8) * _SIGN_BIT
    magnitudes = torch.tensor(_MAGNITUDES, device=weight.device)
    codes = (torch.bucketize(elements.abs_(), magnitudes, out_int32=True).to(torch.uint8) + signs).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4, (exponents[..., 0] + BIAS).to(torch.uint8)
