"""The gradients of q, k and the gates, for all chunks at once, from each chunk's S, dS, E and dV.

A key plays two parts: k reads the state as q does, with −dV in the place of dO, and k̃ = β·k is written to it.
g at token t gets the gradient of every path from a write before t to a read at or after t.

The kernel has three phases, which hand over through the cache since the registers can hold only one of them.
"""

import triton
import triton.language as tl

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
    sum_to_the_end,
    to_exit,
    token_scales,
    tokens_of,
)

_ROWS = tl.constexpr(16)


@triton.jit
def _by_pair(
    d_read: tl.tensor,
    surprises: tl.tensor,
    d_pairs: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    H: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    BV: tl.constexpr,
) -> tl.tensor:
    """Stores d_read·Eᵀ level by level, and gives its diagonal."""
    total = tl.zeros([CHUNK, CHUNK], tl.float32)
    for part in range(0, VP, BV):
        present = real[:, None] & (part + tl.arange(0, BV) < V)[None, :]
        surprise = tl.load(surprises + part * CHUNK + block(BV, CHUNK, CHUNK))
        total = dot(tl.load(d_read + part + block(CHUNK, BV, H * V), present, 0), surprise, total)
    rounded = total.to(d_pairs.dtype.element_ty)
    for level in range(LEVELS):
        kept = tl.where(level_pairs(first, level), rounded, 0.0)
        tl.store(d_pairs + level * CHUNK * CHUNK + block(CHUNK, CHUNK, CHUNK), kept)
    return tl.sum(tl.where(tl.arange(0, CHUNK)[:, None] == tl.arange(0, CHUNK)[None, :], total, 0.0), 1)


@triton.jit
def _through_norm(x: tl.tensor, d_x: tl.tensor, inside: tl.tensor, scale: tl.tensor, RADIUS: tl.constexpr) -> None:
    """Turns the gradient of scale·x, whose length is RADIUS, into that of x."""
    unit = tl.load(x, inside, 0) * (scale / RADIUS)[:, None]
    gradient = tl.load(d_x, inside, 0) * scale[:, None]
    tl.store(d_x, gradient - unit * tl.sum(gradient * unit, 1)[:, None], inside)


