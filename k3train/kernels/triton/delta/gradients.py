"""The gradients of q, k and the gates, for all chunks at once, from each chunk's S, dS, E and dV.

A key plays two parts: k reads the state as q does, with −dV in the place of dO, and k̃ = β·k is written to it.
g at token t gets the gradient of every path from a write before t to a read at or after t.
"""

import triton
import triton.language as tl

from k3train.kernels.triton.delta.tiles import (
    CHUNK,
    LEVELS,
    block,
    document_starts,
    dot,
    fine,
    from_entry,
    gate_logits,
    inverse_norms,
    level_factors,
    level_pairs,
    span,
    to_exit,
    tokens_of,
)


@triton.jit
def _masked_sum(mask: tl.tensor, x: tl.tensor, total: tl.tensor, WORK: tl.constexpr) -> tl.tensor:
    """total + mask·x. The terms cancel, so what rounding takes from x is multiplied as well."""
    ones = tl.where(mask, 1.0, 0.0).to(WORK)
    rounded = x.to(WORK)
    if tl.bfloat16 == WORK:
        total = dot(ones, (x - rounded).to(WORK), total)
    return dot(ones, rounded, total)


@triton.jit
def _through_norm(
    x: tl.tensor,
    d_x: tl.tensor,
    real: tl.tensor,
    scale: tl.tensor,
    along: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """d_x ← scale·d_x − along·x, in place."""
    at = block(CHUNK, BD, H * D)
    for start in range(0, D, BD):
        inside = real[:, None] & (start + tl.arange(0, BD) < D)[None, :]
        gradient = tl.load(d_x + start + at, inside, 0) * scale[:, None]
        tl.store(d_x + start + at, gradient - tl.load(x + start + at, inside, 0) * along[:, None], inside)


@triton.jit(do_not_specialize=["length"])
def chunk_gradients(
    q: tl.tensor,
    k: tl.tensor,
    forget: tl.tensor,
    write: tl.tensor,
    dt_bias: tl.tensor,
    A_log: tl.tensor,
    offsets: tl.tensor,
    decay: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    surprises: tl.tensor,
    d_output: tl.tensor,
    d_v: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_forget: tl.tensor,
    d_write: tl.tensor,
    d_gate: tl.tensor,
    lower_bound: float,
    length: int,
    H: tl.constexpr,
    D: tl.constexpr,
    DP: tl.constexpr,
    BD: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    """`d_gate` [tiles, 2, D] gets each tile's share of the gradients of dt_bias and A_log."""
    WORK: tl.constexpr = states.dtype.element_ty
    tile = tl.program_id(0).to(tl.int64)
    head = tl.program_id(0) % H
    token, real = tokens_of(tl.program_id(0) // H, length)
    first, last = document_starts(offsets, token, real)
    i = tl.arange(0, CHUNK)
    origin = (token * H + head) * D
    d_output += (token * H + head) * V
    d_v += (token * H + head) * V
    surprises += tile * VP * CHUNK
    states += tile * VP * DP
    d_states += tile * VP * DP

    beta = tl.load(write + token * H + head + i * H, real, 0).to(tl.float32)
    q_scale = tl.full([CHUNK], 1.0, tl.float32)
    k_scale = q_scale
    if A_log is not None:
        rate = tl.exp(tl.load(A_log + head).to(tl.float32))
        beta = tl.sigmoid(beta)
        q_scale = inverse_norms(q + origin, real, H, D, DP) * D**-0.5
        k_scale = inverse_norms(k + origin, real, H, D, DP)

    d_qk = tl.zeros([CHUNK, CHUNK], tl.float32)
    d_kk = tl.zeros([CHUNK, CHUNK], tl.float32)
    for part in range(0, VP, BV):
        present = real[:, None] & (part + tl.arange(0, BV) < V)[None, :]
        surprise = tl.load(surprises + part * CHUNK + block(BV, CHUNK, CHUNK))
        d_qk = dot(tl.load(d_output + part + block(CHUNK, BV, H * V), present, 0), surprise, d_qk)
        d_kk = dot(tl.load(d_v + part + block(CHUNK, BV, H * V), present, 0), surprise, d_kk)
    # A token's score with itself has no decay. It is kept apart, or its rounding would drown a strong decay's gradient.
    d_own = tl.sum(tl.where(i[:, None] == i[None, :], d_qk, 0.0), 1)
    d_scores, d_overlaps = d_qk.to(WORK), (-d_kk).to(WORK)

    q_along = tl.zeros([CHUNK], tl.float32)
    k_along = tl.zeros([CHUNK], tl.float32)
    d_beta = tl.zeros([CHUNK], tl.float32)
    for start in range(0, DP, BD):
        d_query = tl.zeros([CHUNK, BD], tl.float32)
        d_key = tl.zeros([CHUNK, BD], tl.float32)
        d_written = tl.zeros([CHUNK, BD], tl.float32)
        d_decay = tl.zeros([BV, BD], tl.float32)
        for part in range(0, VP, BV):
            present = real[:, None] & (part + tl.arange(0, BV) < V)[None, :]
            state = tl.load(states + part * DP + start + block(BV, BD, DP))
            d_state = tl.load(d_states + part * DP + start + block(BV, BD, DP))
            surprise = tl.load(surprises + part * CHUNK + block(BV, CHUNK, CHUNK))
            d_query = dot(tl.load(d_output + part + block(CHUNK, BV, H * V), present, 0), state, d_query)
            d_key = dot(tl.load(d_v + part + block(CHUNK, BV, H * V), present, 0), state, d_key)
            d_written = dot(tl.trans(surprise), d_state, d_written)
            d_decay += state.to(tl.float32) * d_state.to(tl.float32)

        channels = start + tl.arange(0, BD)
        inside = real[:, None] & (channels < D)[None, :]
        at = block(CHUNK, BD, H * D)
        d_whole = tl.sum(d_decay, 0) * tl.load(decay + tile * DP + channels)
        g = tl.load(forget + origin + start + at, inside, 0).to(tl.float32)
        if A_log is not None:
            g = tl.where(inside, lower_bound * tl.sigmoid(gate_logits(g, dt_bias + head * D, rate, channels, D)), 0.0)
        g = fine(g, WORK)
        queries = tl.load(q + origin + start + at, inside, 0) * q_scale[:, None]
        keys = tl.load(k + origin + start + at, inside, 0) * k_scale[:, None]

        entering = from_entry(g, first)
        d_query *= entering
        d_key *= -entering
        d_written *= to_exit(g, last)
        to_leaving = d_written * keys * beta[:, None]
        # The gradient of G: what a token reads, less what it writes for later tokens of the chunk.
        d_sum = d_query * queries + d_key * keys
        for level in range(LEVELS):
            later, earlier = level_factors(g, first, level)
            pairs = level_pairs(first, level)
            by_query = tl.where(pairs, d_scores, tl.zeros_like(d_scores))
            by_key = tl.where(pairs, d_overlaps, tl.zeros_like(d_overlaps))
            # d_sum takes the operands as they were rounded, so that a pair's two shares cancel outside the pair.
            written = (keys * beta[:, None] * earlier).to(WORK)
            asking, checking = (queries * later).to(WORK), (keys * later).to(WORK)
            share = dot(by_query, written)
            d_query += share * later
            d_sum += share * asking
            share = dot(by_key, written)
            d_key += share * later
            d_sum += share * checking
            share = dot(tl.trans(by_key), checking, dot(tl.trans(by_query), asking))
            d_written += share * earlier
            d_sum -= share * written

        d_query += keys * (d_own * beta)[:, None]
        d_written += queries * d_own[:, None]
        d_key += d_written * beta[:, None]
        d_beta += tl.sum(d_written * keys, 1)
        tl.store(d_q + origin + start + at, d_query, inside)
        tl.store(d_k + origin + start + at, d_key, inside)

        d_g = _masked_sum(i[None, :] < i[:, None], to_leaving, tl.broadcast_to(d_whole[None, :], CHUNK, BD), WORK)
        d_g = _masked_sum(tl.trans(span(first, i + 1)), d_sum, d_g, WORK)
        if A_log is not None:
            q_along += tl.sum(d_query * queries, 1)
            k_along += tl.sum(d_key * keys, 1)
            logits = tl.load(forget + origin + start + at, inside, 0).to(tl.float32)
            logits = gate_logits(logits, dt_bias + head * D, rate, channels, D)
            # σ′ from the small side, where it does not round to zero.
            small = tl.sigmoid(-tl.abs(logits))
            d_logits = tl.where(inside, d_g * lower_bound * small * (1 - small), 0.0)
            d_g = d_logits * rate
            tl.store(d_gate + tile * 2 * D + channels, tl.sum(d_g, 0), channels < D)
            tl.store(d_gate + tile * 2 * D + D + channels, tl.sum(d_logits * logits, 0), channels < D)
        tl.store(d_forget + origin + start + at, d_g, inside)

    if A_log is not None:
        d_beta *= beta * (1 - beta)
        # The norm's gradient needs a sum over all channels, so it amends what other threads have just stored.
        tl.debug_barrier()
        _through_norm(q + origin, d_q + origin, real, q_scale, q_along * q_scale * q_scale * D, H, D, BD)
        _through_norm(k + origin, d_k + origin, real, k_scale, k_along * k_scale * k_scale, H, D, BD)
    tl.store(d_write + token * H + head + i * H, d_beta, real)
