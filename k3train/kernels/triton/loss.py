"""The fused LM head and cross-entropy. Two kernels pass over a chunk's logits, which stay in the matmul's dtype."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.reference.loss import LinearCrossEntropy, LogitsChunk, VocabShard

# Every chunk reads and writes the head's whole gradient, so a chunk needs many rows to amortize that.
# At K3's vocabulary, the logits of this many rows take 1.3 GB in bf16.
_CHUNK_ROWS = 4096
_COLUMNS = 4096


def linear_cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, shard: VocabShard
) -> tuple[Tensor, Tensor]:
    """See `reference.loss.linear_cross_entropy`."""
    return LinearCrossEntropy.apply(hidden, head, targets, weights, shard, _FusedLogits, torch.is_grad_enabled())


class _FusedLogits(LogitsChunk):
    """`LogitsChunk` with a kernel for each of its two passes, and no float32 copy of the values."""

    @staticmethod
    def rows(vocabulary: int) -> int:
        return _CHUNK_ROWS

    def __init__(self, values: Tensor, targets: Tensor) -> None:
        self._values = values.contiguous()
        self._targets = targets.contiguous()
        self._columns = min(_COLUMNS, triton.next_power_of_2(values.shape[1]))

    def summary(self) -> Tensor:
        rows, vocabulary = self._values.shape
        summary = self._values.new_empty(rows, 2, dtype=torch.float32)
        _summarize[rows,](self._values, self._targets, summary, vocabulary, self._columns, num_warps=8)
        return summary

    def into_gradient(self, log_sum_exp: Tensor, weights: Tensor) -> Tensor:
        rows, vocabulary = self._values.shape
        # Neighbouring programs work on neighbouring memory.
        _into_gradient[triton.cdiv(vocabulary, self._columns), rows](
            self._values, self._targets, log_sum_exp.contiguous(), weights.contiguous(), vocabulary, self._columns
        )
        return self._values


@triton.jit
def _summarize(
    logits: tl.tensor, targets: tl.tensor, summary: tl.tensor, VOCABULARY: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """One program reduces one row of `logits` [rows, VOCABULARY], COLUMNS at a time, to its row of `summary` [rows, 2].

    That is the log-sum-exp, computed online, and the target's logit, or 0 if the target is in another shard.
    """
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    largest = tl.full([], -float("inf"), tl.float32)
    total = tl.zeros([], tl.float32)
    for start in range(0, VOCABULARY, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        values = tl.load(logits + columns, columns < VOCABULARY, -float("inf")).to(tl.float32)
        new_largest = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(values - new_largest))
        largest = new_largest
    target = tl.load(targets + row)
    tl.store(summary + 2 * row, largest + tl.log(total))
    tl.store(summary + 2 * row + 1, tl.load(logits + target, (target >= 0) & (target < VOCABULARY), 0.0).to(tl.float32))


@triton.jit
def _into_gradient(
    logits: tl.tensor,
    targets: tl.tensor,
    log_sum_exp: tl.tensor,
    weights: tl.tensor,
    VOCABULARY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program overwrites COLUMNS logits of one row with their gradient, weight·(softmax − one-hot).

    `logits` is [rows, VOCABULARY], and `targets`, `log_sum_exp` and `weights` are [rows].
    """
    row = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    pointers = logits + row * VOCABULARY + columns
    valid = columns < VOCABULARY
    probabilities = tl.exp(tl.load(pointers, valid, -float("inf")).to(tl.float32) - tl.load(log_sum_exp + row))
    gradient = tl.where(columns == tl.load(targets + row), probabilities - 1, probabilities) * tl.load(weights + row)
    tl.store(pointers, gradient.to(logits.dtype.element_ty), valid)
