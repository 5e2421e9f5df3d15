"""The terms of a chunk that do not depend on the state, for all chunks at once."""

import triton
import triton.language as tl

from k3train.kernels.reference.kda import L2_EPS
from k3train.kernels.triton.kda.tiles import (
    CHUNK,
    LEVELS,
    MASKS,
    block,
    document_starts,
    dot,
    fine,
    from_entry,
    gate_logits,
    level_factors,
    level_pairs,
    to_exit,
    token_scales,
    tokens_of,
)

_L2_EPS = tl.constexpr(L2_EPS)


@triton.jit
def _inverse_norms(x: tl.tensor, real: tl.tensor, H: tl.constexpr, D: tl.constexpr, DP: tl.constexpr) -> tl.tensor:
    rows = tl.load(x + block(CHUNK, DP, H * D), real[:, None] & (tl.arange(0, DP) < D)[None, :], 0).to(tl.float32)
    return tl.rsqrt(tl.sum(rows * rows, 1) + _L2_EPS)


@triton.jit
def _invert(lower: tl.tensor, WORK: tl.constexpr) -> tl.tensor:
    """(I + lower)⁻¹, doubling the diagonal blocks: [[A, 0], [C, B]]⁻¹ has −B⁻¹·C·A⁻¹ in its corner.

    This is substitution by blocks. A series in the powers of `lower` would cancel badly when keys repeat.
    """
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    negated = fine(-lower, WORK)
    for doubling in range(1, 6):
        blocks = fine(inverse, WORK)
        corners = tl.where(apart >> doubling == 1, negated, tl.zeros_like(negated))
        inverse = dot(fine(dot(blocks, corners), WORK), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize=["length"])
def prepare_chunks(
    q: tl.tensor,
    k: tl.tensor,
    forget: tl.tensor,
    dt_bias: tl.tensor,
    A_log: tl.tensor,
    firsts: tl.tensor,
    masks: tl.tensor,
    write: tl.tensor,
    scales: tl.tensor,
    q_entry: tl.tensor,
    k_entry: tl.tensor,
    k_exit: tl.tensor,
    scores: tl.tensor,
    inverse: tl.tensor,
    decay: tl.tensor,
    lower_bound: float,
    length: int,
    H: tl.constexpr,
    D: tl.constexpr,
    DP: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    WORK: tl.constexpr = scores.dtype.element_ty
    tile = tl.program_id(0).to(tl.int64)
    row_chunk = tile // H
    head = tile % H
    token, real = tokens_of(row_chunk, length)
    first, last = document_starts(firsts, row_chunk)
    masks += row_chunk * MASKS * CHUNK * CHUNK
    i = tl.arange(0, CHUNK)
    origin = (token * H + head) * D

    beta = tl.load(write + token * H + head + i * H, real, 0).to(tl.float32)
    q_scale = tl.full([CHUNK], 1.0, tl.float32)
    k_scale = q_scale
    if A_log is not None:
        rate = tl.exp(tl.load(A_log + head).to(tl.float32))
        beta = tl.sigmoid(beta)
        q_scale = _inverse_norms(q + origin, real, H, D, DP) * D**-0.5
        k_scale = _inverse_norms(k + origin, real, H, D, DP)
    scales += tile * 3 * CHUNK
    tl.store(scales + i, q_scale)
    tl.store(scales + CHUNK + i, k_scale)
    tl.store(scales + 2 * CHUNK + i, beta)
    # Loaded again, they come in the layout that each use needs, and take no registers in between.
    tl.debug_barrier()

    # q and k stay as they were loaded, which takes half the registers. Their scales are applied to the results.
    qk = tl.zeros([CHUNK, CHUNK], tl.float32)
    kk = tl.zeros([CHUNK, CHUNK], tl.float32)
    own = tl.zeros([CHUNK], tl.float32)
    for start in range(0, DP, BD):
        channels = start + tl.arange(0, BD)
        inside = real[:, None] & (channels < D)[None, :]
        at = origin + (start + block(CHUNK, BD, H * D))
        queries = tl.load(q + at, inside, 0)
        keys = tl.load(k + at, inside, 0)
        g = tl.load(forget + at, inside, 0).to(tl.float32)
        if A_log is not None:
            g = tl.where(inside, lower_bound * tl.sigmoid(gate_logits(g, dt_bias + head * D, rate, channels, D)), 0.0)
        # From the unrounded g, since this one compounds over the whole sequence.
        tl.store(decay + tile * DP + channels, tl.where(last < 0, tl.exp(tl.sum(g, 0)), 0.0))
        g = fine(g, WORK)

        out = tile * CHUNK * DP + (start + block(CHUNK, BD, DP))
        q_scale, k_scale, beta = token_scales(scales)
        entering = from_entry(g, masks, first)
        tl.store(q_entry + out, queries * entering * q_scale[:, None])
        tl.store(k_entry + out, keys * entering * -k_scale[:, None])
        tl.store(k_exit + out, keys * to_exit(g, masks, last) * (k_scale * beta)[:, None])
        own += tl.sum(queries.to(tl.float32) * keys, 1)
        for level in range(LEVELS):
            later, earlier = level_factors(g, masks, level)
            pairs = level_pairs(first, level)
            written = tl.trans((keys * earlier).to(WORK))
            qk += tl.where(pairs, dot((queries * later).to(WORK), written), 0.0)
            kk += tl.where(pairs, dot((keys * later).to(WORK), written), 0.0)

    q_scale, k_scale, beta = token_scales(scales)
    columns = (k_scale * beta)[None, :]
    qk = tl.where(i[:, None] == i[None, :], own[:, None], qk)
    square = block(CHUNK, CHUNK, CHUNK)
    tl.store(scores + tile * CHUNK * CHUNK + square, qk * q_scale[:, None] * columns)
    tl.store(inverse + tile * CHUNK * CHUNK + square, _invert(kk * k_scale[:, None] * columns, WORK))
