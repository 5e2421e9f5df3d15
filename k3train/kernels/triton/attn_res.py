"""The mix of Attention Residuals and the RMSNorm after it, with a token's whole row in registers.

    sᵢ = query·vᵢ / rms(vᵢ);   p = softmax(s);   m = Σ pᵢ·vᵢ;   y = weight·m / rms(m)

Beside the sources, which all layers share, it saves these for each token: every sᵢ and 1/rms(vᵢ), then the largest sᵢ,
the softmax's sum, and 1/rms(m).
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.triton.rows import load_wide, row_sums, rows_of, tile

_TILE = 8192
# Each program of the backward pass writes two rows of partial sums. This is two for each multiprocessor of an H100.
_PROGRAMS = 264


def mix_and_norm(sources: Sequence[Tensor], query: Tensor, weight: Tensor, eps: float) -> Tensor:
    dtype = reduce(torch.promote_types, (source.dtype for source in sources))
    alike = (source.to(dtype).contiguous() for source in sources)
    return _MixAndNorm.apply(eps, query.contiguous(), weight.contiguous(), *alike).to(sources[-1].dtype)


class _MixAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, query: Tensor, weight: Tensor, *sources: Tensor) -> Tensor:
        count = sources[0].shape[:-1].numel()
        width = len(query)
        rows, columns = tile(width, _TILE)
        y = torch.empty_like(sources[-1])
        notes = query.new_empty(count, 2 * len(sources) + 3, dtype=torch.float32)
        ctx.save_for_backward(query, weight, notes, *sources)
        ctx.tiles = triton.cdiv(count, rows)
        ctx.settings = (count, eps, len(sources), width, rows, columns)
        # At 128 registers, two programs share a multiprocessor, and one loads while the other sums.
        _mix_forward[(ctx.tiles,)](sources, query, weight, notes, y, *ctx.settings, num_warps=8, maxnreg=128)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        query, weight, notes, *sources = ctx.saved_tensors
        d_sources = tuple(map(torch.empty_like, sources))
        programs = min(ctx.tiles, _PROGRAMS)
        partial = notes.new_empty(programs, 2, len(query))
        tensors = tuple(sources), query, weight, notes, d_y.contiguous(), d_sources, partial
        _mix_backward[(programs,)](*tensors, *ctx.settings, num_warps=8, maxnreg=255)
        d_query, d_weight = partial.sum(0)
        return None, d_query.to(query.dtype), d_weight.to(weight.dtype), *d_sources


@triton.jit
def _pick(pointers: tl.tuple, index: tl.tensor) -> tl.tensor:
    """Loops over the sources run to `depth`, a variable, and load ahead in shared memory. Unrolled, they spill."""
    picked = pointers[0]
    for i in tl.static_range(1, len(pointers)):
        picked = tl.where(index == i, pointers[i], picked)
    return picked


@triton.jit
def _last_read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """It leaves the caches to the query, the weight, and rows that will be read again."""
    return tl.load(pointers, mask, other=0.0, eviction_policy="evict_first").to(tl.float32)


@triton.jit
def _noted(note: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Loaded as a vector: Triton 3.6 would hold a column in eight registers."""
    return tl.load(note + index)[:, None]


@triton.jit
def _mix_forward(
    sources: tl.tuple,
    queries: tl.tensor,
    weights: tl.tensor,
    notes: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    depth: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = rows_of(tl.program_id(0), ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    at = row * WIDTH + column
    real = row < count
    inside = real & (column < WIDTH)
    note = notes + row * (2 * depth + 3)
    query = load_wide(queries + column, column < WIDTH)
    top = tl.full((ROWS, 1), float("-inf"), tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    mixed = tl.zeros((ROWS, COLUMNS), tl.float32)
    for i in tl.range(depth, num_stages=4):
        source = _last_read(_pick(sources, i) + at, inside)
        inverse = tl.rsqrt(row_sums(source * source) / WIDTH + eps)
        score = row_sums(source * query) * inverse
        tl.store(note + 2 * i, score, real)
        tl.store(note + 2 * i + 1, inverse, real)
        higher = tl.maximum(top, score)
        kept = tl.exp(top - higher)
        share = tl.exp(score - higher)
        top = higher
        total = total * kept + share
        mixed = mixed * kept + source * share
    weight = load_wide(weights + column, column < WIDTH)
    mixed *= 1 / total
    inverse = tl.rsqrt(row_sums(mixed * mixed) / WIDTH + eps)
    tl.store(y + at, mixed * inverse * weight, inside)
    tl.store(note + 2 * depth, top, real)
    tl.store(note + 2 * depth + 1, total, real)
    tl.store(note + 2 * depth + 2, inverse, real)


@triton.jit
def _mix_backward(
    sources: tl.tuple,
    queries: tl.tensor,
    weights: tl.tensor,
    notes: tl.tensor,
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
    """Reads a token's sources to rebuild m, and then again, from the cache, for their gradients."""
    column = tl.arange(0, COLUMNS)[None, :]
    d_query = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    sums = partial + tl.program_id(0).to(tl.int64) * 2 * WIDTH + column
    tiles = (count + ROWS - 1) // ROWS
    for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row = rows_of(index, ROWS)
        at = row * WIDTH + column
        inside = (row < count) & (column < WIDTH)
        # Rows past the end borrow the last token's notes. They add nothing, as their values are zero.
        note = notes + tl.minimum(tl.cast(index, tl.int64) * ROWS + tl.arange(0, ROWS), count - 1) * (2 * depth + 3)
        top = _noted(note, 2 * depth)
        scale = 1 / _noted(note, 2 * depth + 1)
        mixed = tl.zeros((ROWS, COLUMNS), tl.float32)
        incoming = tl.load(d_y + at, inside, other=0.0)  # It waits in its own dtype, in fewer registers.
        for i in tl.range(depth, num_stages=4):
            source = load_wide(_pick(sources, i) + at, inside)
            mixed += source * tl.exp(_noted(note, 2 * i) - top)
        inverse = _noted(note, 2 * depth + 2)
        normal = mixed * (scale * inverse)
        d_weight += incoming.to(tl.float32) * normal
        # Without this use, the compiler puts the sum off until after the next loop, and spills its operands.
        if index + tl.num_programs(0) >= tiles:
            tl.store(sums + WIDTH, tl.sum(d_weight, 0, keep_dims=True), column < WIDTH)
        d_normal = incoming.to(tl.float32) * load_wide(weights + column, column < WIDTH)
        along = row_sums(d_normal * normal)
        d_mixed = (d_normal - normal * (along / WIDTH)) * inverse
        # Σ pᵢ·(dm·vᵢ) = dm·m, which only eps keeps from zero, since the norm ignores the length of m.
        expected = along * inverse * inverse * eps
        query = load_wide(queries + column, column < WIDTH)
        for i in tl.range(depth, num_stages=3):
            source = _last_read(_pick(sources, i) + at, inside)
            score = _noted(note, 2 * i)
            inverse = _noted(note, 2 * i + 1)
            share = tl.exp(score - top) * scale
            d_dot = share * (row_sums(d_mixed * source) - expected) * inverse
            d_query += d_dot * source
            d_source = share * d_mixed + d_dot * query - (d_dot * score * inverse / WIDTH) * source
            tl.store(_pick(d_sources, i) + at, d_source, inside)
    tl.store(sums, tl.sum(d_query, 0, keep_dims=True), column < WIDTH)
