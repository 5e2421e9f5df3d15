"""The vocabulary loss with two passes over a chunk's logits, which stay in the type that the product gave them."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.reference.loss import LinearCrossEntropy, Logits, VocabShard

# Every chunk reads and writes the head's whole gradient, so it needs many rows to pay for that.
# For K3 their logits take 1.3 GB in bf16.
_CHUNK_ROWS = 4096
_COLUMNS = 4096


def linear_cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, share: VocabShard
) -> tuple[Tensor, Tensor]:
    return LinearCrossEntropy.apply(hidden, head, targets, weights, share, _FusedLogits, torch.is_grad_enabled())


class _FusedLogits(Logits):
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
        _summarise[rows,](self._values, self._targets, summary, vocabulary, self._columns, num_warps=8)
        return summary

    def into_gradient(self, log_total: Tensor, weights: Tensor) -> Tensor:
        rows, vocabulary = self._values.shape
        # Neighbouring programs work on neighbouring memory.
        _into_gradient[triton.cdiv(vocabulary, self._columns), rows](
            self._values, self._targets, log_total.contiguous(), weights.contiguous(), vocabulary, self._columns
        )
        return self._values


@triton.jit
def _summarise(
    logits: tl.tensor, targets: tl.tensor, summary: tl.tensor, VOCABULARY: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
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
    log_total: tl.tensor,
    weights: tl.tensor,
    VOCABULARY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    places = logits + row * VOCABULARY + columns
    real = columns < VOCABULARY
    probabilities = tl.exp(tl.load(places, real, -float("inf")).to(tl.float32) - tl.load(log_total + row))
    gradient = tl.where(columns == tl.load(targets + row), probabilities - 1, probabilities) * tl.load(weights + row)
    tl.store(places, gradient.to(logits.dtype.element_ty), real)
