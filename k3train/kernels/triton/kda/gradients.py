"""The last KDA kernel: the gradients of q, k and the gates, for all chunks in parallel, from their S, dS, E and dV.

The package's docstring explains the symbols. A key has two roles, and its gradient sums both. As k it reads the state
as q does, with −dV in the place of dO. As β·k (`written`) it is written to the state. The gradient of g at token t sums
over every path from a write before t to a read at or after t.

A *pair* is a token that reads and an earlier token of its chunk that wrote. `tiles` explains the three *levels* into
which the pairs are divided, so that their decays do not overflow.
"""

import triton
import triton.language as tl

from k3train.kernels.triton.kda.tiles import (
    CHUNK,
    LEVELS,
    MASKS,
    all_pairs,
    block,
    decay_from_entry,
    decay_to_exit,
    document_starts,
    dot,
    gate_logits,
    level_blocks,
    level_factors,
    prefer_fp16,
    sum_to_the_end,
    token_scales,
    tokens_of,
)

_ROWS = tl.constexpr(16)  # Tokens that the last phase handles at a time.


@triton.jit
def _pair_gradients(
    d_read: tl.tensor,
    errors: tl.tensor,
    d_pairs: tl.tensor,
    valid: tl.tensor,
    first: tl.tensor,
    H: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    BV: tl.constexpr,
) -> tl.tensor:
    """Computes d_read·Eᵀ [C, C], stores its pairs in `d_pairs` [C, C] with zeros elsewhere, and returns its diagonal.

    `d_read` points to the tile's dO for the pairs whose reader is a query, and to its dV for those whose reader is a
    key.
    """
    total = tl.zeros([CHUNK, CHUNK], tl.float32)
    for part in range(0, VP, BV):
        present = valid[:, None] & (part + tl.arange(0, BV) < V)[None, :]
        error = tl.load(errors + part * CHUNK + block(BV, CHUNK, CHUNK))
        total = dot(tl.load(d_read + part + block(CHUNK, BV, H * V), present, 0), error, total)
    tl.store(d_pairs + block(CHUNK, CHUNK, CHUNK), tl.where(all_pairs(first), total, 0.0))
    return tl.sum(tl.where(tl.arange(0, CHUNK)[:, None] == tl.arange(0, CHUNK)[None, :], total, 0.0), 1)


