"""Copies tokens to their experts' order, and sums the results for each token.

A *pair* is a token with one of the experts chosen for it. `copies` is the k of top-k routing, so token t has the pairs
t·copies to t·copies + copies − 1.

`order` [pairs] lists the pairs sorted by expert, and `inverse` [pairs] is each pair's index in `order`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def count(ids: Tensor, bins: int) -> Tensor:
    """Returns how often each of 0 to `bins` − 1 occurs in `ids`. Unlike `bincount`, it does not wait for the device."""
    ids = ids.flatten()
    return ids.new_zeros(bins).scatter_add_(0, ids, torch.ones_like(ids))


def inverse_permutation(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def permute(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """Copies the rows of `x` [tokens, d] into expert order, once for each of a token's pairs. Returns [pairs, d]."""
    copies = len(order) // len(x) if len(x) else 1
    return PermuteFunction.apply(x, order, inverse, copies, _spread, _collect)


def combine(x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
    """Sums each token's `copies` rows of `x` [pairs, d] into [tokens, d]. This is the transpose of `permute`.

    The sum is taken in float32, and returned in `x`'s dtype.
    """
    return PermuteFunction.apply(x, order, inverse, copies, _collect, _spread)


# Moves rows in one direction, given (x, order, inverse, copies).
Move = Callable[[Tensor, Tensor, Tensor, int], Tensor]


class PermuteFunction(torch.autograd.Function):
    """Applies `move` in the forward pass, and its `transpose` in the backward pass.

    Plain indexing would add the gradients with atomics, in no fixed order, and so would not repeat bit for bit.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, order: Tensor, inverse: Tensor, copies: int, move: Move, transpose: Move
    ) -> Tensor:
        ctx.save_for_backward(order, inverse)
        ctx.copies = copies
        ctx.transpose = transpose
        return move(x, order, inverse, copies)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.transpose(d_y, *ctx.saved_tensors, ctx.copies), None, None, None, None, None


def _spread(x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
    """The `Move` from [tokens, d] to [pairs, d] in expert order."""
    return x.index_select(0, order // copies if copies > 1 else order)


def _collect(x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
    """The `Move` from [pairs, d] in expert order to each token's sum, [tokens, d]."""
    if copies == 1:
        return x.index_select(0, inverse)
    if x.is_cpu and x.dtype == torch.float32:  # In one pass, with no gathered copy.
        return F.embedding_bag(inverse.view(-1, copies), x.detach().contiguous(), mode="sum")
    return x.index_select(0, inverse).unflatten(0, (-1, copies)).sum(1)
