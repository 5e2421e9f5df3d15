"""The router's top-k choice, expert load and balancing histogram, in one pass over the scores.

The histogram counts each token's *margin* for each expert, cutoff − score, where the *cutoff* is the token's best
biased score that was not chosen. Load balancing derives the next biases from it.
"""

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
    """See `reference.router.choose_experts`."""
    tokens, experts = scores.shape
    ids = scores.new_empty(tokens, k, dtype=torch.long)
    bins = 0 if histogram is None else histogram.shape[1]
    edges = bin_edges(bias, bins) if bins else (None, None)
    # A tile has about 1024 scores. One warp holds its whole rows, so the k rounds need no barrier.
    rows, columns = tile(experts, 1024)
    tensors = scores.contiguous(), bias.contiguous(), ids, load, histogram, *edges
    _choose[(triton.cdiv(tokens, rows),)](*tensors, tokens, experts, k, bins, rows, columns, num_warps=1, maxnreg=255)
    return ids


@triton.jit
def _sort_key(bits: tl.tensor) -> tl.tensor:
    """Maps a float32's bits to an int32 that sorts as the float does. The map is its own inverse."""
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
    """One program writes `ids` [count, K] for ROWS tokens of `scores` [count, EXPERTS], by K rounds of argmax.

    It adds to `load` [EXPERTS] and `histogram` [EXPERTS, BINS], unless they are None. These are integer atomics, so
    their order does not matter. `low` and `bin_width` point to the histogram's lower edge and the width of a bin.
    """
    row = rows_of(tl.program_id(0), ROWS)
    expert = tl.arange(0, COLUMNS)[None, :]
    inside = (row < count) & (expert < EXPERTS)
    biased = load_wide(scores + row * EXPERTS + expert, inside) + load_wide(bias + expert, expert < EXPERTS)
    # −0 counts as 0, and NaN ranks highest. Padding and experts already chosen get _LOWEST, which is below even −∞.
    keys = _sort_key(tl.where(biased == 0, 0, biased.to(tl.int32, bitcast=True)))
    keys = tl.where(expert < EXPERTS, tl.where(biased != biased, _HIGHEST, keys), _LOWEST)
    for rank in range(K):
        # An argmax that gives a tie to the lowest expert id.
        best = tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), expert, COLUMNS), 1, keep_dims=True)
        keys = tl.where(expert == best, _LOWEST, keys)
        tl.store(ids + row * K + rank, best, row < count)
        if load is not None:
            tl.atomic_add(load + best, 1, row < count, sem="relaxed")
    if histogram is not None:
        cutoff = _sort_key(tl.max(keys, 1, keep_dims=True)).to(tl.float32, bitcast=True)
        margin = cutoff - load_wide(scores + row * EXPERTS + expert, inside)
        # Rounded as PyTorch rounds it, or a margin on an edge would change bins. NaN goes to bin 0.
        position = tl.div_rn(margin - tl.load(low), tl.load(bin_width).to(tl.float32))
        bins = tl.minimum(tl.where(position > 0, position, 0.0), BINS - 1.0).to(tl.int32)
        tl.atomic_add(histogram + (expert * BINS + bins), 1, inside, sem="relaxed")