@triton.jit
def _l2_norm_backward(x: tl.tensor, d_x: tl.tensor, inside: tl.tensor, scale: tl.tensor, RADIUS: tl.constexpr) -> None:
    """Overwrites `d_x`, the gradient of the normalized scale·x, whose length is RADIUS, with the gradient of x."""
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
    errors: tl.tensor,
    d_output: tl.tensor,
    d_v: tl.tensor,
    d_pairs: tl.tensor,
    d_diagonal: tl.tensor,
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
    """One program computes one tile's `d_q`, `d_k` and `d_forget` [C, D] and its `d_write` [C].

    It has three phases, which pass their results on through memory, since the registers can hold only one phase:

        1. The gradients of the pairs of tokens, into the scratch `d_pairs` [tiles, 2, C, C] and
           `d_diagonal` [tiles, C].
        2. The gradients of the normalized q and k, of g and of β, BD channels at a time.
        3. With gates only: back through the L2 norms and the forget gate. `d_gate` [tiles, 2, D] gets the tile's
           partial sums for the gradients of dt_bias and A_log.
    """
    WORK: tl.constexpr = states.dtype.element_ty
    tile = tl.program_id(0).to(tl.int64)
    row_chunk = tile // H
    head = tile % H
    token, valid = tokens_of(row_chunk, length)
    first = document_starts(firsts, row_chunk)[0]
    masks += row_chunk * MASKS * CHUNK * CHUNK
    i = tl.arange(0, CHUNK)
    origin = (token * H + head) * D
    v_origin = (token * H + head) * V
    errors += tile * VP * CHUNK
    scales += tile * 3 * CHUNK
    by_queries = d_pairs + tile * 2 * CHUNK * CHUNK
    by_keys = by_queries + CHUNK * CHUNK
    if A_log is not None:
        rate = tl.exp(tl.load(A_log + head).to(tl.float32))

    # Phase 1. A token's score with itself has no decay, so the diagonal is kept apart. Otherwise its rounding error
    # would swamp the small gradient of a strong decay.
    tl.store(
        d_diagonal + tile * CHUNK + i,
        _pair_gradients(d_output + v_origin, errors, by_queries, valid, first, H, V, VP, BV),
    )
    _pair_gradients(d_v + v_origin, errors, by_keys, valid, first, H, V, VP, BV)
    tl.debug_barrier()

    d_beta = tl.zeros([CHUNK], tl.float32)
    # Phase 2. Loop-invariant code motion is off: what it would hoist costs more in registers than it saves in time.
    for start in tl.range(0, DP, BD, disable_licm=True):
        d_query = tl.zeros([CHUNK, BD], tl.float32)
        d_key = tl.zeros([CHUNK, BD], tl.float32)
        d_written = tl.zeros([CHUNK, BD], tl.float32)
        d_decay = tl.zeros([BV, BD], tl.float32)
        for part in tl.range(0, VP, BV, num_stages=2):
            present = valid[:, None] & (part + tl.arange(0, BV) < V)[None, :]
            in_state = tile * VP * DP + (part * DP + start + block(BV, BD, DP))
            in_v = v_origin + (part + block(CHUNK, BV, H * V))
            state = tl.load(states + in_state)
            d_state = tl.load(d_states + in_state)
            error = tl.load(errors + part * CHUNK + block(BV, CHUNK, CHUNK))
            d_query = dot(tl.load(d_output + in_v, present, 0), state, d_query)
            d_key = dot(tl.load(d_v + in_v, present, 0), state, d_key)
            d_written = dot(tl.trans(error), d_state, d_written)
            d_decay += state.to(tl.float32) * d_state.to(tl.float32)

        channels = start + tl.arange(0, BD)
        inside = valid[:, None] & (channels < D)[None, :]
        at = origin + (start + block(CHUNK, BD, H * D))
        d_last = tl.sum(d_decay, 0) * tl.load(decay + tile * DP + channels)
        g = tl.load(forget + at, inside, 0).to(tl.float32)
        if A_log is not None:
            g = tl.where(inside, lower_bound * tl.sigmoid(gate_logits(g, dt_bias + head * D, rate, channels, D)), 0.0)
        g = prefer_fp16(g, WORK)
        q_scale, k_scale, beta = token_scales(scales)
        queries = tl.load(q + at, inside, 0) * q_scale[:, None]
        keys = tl.load(k + at, inside, 0) * k_scale[:, None]

        first, last = document_starts(firsts, row_chunk)
        diagonal = tl.load(d_diagonal + tile * CHUNK + i)[:, None]
        d_written *= decay_to_exit(g, masks, last)
        to_leaving = d_written * beta[:, None] * keys
        d_last += tl.sum(to_leaving, 0)
        entering = decay_from_entry(g, masks, first)
        d_query *= entering
        d_key *= -entering
        # The gradient of G: what a token reads, less what it writes. The leaving state counts as the last reader.
        d_sum = d_query * queries + d_key * keys - to_leaving + tl.where(i[:, None] == CHUNK - 1, d_last[None, :], 0.0)
        d_written += diagonal * queries
        d_beta += tl.sum(d_written * keys, 1)
        d_query += diagonal * beta[:, None] * keys
        d_key += d_written * beta[:, None]

        # A pair adds to d_sum at its reader and subtracts at its writer. Both use the same rounded operands, so that
        # the two cancel in the sum for every token up to the writer.
        for level in range(LEVELS):
            square = block(CHUNK, CHUNK, CHUNK)
            in_level = level_blocks(level)
            later, earlier = level_factors(g, masks, level)
            written = (earlier * beta[:, None] * keys).to(WORK)

            by_query = tl.load(by_queries + square, in_level, 0)
            query_operand = (queries * later).to(WORK)
            share = dot(by_query, written)
            d_query += share * later
            d_sum += share * query_operand
            column = dot(tl.trans(by_query), query_operand)

            by_key = tl.load(by_keys + square, in_level, 0)
            key_operand = (keys * -later).to(WORK)
            share = dot(by_key, written)
            d_key -= share * later
            d_sum += share * key_operand
            column = dot(tl.trans(by_key), key_operand, column)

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
    tl.store(d_write + token * H + head + i * H, d_beta, valid)

    # Phase 3.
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
            _l2_norm_backward(q + place, d_q + place, exists, tl.load(scales + rows), D**-0.5)
            _l2_norm_backward(k + place, d_k + place, exists, tl.load(scales + CHUNK + rows), 1.0)
            logits = gate_logits(tl.load(forget + place, exists, 0).to(tl.float32), dt_bias + head * D, rate, every, D)
            # σ′(x) = σ(−|x|)·(1 − σ(−|x|)). From σ(|x|), the second factor would round to zero.
            small = tl.sigmoid(-tl.abs(logits))
            d_logits = tl.load(d_forget + place, exists, 0) * (lower_bound * small * (1 - small))
            tl.store(d_forget + place, d_logits * rate, exists)
            d_bias += d_logits * rate
            d_rate += d_logits * logits
        tl.store(d_gate + tile * 2 * D + every, tl.sum(d_bias, 0), every < D)
        tl.store(d_gate + tile * 2 * D + D + every, tl.sum(d_rate, 0), every < D)
