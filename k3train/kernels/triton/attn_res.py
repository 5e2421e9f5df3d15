"""Attention Residuals fused with the RMSNorm after it. A token's whole hidden state stays in registers.

The *sources* vᵢ [d] of a token are its embedding and the summed outputs of each group of layers so far. Its scores s,
probabilities p, mix m and output y are

    sᵢ = query·vᵢ / rms(vᵢ);   p = softmax(s);   m = Σ pᵢ·vᵢ;   y = weight·m / rms(m)

The backward pass needs the sources, which all layers share, and `stats` [tokens, 2·depth + 3], where `depth` is the
number of sources. A token's row of `stats` holds sᵢ and 1/rms(vᵢ) for each source, then the largest sᵢ, the softmax's
denominator, and 1/rms(m).
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.triton.rows import load_wide, row_sums, rows_of, tile

_TILE_ELEMENTS = 8192
# The most programs in the backward pass, each of which writes partial sums. An H100 has 132 multiprocessors, and this
# gives each of them two.
_PROGRAMS = 264


def mix_and_norm(sources: Sequence[Tensor], query: Tensor, weight: Tensor, eps: float) -> Tensor:
    """See `reference.attn_res.mix_and_norm`."""
    dtype = reduce(torch.promote_types, (source.dtype for source in sources))
    same_dtype = (source.to(dtype).contiguous() for source in sources)
    return _MixAndNorm.apply(eps, query.contiguous(), weight.contiguous(), *same_dtype).to(sources[-1].dtype)


class _MixAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, query: Tensor, weight: Tensor, *sources: Tensor) -> Tensor:
        count = sources[0].shape[:-1].numel()
        width = len(query)
        rows, columns = tile(width, _TILE_ELEMENTS)
        y = torch.empty_like(sources[-1])
        stats = query.new_empty(count, 2 * len(sources) + 3, dtype=torch.float32)
        ctx.save_for_backward(query, weight, stats, *sources)
        ctx.tiles = triton.cdiv(count, rows)
        ctx.settings = (count, eps, len(sources), width, rows, columns)
        # At 128 registers, two programs share a multiprocessor, and one loads while the other sums.
        _mix_forward[(ctx.tiles,)](sources, query, weight, stats, y, *ctx.settings, num_warps=8, maxnreg=128)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        query, weight, stats, *sources = ctx.saved_tensors
        d_sources = tuple(map(torch.empty_like, sources))
        programs = min(ctx.tiles, _PROGRAMS)
        partial = stats.new_empty(programs, 2, len(query))
        tensors = tuple(sources), query, weight, stats, d_y.contiguous(), d_sources, partial
        _mix_backward[(programs,)](*tensors, *ctx.settings, num_warps=8, maxnreg=255)
        d_query, d_weight = partial.sum(0)
        return None, d_query.to(query.dtype), d_weight.to(weight.dtype), *d_sources


@triton.jit
def _select(pointers: tl.tuple, index: tl.tensor) -> tl.tensor:
    """Returns ``pointers[index]`` for an index known only at run time.

    This lets the loops over the sources be real loops, which prefetch into shared memory. Unrolled, they spill
    registers.
    """
    selected = pointers[0]
    for i in tl.static_range(1, len(pointers)):
        selected = tl.where(index == i, pointers[i], selected)
    return selected


@triton.jit
def _load_last_use(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads as float32 with early eviction, which leaves the caches to the query, the weight and rows still needed."""
    return tl.load(pointers, mask, other=0.0, eviction_policy="evict_first").to(tl.float32)


