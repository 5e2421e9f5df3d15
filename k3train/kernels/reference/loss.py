"""The LM head fused with cross-entropy, so that only a chunk of the logits exists at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from k3train.kernels.cpu import linear
from k3train.kernels.precision import widen
from k3train.kernels.reference.add_matmul import add_matmul

_CHUNK_LOGITS = 1 << 26  # The logits in a chunk: 256 MiB in float32.


@dataclass(frozen=True)
class VocabShard:
    """This rank's part of the vocabulary under tensor parallelism. The default is the whole vocabulary."""

    first: int = 0  # The token id of the shard's first row.
    gather: Callable[[Tensor], Tensor] = lambda x: x[None]  # All-gathers a tensor from the shards, as [shards, ...].


def linear_cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, shard: VocabShard
) -> tuple[Tensor, Tensor]:
    """Returns Σ weight·loss, and each token's loss [tokens] without a gradient.

    `hidden` is [tokens, d], `head` is this rank's `shard` of the LM head [vocabulary, d], and `targets` and `weights`
    are [tokens]. A negative target is ignored: its loss is 0, and its weight must be 0.
    """
    return LinearCrossEntropy.apply(hidden, head, targets, weights, shard, LogitsChunk, torch.is_grad_enabled())


class LogitsChunk:
    """One chunk of logits, `values` [rows, this shard's vocabulary]. The Triton backend overrides every method.

    `targets` [rows] are relative to the shard's first id, so those of other shards are out of range.
    """

    @staticmethod
    def rows(vocabulary: int) -> int:
        """Returns the number of tokens in a chunk."""
        return max(1, _CHUNK_LOGITS // vocabulary)

    def __init__(self, values: Tensor, targets: Tensor) -> None:
        self._values = widen(values)
        self._in_shard = (targets[:, None] >= 0) & (targets[:, None] < values.shape[1])
        self._targets = targets[:, None] * self._in_shard

    def summary(self) -> Tensor:
        """Returns [rows, 2]: the log-sum-exp over this shard, and the target's logit, or 0 if it lies elsewhere."""
        picked = self._values.gather(1, self._targets) * self._in_shard
        return torch.cat([self._values.logsumexp(1, keepdim=True), picked], 1)

    def into_gradient(self, log_sum_exp: Tensor, weights: Tensor) -> Tensor:
        """Overwrites the logits with their gradient, weight·(softmax − one-hot), and returns it.

        `log_sum_exp` [rows] is over the whole vocabulary.
        """
        probabilities = self._values.sub_(log_sum_exp[:, None]).exp_()
        return probabilities.scatter_add_(1, self._targets, -self._in_shard.to(probabilities.dtype)).mul_(
            weights[:, None]
        )


class LinearCrossEntropy(torch.autograd.Function):
    """The chunked loss, for any backend's `logits_type`.

    The tokens' weights are known in advance, so the forward pass computes each chunk's gradients while its logits
    exist. The backward pass only scales them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        weights: Tensor,
        shard: VocabShard,
        logits_type: type[LogitsChunk],
        needs_gradient: bool,
    ) -> tuple[Tensor, Tensor]:
        losses = torch.empty_like(weights)
        rows = logits_type.rows(len(head))
        trains_head = ctx.needs_input_grad[1]
        if needs_gradient:
            d_hidden = torch.empty_like(hidden)
            d_head = torch.zeros_like(head) if trains_head and not len(hidden) else None  # Else the first chunk's.
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            logits = logits_type(linear(hidden[chunk], head), targets[chunk] - shard.first)
            summaries = shard.gather(logits.summary())
            log_sum_exp = summaries[..., 0].logsumexp(0)
            losses[chunk] = (log_sum_exp - summaries[..., 1].sum(0)) * (targets[chunk] >= 0)
            if needs_gradient:
                d_logits = logits.into_gradient(log_sum_exp, weights[chunk]).to(hidden.dtype)
                d_hidden[chunk] = linear(d_logits, head.T)
                if trains_head:
                    d_head = add_matmul(d_head, d_logits.T, hidden[chunk], weights.dtype)
                del d_logits
            del logits  # Free them before the next chunk's are allocated.
        if needs_gradient:
            ctx.save_for_backward(d_hidden, None if d_head is None else d_head.to(head.dtype))
        ctx.mark_non_differentiable(losses)
        return losses @ weights, losses

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_head = ctx.saved_tensors
        return d_hidden * d_total, None if d_head is None else d_head * d_total, None, None, None, None, None
