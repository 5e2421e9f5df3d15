"""Block-wise FP8 compression, for activations that are saved for the backward pass.

Each block of 128 values has a scale that is a power of two, so scaling itself rounds nothing. After a round trip, a
value's error is at most 2⁻⁴ of the value, or 2⁻¹⁷ of its block's largest.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128
_LEAST = 2.0**-118  # A block counts as this large at least, which keeps its scale normal in float32 and bfloat16.


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Compresses a flat `x`. Returns the FP8 values [blocks, 128], and their scales [blocks, 1] in `x`'s dtype."""
    blocks = (F.pad(x, (0, -len(x) % BLOCK)) if len(x) % BLOCK else x).view(-1, BLOCK)
    largest = torch.maximum(blocks.amax(1, keepdim=True), -blocks.amin(1, keepdim=True))
    # The scale is the least power of two above largest / 448, so no scaled value overflows FP8. 448 is 0.875·2⁹.
    fractions, exponents = torch.frexp(largest.float().clamp(min=_LEAST))
    exponents = exponents - 9 + (fractions >= 0.875)
    # A block with a NaN or an infinity gets a NaN scale, so that the cast to FP8 cannot hide it.
    scales = torch.where(largest.isfinite(), exponents.float().exp2_(), torch.nan).to(x.dtype)
    return (blocks / scales).to(torch.float8_e4m3fn), scales


def from_fp8(values: Tensor, scales: Tensor, length: int) -> Tensor:
    """Inverts `to_fp8`. `length` is the number of values before padding."""
    return values.to(scales.dtype).mul_(scales).view(-1)[:length]
