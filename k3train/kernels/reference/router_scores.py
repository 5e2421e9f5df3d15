"""The router's scores, which are float32 under any compute precision."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from k3train.kernels.precision import widen


def router_scores(x: Tensor, weight: Tensor) -> Tensor:
    """Returns σ(x·weightᵀ) [tokens, E] in float32 or wider, for `x` [tokens, d] and `weight` [E, d].

    The result has no gradient. `chosen_scores` gives one to those scores that are used.
    """
    with torch.autocast(x.device.type, enabled=False):
        return _wide_matmul(x.detach(), weight.detach().T).sigmoid_()


def chosen_scores(x: Tensor, weight: Tensor, scores: Tensor, ids: Tensor) -> Tensor:
    """Returns the `scores` of the experts `ids` [tokens, k], with their gradient. It saves no other scores."""
    return _ChosenScores.apply(x, weight, scores, ids)


def _wide_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Returns a·b in float32 or wider, without rounding.

    The product of two bfloat16 values is exact in float32, so a GPU's tensor cores can do that without copies.
    """
    if a.is_cpu or a.dtype != b.dtype or a.element_size() > 2:
        return widen(a) @ widen(b)
    return torch.mm(a, b, out_dtype=torch.float32)


class _ChosenScores(torch.autograd.Function):
    """Saves its inputs in their own dtype, and rounds the logits' gradient to it, as any other linear layer's is."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scores: Tensor, ids: Tensor) -> Tensor:
        chosen = scores.gather(1, ids)
        ctx.save_for_backward(x, weight, chosen, ids)
        return chosen

    @staticmethod
    def backward(ctx: Any, d_chosen: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, chosen, ids = ctx.saved_tensors
        d_chosen_logits = torch.ops.aten.sigmoid_backward(d_chosen, chosen).to(weight.dtype)
        d_logits = weight.new_zeros(len(x), len(weight)).scatter_(1, ids, d_chosen_logits)
        # Autograd casts this to the weight's `grad_dtype`, which is float32 in training.
        d_weight = _wide_matmul(d_logits.T, x) if ctx.needs_input_grad[1] else None
        d_x = _wide_matmul(d_logits, weight) if x.is_cpu else d_logits @ weight  # Few CPUs are fast in bfloat16.
        return d_x.to(x.dtype), d_weight, None, None
