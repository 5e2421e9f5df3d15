"""The first Kimi Delta Attention kernel: the terms that do not depend on the state, for all chunks in parallel.

The package's docstring explains the symbols.
"""

import triton
import triton.language as tl

from k3train.kernels.kda_constants import L2_EPS
from k3train.kernels.triton.kda.tiles import (
    CHUNK,
    LEVELS,
    MASKS,
    block,
    decay_from_entry,
    decay_to_exit,
    document_starts,
    dot,
    gate_logits,
    level_factors,
    level_pairs,
    prefer_fp16,
    token_scales,
    tokens_of,
)

_L2_EPS = tl.constexpr(L2_EPS)


@triton.jit
def _inverse_norms(x: tl.tensor, valid: tl.tensor, H: tl.constexpr, D: tl.constexpr, DP: tl.constexpr) -> tl.tensor:
    """Returns 1/‖x‖ [C] for the tokens of one tile, whose first value `x` points to."""
    rows = tl.load(x + block(CHUNK, DP, H * D), valid[:, None] & (tl.arange(0, DP) < D)[None, :], 0).to(tl.float32)
    return tl.rsqrt(tl.sum(rows * rows, 1) + _L2_EPS)


@triton.jit
def _invert(lower: tl.tensor, WORK: tl.constexpr) -> tl.tensor:
    """Returns (I + lower)⁻¹ for a strictly lower triangular `lower` [C, C], by block substitution.

    It starts with the inverses of the 2 × 2 diagonal blocks, and doubles their size five times: the lower left corner
    of [[A, 0], [C, B]]⁻¹ is −B⁻¹·C·A⁻¹. A series in the powers of `lower` would cancel badly when keys repeat.
    """
    # The highest bit of i XOR j tells the smallest aligned block that holds both: it is bit n for a block of 2^(n+1).
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    negated = prefer_fp16(-lower, WORK)
    for doubling in range(1, 6):
        blocks = prefer_fp16(inverse, WORK)
        corners = tl.where(apart >> doubling == 1, negated, tl.zeros_like(negated))
        inverse = dot(prefer_fp16(dot(blocks, corners), WORK), blocks, inverse)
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
    """One program computes one tile's terms, BD channels at a time.

    It reads `q`, `k` and `forget` [B, T, H, D], `write` [B, T, H], `dt_bias` [H, D], `A_log` [H], and the `firsts` and
    `masks` of `describe_chunks`. It writes the tile's `scales` [3, C] (see `token_scales`), Q⁺, −K⁺ and Kᵉ [C, DP], P
    and M [C, C], and e^G_last [DP].
    """
    WORK: tl.constexpr = scores.dtype.element_ty
    tile = tl.program_id(0).to(tl.int64)
    row_chunk = tile // H
    head = tile % H
    token, valid = tokens_of(row_chunk, length)
    first, last = document_starts(firsts, row_chunk)
    masks += row_chunk * MASKS * CHUNK * CHUNK
    i = tl.arange(0, CHUNK)
    origin = (token * H + head) * D

    beta = tl.load(write + token * H + head + i * H, valid, 0).to(tl.float32)
    q_scale = tl.full([CHUNK], 1.0, tl.float32)
    k_scale = q_scale
    if A_log is not None:
        rate = tl.exp(tl.load(A_log + head).to(tl.float32))
        beta = tl.sigmoid(beta)
        q_scale = _inverse_norms(q + origin, valid, H, D, DP) * D**-0.5
        k_scale = _inverse_norms(k + origin, valid, H, D, DP)
    scales += tile * 3 * CHUNK
    tl.store(scales + i, q_scale)
    tl.store(scales + CHUNK + i, k_scale)
    tl.store(scales + 2 * CHUNK + i, beta)
    # The scales are reloaded at each use. They then come in the layout needed there, and take no registers in between.
    tl.debug_barrier()

    # q and k stay in their own dtype, which takes half the registers. Their scales are applied to the results.
    qk = tl.zeros([CHUNK, CHUNK], tl.float32)
    kk = tl.zeros([CHUNK, CHUNK], tl.float32)
    diagonal = tl.zeros([CHUNK], tl.float32)
    for start in range(0, DP, BD):
        channels = start + tl.arange(0, BD)
        inside = valid[:, None] & (channels < D)[None, :]
        at = origin + (start + block(CHUNK, BD, H * D))
        queries = tl.load(q + at, inside, 0)
        keys = tl.load(k + at, inside, 0)
        g = tl.load(forget + at, inside, 0).to(tl.float32)
        if A_log is not None:
            g = tl.where(inside, lower_bound * tl.sigmoid(gate_logits(g, dt_bias + head * D, rate, channels, D)), 0.0)
        # The state's decay uses the unrounded g, since its error compounds over the whole sequence.
        tl.store(decay + tile * DP + channels, tl.where(last < 0, tl.exp(tl.sum(g, 0)), 0.0))
        g = prefer_fp16(g, WORK)

        out = tile * CHUNK * DP + (start + block(CHUNK, BD, DP))
        q_scale, k_scale, beta = token_scales(scales)
        entering = decay_from_entry(g, masks, first)
        tl.store(q_entry + out, queries * entering * q_scale[:, None])
        tl.store(k_entry + out, keys * entering * -k_scale[:, None])
        tl.store(k_exit + out, keys * decay_to_exit(g, masks, last) * (k_scale * beta)[:, None])
        diagonal += tl.sum(queries.to(tl.float32) * keys, 1)
        for level in range(LEVELS):
            later, earlier = level_factors(g, masks, level)
            pairs = level_pairs(first, level)
            written = tl.trans((keys * earlier).to(WORK))
            qk += tl.where(pairs, dot((queries * later).to(WORK), written), 0.0)
            kk += tl.where(pairs, dot((keys * later).to(WORK), written), 0.0)

    q_scale, k_scale, beta = token_scales(scales)
    columns = (k_scale * beta)[None, :]
    qk = tl.where(i[:, None] == i[None, :], diagonal[:, None], qk)
    square = block(CHUNK, CHUNK, CHUNK)
    tl.store(scores + tile * CHUNK * CHUNK + square, qk * q_scale[:, None] * columns)
    tl.store(inverse + tile * CHUNK * CHUNK + square, _invert(kk * k_scale[:, None] * columns, WORK))
