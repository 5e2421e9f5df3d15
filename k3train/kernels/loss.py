"""The output projection and cross-entropy together, a few rows of logits at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from k3train.kernels.precision import widen

_CHUNK_LOGITS = 1 << 26


@dataclass(frozen=True)
class VocabularyShare:
    """The rows of the head that are here. `gather` stacks a tensor from every holder of a share."""

    first: int = 0
    gather: Callable[[Tensor], Tensor] = lambda x: x[None]


def linear_cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, share: VocabularyShare
) -> tuple[Tensor, Tensor]:
    """Σ weight·loss, and each token's loss without a gradient. A negative target has loss 0 and needs weight 0.

    `hidden` is [tokens, d], `head` is [vocabulary, d], and `targets` and `weights` are [tokens].
    """
    return _LinearCrossEntropy.apply(hidden, head, targets, weights, share, torch.is_grad_enabled())


class _LinearCrossEntropy(torch.autograd.Function):
    """The weights are known in advance, so each chunk's gradient is taken while its logits exist."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, share: VocabularyShare, train: bool
    ) -> tuple[Tensor, Tensor]:
        losses = torch.empty_like(weights)
        if train:
            d_hidden, d_head = torch.empty_like(hidden), torch.zeros_like(head, dtype=weights.dtype)
        rows = max(1, _CHUNK_LOGITS // len(head))
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            logits = widen(hidden[chunk] @ head.T)
            local = targets[chunk, None] - share.first
            here = (local >= 0) & (local < len(head))
            local = local * here
            partial = share.gather(torch.cat([logits.logsumexp(1, keepdim=True), logits.gather(1, local) * here], 1))
            log_total = partial[..., 0].logsumexp(0)
            losses[chunk] = (log_total - partial[..., 1].sum(0)) * (targets[chunk] >= 0)
            if train:
                d_logits = logits.sub_(log_total[:, None]).exp_().scatter_add_(1, local, -here.to(logits.dtype))
                d_logits = d_logits.mul_(weights[chunk, None]).to(hidden.dtype)
                d_hidden[chunk] = d_logits @ head
                d_head += d_logits.T @ hidden[chunk]
        if train:
            ctx.save_for_backward(d_hidden, d_head.to(head.dtype))
        ctx.mark_non_differentiable(losses)
        return losses @ weights, losses

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_head = ctx.saved_tensors
        return d_hidden * d_total, d_head * d_total, None, None, None, None
