"""The LM head fused with the draft's acceptance loss, −log Σ min(p, q), computed a few rows of logits at a time.

p is the model's next-token distribution and q is the draft's. Σ min(p, q) is the chance that speculative decoding
accepts a token drawn from q.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from k3train.kernels.cpu import linear
from k3train.kernels.precision import widen
from k3train.kernels.reference.loss import LogitsChunk, VocabShard

# A floor on Σ min(p, q), which keeps the loss finite when the two distributions do not overlap in float32.
_MIN_OVERLAP = 1e-30
_LIVE_LOGIT_TENSORS = 3  # Tensors of the size of the logits that are alive at once: p, q and their minimum.


def acceptance_loss(
    hidden: Tensor, head: Tensor, positions: Tensor, weights: Tensor, vocab: VocabShard
) -> tuple[Tensor, Tensor]:
    """Returns the weighted sum of the losses, and each Σ min(p, q) as [steps, positions] without a gradient.

    - `hidden` [1 + steps, tokens, d]: inputs to the LM head. Index 0 is the model's, and the others are those of the
      draft's unrolled steps, aligned so that all predict the same target at a position.
    - `head` [vocabulary of this rank, d]: the head's weight, of which `vocab` describes the shard.
    - `positions` [positions]: the indices of the tokens that get a loss.
    - `weights` [steps, positions]: the weight of each loss.

    Neither the model's hidden states nor the head get a gradient.
    """
    return _AcceptanceLoss.apply(hidden, head.detach(), positions, weights, vocab, torch.is_grad_enabled())


def _probabilities(hidden: Tensor, head: Tensor, vocab: VocabShard) -> Tensor:
    """Returns this rank's columns of the softmax over the whole vocabulary."""
    logits = widen(linear(hidden, head))
    # The log of the softmax's denominator combines the logsumexp of every vocabulary shard.
    return logits.sub_(vocab.gather(logits.logsumexp(1, keepdim=True)).logsumexp(0)).exp_()


class _AcceptanceLoss(torch.autograd.Function):
    """Computes the gradient during the forward pass, so that no logits are kept.

    With A = Σ min(p, q) and B the sum of q where q < p, a draft logit's gradient is q·(B − [q < p]) / A.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, positions: Tensor, weights: Tensor, vocab: VocabShard, needs_grad: bool
    ) -> tuple[Tensor, Tensor]:
        accepted = torch.empty_like(weights)
        rows = max(1, LogitsChunk.rows(len(head)) // _LIVE_LOGIT_TENSORS)
        if needs_grad:
            d_hidden = torch.zeros_like(hidden)
            ctx.save_for_backward(d_hidden)
        for start in range(0, len(positions), rows):
            chunk = slice(start, start + rows)
            p = _probabilities(hidden[0, positions[chunk]], head, vocab)
            for step in range(len(weights)):
                q = _probabilities(hidden[step + 1, positions[chunk]], head, vocab)
                minimum = torch.minimum(p, q)
                overlap = minimum.sum(1)
                below = minimum.mul_(q < p)  # q where q < p, and 0 elsewhere.
                overlap, below_sum = vocab.gather(torch.stack([overlap, below.sum(1)])).sum(0)
                accepted[step, chunk] = overlap.clamp_(min=_MIN_OVERLAP)
                if needs_grad:
                    d_logits = q.mul_(below_sum[:, None]).sub_(below).mul_((weights[step, chunk] / overlap)[:, None])
                    d_hidden[step + 1, positions[chunk]] = linear(d_logits.to(hidden.dtype), head.T)
                    del d_logits
                del q, minimum, below  # Frees them before the next step's are allocated.
        ctx.mark_non_differentiable(accepted)
        return -(weights * accepted.log()).sum(), accepted

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * d_total, None, None, None, None, None