@triton.jit(do_not_specialize=["length"])
def chunk_gradients(
    q: tl.tensor,
    k: tl.tensor,
    forget: tl.tensor,
    dt_bias: tl.tensor,
    A_log: tl.tensor,
    firsts: tl.tensor,
    masks: tl.tensor,
    scales: tl.tensor,
    decay: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    surprises: tl.tensor,
    d_output: tl.tensor,
    d_v: tl.tensor,
    d_pairs: tl.tensor,
    d_own: tl.tensor,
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
    """`d_pairs` and `d_own` are scratch. `d_gate` [tiles, 2, D] gets each tile's share for dt_bias and A_log."""
    WORK: tl.constexpr = states.dtype.element_ty
    tile = tl.program_id(0).to(tl.int64)
    row_chunk = tile // H
    head = tile % H
    token, real = tokens_of(row_chunk, length)
    first = document_starts(firsts, row_chunk)[0]
    masks += row_chunk * MASKS * CHUNK * CHUNK
    i = tl.arange(0, CHUNK)
    origin = (token * H + head) * D
    v_origin = (token * H + head) * V
    surprises += tile * VP * CHUNK
    scales += tile * 3 * CHUNK
    by_queries = d_pairs + tile * 2 * LEVELS * CHUNK * CHUNK
    by_keys = by_queries + LEVELS * CHUNK * CHUNK
    if A_log is not None:
        rate = tl.exp(tl.load(A_log + head).to(tl.float32))

    # A token's score with itself has no decay. It is kept apart, or its rounding would drown a strong decay's gradient.
    tl.store(d_own + tile * CHUNK + i, _by_pair(d_output + v_origin, surprises, by_queries, real, first, H, V, VP, BV))
    _by_pair(d_v + v_origin, surprises, by_keys, real, first, H, V, VP, BV)
    tl.debug_barrier()

    d_beta = tl.zeros([CHUNK], tl.float32)
    # What the compiler would hoist out of this loop costs more registers than it saves time.
    for start in tl.range(0, DP, BD, disable_licm=True):
        d_query = tl.zeros([CHUNK, BD], tl.float32)
        d_key = tl.zeros([CHUNK, BD], tl.float32)
        d_written = tl.zeros([CHUNK, BD], tl.float32)
        d_decay = tl.zeros([BV, BD], tl.float32)
        for part in tl.range(0, VP, BV, num_stages=2):
            present = real[:, None] & (part + tl.arange(0, BV) < V)[None, :]
            in_state = tile * VP * DP + (part * DP + start + block(BV, BD, DP))
            in_v = v_origin + (part + block(CHUNK, BV, H * V))
            state = tl.load(states + in_state)
            d_state = tl.load(d_states + in_state)
            surprise = tl.load(surprises + part * CHUNK + block(BV, CHUNK, CHUNK))
            d_query = dot(tl.load(d_output + in_v, present, 0), state, d_query)
            d_key = dot(tl.load(d_v + in_v, present, 0), state, d_key)
            d_written = dot(tl.trans(surprise), d_state, d_written)
            d_decay += state.to(tl.float32) * d_state.to(tl.float32)

        channels = start + tl.arange(0, BD)
        inside = real[:, None] & (channels < D)[None, :]
        at = origin + (start + block(CHUNK, BD, H * D))
        d_last = tl.sum(d_decay, 0) * tl.load(decay + tile * DP + channels)
        g = tl.load(forget + at, inside, 0).to(tl.float32)
        if A_log is not None:
            g = tl.where(inside, lower_bound * tl.sigmoid(gate_logits(g, dt_bias + head * D, rate, channels, D)), 0.0)
        g = fine(g, WORK)
        q_scale, k_scale, beta = token_scales(scales)
        queries = tl.load(q + at, inside, 0) * q_scale[:, None]
        keys = tl.load(k + at, inside, 0) * k_scale[:, None]

        first, last = document_starts(firsts, row_chunk)
        own = tl.load(d_own + tile * CHUNK + i)[:, None]
        d_written *= to_exit(g, masks, last)
        to_leaving = d_written * beta[:, None] * keys
        d_last += tl.sum(to_leaving, 0)
        entering = from_entry(g, masks, first)
        d_query *= entering
        d_key *= -entering
        # The gradient of G: what a token reads, less what it writes. The leaving state counts as the last reader.
        d_sum = d_query * queries + d_key * keys - to_leaving + tl.where(i[:, None] == CHUNK - 1, d_last[None, :], 0.0)
        d_written += own * queries
        d_beta += tl.sum(d_written * keys, 1)
        d_query += own * beta[:, None] * keys
        d_key += d_written * beta[:, None]

        # d_sum takes the operands as they were rounded, so that a pair's two shares cancel outside the pair.
        for level in range(LEVELS):
            square = level * CHUNK * CHUNK + block(CHUNK, CHUNK, CHUNK)
            later, earlier = level_factors(g, masks, level)
            written = (earlier * beta[:, None] * keys).to(WORK)

            by_query = tl.load(by_queries + square)
            asking = (queries * later).to(WORK)
            share = dot(by_query, written)
            d_query += share * later
            d_sum += share * asking
            column = dot(tl.trans(by_query), asking)

            by_key = tl.load(by_keys + square)
            checking = (keys * -later).to(WORK)
            share = dot(by_key, written)
            d_key -= share * later
            d_sum += share * checking
            column = dot(tl.trans(by_key), checking, column)

            d_sum -= column * written
            column *= earlier
            d_beta += tl.sum(column * keys, 1)
            d_key += column * beta[:, None]

        tl.store(d_q + at, d_query, inside)
        tl.store(d_k + at, d_key, inside)
        tl.store(d_forget + at, sum_to_the_end(d_sum, masks, WORK), inside)

    if A_log is not None:
        beta = token_scales(scales)[2]
        d_beta *= beta * (1 - beta)
    tl.store(d_write + token * H + head + i * H, d_beta, real)

    if A_log is not None:
        tl.debug_barrier()
        every = tl.arange(0, DP)
        d_bias = tl.zeros([_ROWS, DP], tl.float32)
        d_rate = tl.zeros([_ROWS, DP], tl.float32)
        count = tl.minimum(length - token % length, CHUNK).to(tl.int32)
        for row in range(0, count, _ROWS):
            rows = row + tl.arange(0, _ROWS)
            exists = (rows < count)[:, None] & (every < D)[None, :]
            place = origin + row * H * D + block(_ROWS, DP, H * D)
            _through_norm(q + place, d_q + place, exists, tl.load(scales + rows), D**-0.5)
            _through_norm(k + place, d_k + place, exists, tl.load(scales + CHUNK + rows), 1.0)
            logits = gate_logits(tl.load(forget + place, exists, 0).to(tl.float32), dt_bias + head * D, rate, every, D)
            # σ′ from the small side, where it does not round to zero.
            small = tl.sigmoid(-tl.abs(logits))
            d_logits = tl.load(d_forget + place, exists, 0) * (lower_bound * small * (1 - small))
            tl.store(d_forget + place, d_logits * rate, exists)
            d_bias += d_logits * rate
            d_rate += d_logits * logits
        tl.store(d_gate + tile * 2 * D + every, tl.sum(d_bias, 0), every < D)
        tl.store(d_gate + tile * 2 * D + D + every, tl.sum(d_rate, 0), every < D)