@triton.jit
def _load_stat(row_stats: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Loads one statistic for each row, as [ROWS, 1].

    It is loaded as a vector and then reshaped, because Triton 3.6 would hold a loaded column in eight registers.
    """
    return tl.load(row_stats + index)[:, None]


@triton.jit
def _mix_forward(
    sources: tl.tuple,
    queries: tl.tensor,
    weights: tl.tensor,
    stats: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    depth: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program computes `y` [ROWS, WIDTH] and `stats` for ROWS tokens.

    Each of `sources` is [count, WIDTH], and `queries` and `weights` are [WIDTH]. The softmax is computed online, so
    each source is read once.
    """
    row = rows_of(tl.program_id(0), ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    at = row * WIDTH + column
    valid = row < count
    inside = valid & (column < WIDTH)
    row_stats = stats + row * (2 * depth + 3)
    query = load_wide(queries + column, column < WIDTH)
    largest = tl.full((ROWS, 1), float("-inf"), tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    mixed = tl.zeros((ROWS, COLUMNS), tl.float32)
    for i in tl.range(depth, num_stages=4):
        source = _load_last_use(_select(sources, i) + at, inside)
        inverse = tl.rsqrt(row_sums(source * source) / WIDTH + eps)
        score = row_sums(source * query) * inverse
        tl.store(row_stats + 2 * i, score, valid)
        tl.store(row_stats + 2 * i + 1, inverse, valid)
        new_largest = tl.maximum(largest, score)
        rescale = tl.exp(largest - new_largest)
        unnormalized = tl.exp(score - new_largest)
        largest = new_largest
        total = total * rescale + unnormalized
        mixed = mixed * rescale + source * unnormalized
    weight = load_wide(weights + column, column < WIDTH)
    mixed *= 1 / total
    inverse = tl.rsqrt(row_sums(mixed * mixed) / WIDTH + eps)
    tl.store(y + at, mixed * inverse * weight, inside)
    tl.store(row_stats + 2 * depth, largest, valid)
    tl.store(row_stats + 2 * depth + 1, total, valid)
    tl.store(row_stats + 2 * depth + 2, inverse, valid)


@triton.jit
def _mix_backward(
    sources: tl.tuple,
    queries: tl.tensor,
    weights: tl.tensor,
    stats: tl.tensor,
    d_y: tl.tensor,
    d_sources: tl.tuple,
    partial: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    depth: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program computes `d_sources` for every n-th tile of ROWS tokens, where n is the number of programs.

    It writes its sums for the gradients of the query and the weight to its entry of `partial` [programs, 2, WIDTH]. It
    reads a token's sources twice: to recompute m, and then, from the cache, for their gradients.
    """
    column = tl.arange(0, COLUMNS)[None, :]
    d_query = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    sums = partial + tl.program_id(0).to(tl.int64) * 2 * WIDTH + column
    tiles = (count + ROWS - 1) // ROWS
    for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row = rows_of(index, ROWS)
        at = row * WIDTH + column
        inside = (row < count) & (column < WIDTH)
        # Rows past the end use the last token's statistics. They add nothing, as their values are zero.
        row_stats = stats + tl.minimum(tl.cast(index, tl.int64) * ROWS + tl.arange(0, ROWS), count - 1) * (
            2 * depth + 3
        )
        largest = _load_stat(row_stats, 2 * depth)
        scale = 1 / _load_stat(row_stats, 2 * depth + 1)
        mixed = tl.zeros((ROWS, COLUMNS), tl.float32)
        d_output = tl.load(d_y + at, inside, other=0.0)  # Kept in its own dtype, to save registers.
        for i in tl.range(depth, num_stages=4):
            source = load_wide(_select(sources, i) + at, inside)
            mixed += source * tl.exp(_load_stat(row_stats, 2 * i) - largest)
        inverse = _load_stat(row_stats, 2 * depth + 2)
        normalized = mixed * (scale * inverse)
        d_weight += d_output.to(tl.float32) * normalized
        # Stored here, on the last tile. Otherwise the compiler defers the sum past the next loop, and spills registers.
        if index + tl.num_programs(0) >= tiles:
            tl.store(sums + WIDTH, tl.sum(d_weight, 0, keep_dims=True), column < WIDTH)
        d_normalized = d_output.to(tl.float32) * load_wide(weights + column, column < WIDTH)
        radial = row_sums(d_normalized * normalized)
        d_mixed = (d_normalized - normalized * (radial / WIDTH)) * inverse
        # The softmax's backward pass needs Σ pᵢ·(dm·vᵢ) = dm·m. Without eps that would be 0, since RMSNorm ignores the
        # length of m. This is the part that eps leaves.
        d_mean = radial * inverse * inverse * eps
        query = load_wide(queries + column, column < WIDTH)
        for i in tl.range(depth, num_stages=3):
            source = _load_last_use(_select(sources, i) + at, inside)
            score = _load_stat(row_stats, 2 * i)
            inverse = _load_stat(row_stats, 2 * i + 1)
            probability = tl.exp(score - largest) * scale
            d_dot = probability * (row_sums(d_mixed * source) - d_mean) * inverse
            d_query += d_dot * source
            d_source = probability * d_mixed + d_dot * query - (d_dot * score * inverse / WIDTH) * source
            tl.store(_select(d_sources, i) + at, d_source, inside)
    tl.store(sums, tl.sum(d_query, 0, keep_dims=True), column < WIDTH)
