"""Copies tokens to their experts' order, and sums the results for each token.

A *pair* is a token with one of the experts chosen for it. `copies` is the k of top-k routing, so token t has the pairs
t·copies to t·copies + copies − 1.

`order` [pairs] lists the pairs sorted by expert, and `inverse` [pairs] is each pair's index in `order`.

`spread` and `collect` do the same for rows that have any number of copies, as under expert parallelism.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.kernels.precision import widen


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


class RowMap(NamedTuple):
    """Says which of n rows each of m copies is made from. The tensors are int32."""

    sources: Tensor  # [m]: each copy's row.
    copies: Tensor  # [m]: the copies of row 0, then those of row 1, and so on.
    starts: Tensor  # [n + 1]: where each row's copies start in `copies`, and then m.

    @classmethod
    def of(cls, sources: Tensor, rows: int) -> RowMap:
        sources = sources.int()
        ascending, copies = sources.sort(stable=True)
        indices = torch.arange(rows + 1, dtype=torch.int32, device=sources.device)
        return cls(sources, copies.int(), torch.searchsorted(ascending, indices, out_int32=True))


def spread(x: Tensor, row_map: RowMap, first_part: int | None = None) -> tuple[Tensor, ...]:
    """Copies the rows of `x` [n, d] as `row_map` says, into one tensor [m, d].

    With `first_part`, it returns that many copies and the rest as two views, whose gradients are never concatenated.
    """
    return SpreadFunction.apply(row_map, _copy_rows, _sum_copies, first_part, x)


def collect(parts: Sequence[Tensor], row_map: RowMap) -> Tensor:
    """Sums each row's copies, which come in one or two `parts`, into [n, d]. This is the transpose of `spread`.

    The sum is taken in float32 and in a fixed order, and is returned in the copies' dtype.
    """
    return CollectFunction.apply(row_map, _copy_rows, _sum_copies, *parts)


CopyRows = Callable[[Tensor, RowMap], Tensor]
SumCopies = Callable[[Sequence[Tensor], RowMap], Tensor]


def _in_parts(copies: Tensor, first_part: int | None) -> tuple[Tensor, ...]:
    return (copies,) if first_part is None else (copies[:first_part], copies[first_part:])


class SpreadFunction(torch.autograd.Function):
    """`spread`, given a backend's two moves."""

    @staticmethod
    def forward(
        ctx: Any, row_map: RowMap, copy_rows: CopyRows, sum_copies: SumCopies, first_part: int | None, x: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*row_map)
        ctx.sum_copies = sum_copies
        return _in_parts(copy_rows(x, row_map), first_part)

    @staticmethod
    def backward(ctx: Any, *d_parts: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, ctx.sum_copies(d_parts, RowMap(*ctx.saved_tensors))


class CollectFunction(torch.autograd.Function):
    """`collect`, given a backend's two moves."""

    @staticmethod
    def forward(ctx: Any, row_map: RowMap, copy_rows: CopyRows, sum_copies: SumCopies, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(*row_map)
        ctx.copy_rows = copy_rows
        ctx.first_part = len(parts[0]) if len(parts) > 1 else None
        return sum_copies(parts, row_map)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_in_parts(ctx.copy_rows(d_y, RowMap(*ctx.saved_tensors)), ctx.first_part)


def _copy_rows(x: Tensor, row_map: RowMap) -> Tensor:
    return x.index_select(0, row_map.sources)


def _sum_copies(parts: Sequence[Tensor], row_map: RowMap) -> Tensor:
    copies = torch.cat(list(parts)) if len(parts) > 1 else parts[0].contiguous()
    if not len(copies):
        return copies.new_zeros(len(row_map.starts) - 1, copies.shape[1])
    # In 16 bits, the CPU's kernel does not round its sums to the nearest even value.
    table = widen(copies) if copies.is_cpu else copies
    return F.embedding_bag(row_map.copies, table.detach(), row_map.starts[:-1], mode="sum").to(copies.dtype)
