"""The router's top k, load and histogram, in one pass over the scores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.reference.router import bin_edges
from k3train.kernels.triton.rows import load_wide, rows_of, tile

_LOWEST = tl.constexpr(-(2**31))
_HIGHEST = tl.constexpr(2**31 - 1)


@torch.no_grad()
def choose_experts(scores: Tensor, bias: Tensor, k: int, load: Tensor | None, histogram: Tensor | None) -> Tensor:
    tokens, experts = scores.shape
    ids = scores.new_empty(tokens, k, dtype=torch.long)
    bins = 0 if histogram is None else histogram.shape[1]
    edges = bin_edges(bias, bins) if bins else (None, None)
    # One warp holds whole rows, so the k rounds need no barrier.
    rows, columns = tile(experts, 1024)
    tensors = scores.contiguous(), bias.contiguous(), ids, load, histogram, *edges
    _choose[(triton.cdiv(tokens, rows),)](*tensors, tokens, experts, k, bins, rows, columns, num_warps=1, maxnreg=255)
    return ids


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """A float's bits to an integer that sorts as the float does, and back."""
    return tl.where(bits < 0, bits ^ _HIGHEST, bits)


@triton.jit
def _choose(
    scores: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    load: tl.tensor,
    histogram: tl.tensor,
    low: tl.tensor,
    bin_width: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    BINS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = rows_of(tl.program_id(0), ROWS)
    expert = tl.arange(0, COLUMNS)[None, :]
    inside = (row < count) & (expert < EXPERTS)
    biased = load_wide(scores + row * EXPERTS + expert, inside) + load_wide(bias + expert, expert < EXPERTS)
    # Every real key, that of −∞ too, is above those of padding and of experts already taken.
    keys = _ordered(tl.where(biased == 0, 0, biased.to(tl.int32, bitcast=True)))
    keys = tl.where(expert < EXPERTS, tl.where(biased != biased, _HIGHEST, keys), _LOWEST)
    for place in range(K):
        best = tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), expert, COLUMNS), 1, keep_dims=True)
        keys = tl.where(expert == best, _LOWEST, keys)
        tl.store(ids + row * K + place, best, row < count)
        if load is not None:
            tl.atomic_add(load + best, 1, row < count, sem="relaxed")
    if histogram is not None:
        cutoff = _ordered(tl.max(keys, 1, keep_dims=True)).to(tl.float32, bitcast=True)
        margin = cutoff - load_wide(scores + row * EXPERTS + expert, inside)
        # Rounded as PyTorch rounds it, or a margin on an edge would change bins. A NaN fails the comparison.
        position = tl.div_rn(margin - tl.load(low), tl.load(bin_width).to(tl.float32))
        bins = tl.minimum(tl.where(position > 0, position, 0.0), BINS - 1.0).to(tl.int32)
        tl.atomic_add(histogram + (expert * BINS + bins), 1, inside, sem="relaxed")
