"""The head and the acceptance loss −log Σ min(p, q) together, a few rows of logits at a time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from k3train.kernels.cpu import linear
from k3train.kernels.precision import widen
from k3train.kernels.reference.loss import LogitsChunk, VocabShard

# Below this the two distributions share nothing that float32 can tell, and the loss stays finite.
_LEAST = 1e-30
_AT_ONCE = 3  # p, q and their minimum.


def acceptance_loss(
    hidden: Tensor, head: Tensor, places: Tensor, weights: Tensor, share: VocabShard
) -> tuple[Tensor, Tensor]:
    """Σ weight·loss, and without a gradient each Σ min(p, q), which is the chance that a drafted token is accepted.

    `hidden` is [1 + steps, tokens, d]: the model's, and then each step's guess at the same token. Only the tokens at
    `places` count, with `weights` [steps, places]. The model and the `head` get no gradient.
    """
    return _Acceptance.apply(hidden, head.detach(), places, weights, share, torch.is_grad_enabled())


def _probabilities(hidden: Tensor, head: Tensor, share: VocabShard) -> Tensor:
    logits = widen(linear(hidden, head))
    return logits.sub_(share.gather(logits.logsumexp(1, keepdim=True)).logsumexp(0)).exp_()


class _Acceptance(torch.autograd.Function):
    """With A = Σ min(p, q) and B the sum of q where q < p, a logit's gradient is q·(B − [q < p]) / A."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, places: Tensor, weights: Tensor, share: VocabShard, train: bool
    ) -> tuple[Tensor, Tensor]:
        accepted = torch.empty_like(weights)
        rows = max(1, LogitsChunk.rows(len(head)) // _AT_ONCE)
        if train:
            ctx.save_for_backward(d_hidden := torch.zeros_like(hidden))
        for start in range(0, len(places), rows):
            chunk = slice(start, start + rows)
            p = _probabilities(hidden[0, places[chunk]], head, share)
            for step in range(len(weights)):
                q = _probabilities(hidden[step + 1, places[chunk]], head, share)
                both = torch.minimum(p, q)
                overlap = both.sum(1)
                below = both.mul_(q < p)
                overlap, slack = share.gather(torch.stack([overlap, below.sum(1)])).sum(0)
                accepted[step, chunk] = overlap.clamp_(min=_LEAST)
                if train:
                    d_logits = q.mul_(slack[:, None]).sub_(below).mul_((weights[step, chunk] / overlap)[:, None])
                    d_hidden[step + 1, places[chunk]] = linear(d_logits.to(hidden.dtype), head.T)
                    del d_logits
                del q, both, below  # Before the next are made.
        ctx.mark_non_differentiable(accepted)
        return -(weights * accepted.log()).sum(), accepted

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * d_total, None, None, None, None, None
