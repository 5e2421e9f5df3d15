"""SiTU-GLU that saves its gate and up inputs in FP8, for the memory policies that would compress them anyway.

The compression is that of `fp8.py`, with the same bits. The inputs' width must be a multiple of its `BLOCK`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from k3train.kernels.reference.fp8 import BLOCK, from_fp8, to_fp8
from k3train.kernels.reference.situ_glu import situ_glu, situ_glu_gradients

Caps = tuple[float, float]
# The gate's FP8 values [..., width] and their scales [blocks, 1], and then the same for the up input.
Compressed = Sequence[Tensor]
Forward = Callable[[Tensor, Tensor, Caps, Tensor | None], tuple[Tensor, Compressed]]
Backward = Callable[[Compressed, Caps, Tensor | None, Tensor], tuple[Tensor, Tensor, Tensor | None]]


def situ_glu_to_fp8(gate: Tensor, up: Tensor, caps: Caps, weights: Tensor | None) -> tuple[Tensor, ...]:
    """Returns `situ_glu` of the exact inputs, followed by the `Compressed` inputs, which its backward pass reads."""
    return SituGluToFP8.apply(_forward, _backward, gate, up, caps, weights)


def situ_glu_from_fp8(compressed: Compressed, caps: Caps, weights: Tensor | None) -> Tensor:
    """Returns `situ_glu` of the compressed inputs, with no gradient. It recomputes a dropped output."""
    with torch.no_grad():
        return situ_glu(*_restore(compressed), *caps, weights)


class SituGluToFP8(torch.autograd.Function):
    """`situ_glu_to_fp8`, given a backend's two passes."""

    @staticmethod
    def forward(
        ctx: Any, forward: Forward, backward: Backward, gate: Tensor, up: Tensor, caps: Caps, weights: Tensor | None
    ) -> tuple[Tensor, ...]:
        y, compressed = forward(gate, up, caps, weights)
        ctx.save_for_backward(*compressed, weights)
        ctx.mark_non_differentiable(*compressed)
        ctx.set_materialize_grads(False)  # Otherwise autograd would fill a gradient for each of those.
        ctx.gradients = backward
        ctx.caps = caps
        return y, *compressed

    @staticmethod
    def backward(ctx: Any, d_y: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        *compressed, weights = ctx.saved_tensors
        d_gate, d_up, d_weights = ctx.gradients(compressed, ctx.caps, weights, d_y)
        return None, None, d_gate, d_up, None, d_weights


def _forward(gate: Tensor, up: Tensor, caps: Caps, weights: Tensor | None) -> tuple[Tensor, Compressed]:
    y = situ_glu(gate, up, *caps, weights)
    gate_values, gate_scales = to_fp8(gate.flatten())
    up_values, up_scales = to_fp8(up.flatten())
    return y, (gate_values.view_as(gate), gate_scales, up_values.view_as(up), up_scales)


def _backward(
    compressed: Compressed, caps: Caps, weights: Tensor | None, d_y: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    return situ_glu_gradients(*_restore(compressed), *caps, weights, d_y)


def _restore(compressed: Compressed) -> tuple[Tensor, Tensor]:
    def restore(values: Tensor, scales: Tensor) -> Tensor:
        return from_fp8(values.view(-1, BLOCK), scales, values.numel()).view(values.shape)

    return restore(*compressed[:2]), restore(*compressed[2:])
