"""The output projection and cross-entropy together, a few rows of logits at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from k3train.kernels.cpu import linear
from k3train.kernels.precision import widen

_CHUNK_LOGITS = 1 << 26


@dataclass(frozen=True)
class VocabShard:
    """The rows of the head that are here. `gather` stacks a tensor from every holder of a share."""

    first: int = 0
    gather: Callable[[Tensor], Tensor] = lambda x: x[None]


def linear_cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, share: VocabShard
) -> tuple[Tensor, Tensor]:
    """Σ weight·loss, and each token's loss without a gradient. A negative target has loss 0 and needs weight 0.

    `hidden` is [tokens, d], `head` is [vocabulary, d], and `targets` and `weights` are [tokens].
    """
    return LinearCrossEntropy.apply(hidden, head, targets, weights, share, Logits, torch.is_grad_enabled())


class Logits:
    """A chunk's `values` [rows, vocabulary here], with `targets` counted from the first column. Some lie outside."""

    @staticmethod
    def rows(vocabulary: int) -> int:
        return max(1, _CHUNK_LOGITS // vocabulary)

    def __init__(self, values: Tensor, targets: Tensor) -> None:
        self._values = widen(values)
        self._here = (targets[:, None] >= 0) & (targets[:, None] < values.shape[1])
        self._targets = targets[:, None] * self._here

    def summary(self) -> Tensor:
        """[rows, 2]: the log-sum-exp, and the target's logit or else 0."""
        picked = self._values.gather(1, self._targets) * self._here
        return torch.cat([self._values.logsumexp(1, keepdim=True), picked], 1)

    def into_gradient(self, log_total: Tensor, weights: Tensor) -> Tensor:
        """weight·(softmax − one-hot), written over the logits."""
        probabilities = self._values.sub_(log_total[:, None]).exp_()
        return probabilities.scatter_add_(1, self._targets, -self._here.to(probabilities.dtype)).mul_(weights[:, None])


class LinearCrossEntropy(torch.autograd.Function):
    """The weights are known in advance, so each chunk's gradient is taken while its logits exist."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        weights: Tensor,
        share: VocabShard,
        form: type[Logits],
        train: bool,
    ) -> tuple[Tensor, Tensor]:
        losses = torch.empty_like(weights)
        rows = form.rows(len(head))
        if train:
            d_hidden = torch.empty_like(hidden)
            d_head = torch.zeros_like(head, dtype=weights.dtype)
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            logits = form(linear(hidden[chunk], head), targets[chunk] - share.first)
            partial = share.gather(logits.summary())
            log_total = partial[..., 0].logsumexp(0)
            losses[chunk] = (log_total - partial[..., 1].sum(0)) * (targets[chunk] >= 0)
            if train:
                d_logits = logits.into_gradient(log_total, weights[chunk]).to(hidden.dtype)
                d_hidden[chunk] = linear(d_logits, head.T)
                if d_head.dtype == hidden.dtype:
                    d_head.addmm_(d_logits.T, hidden[chunk])
                else:
                    d_head += d_logits.T @ hidden[chunk]
                del d_logits
            del logits  # Before the next chunk's are made.
        if train:
            ctx.save_for_backward(d_hidden, d_head.to(head.dtype))
        ctx.mark_non_differentiable(losses)
        return losses @ weights, losses

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_head = ctx.saved_tensors
        return d_hidden * d_total, d_head * d_total, None, None, None, None, None
