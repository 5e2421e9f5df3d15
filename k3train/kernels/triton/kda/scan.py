"""The sequential KDA kernels, which carry the state or its gradient from chunk to chunk.

The grid is (B·H, blocks of BV value channels). The package's docstring explains the symbols.

Everything that depends on the state is held transposed, with the value channels as rows. It is then the left operand of
every matmul and stays in registers, while the right operands are prefetched.
"""

import triton
import triton.language as tl

from k3train.kernels.triton.kda.tiles import CHUNK, block, dot


@triton.jit
def _state_block(D: tl.constexpr, DP: tl.constexpr, V: tl.constexpr, BV: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the offsets [BV, DP] of this program's part of a state [B, H, D, Dv], and their mask."""
    values = tl.program_id(1) * BV + tl.arange(0, BV)[:, None]
    channels = tl.arange(0, DP)[None, :]
    return tl.program_id(0).to(tl.int64) * D * V + channels * V + values, (values < V) & (channels < D)


@triton.jit
def _locate_chunk(
    n: tl.tensor, length: int, H: tl.constexpr, V: tl.constexpr, BV: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the tile of this program's n-th chunk, and the offset and mask [C, BV] of its block of [B, T, H, Dv]."""
    row = (tl.program_id(0) // H).to(tl.int64)
    head = tl.program_id(0) % H
    start = tl.program_id(1) * BV
    inside = (tl.arange(0, CHUNK) < length - n * CHUNK)[:, None] & (start + tl.arange(0, BV) < V)[None, :]
    tile = (row * ((length + CHUNK - 1) // CHUNK) + n) * H + head
    return tile, ((row * length + n * CHUNK) * H + head) * V + start, inside


@triton.jit
def _load_term(terms: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Loads one tile's [C, WIDTH] of a term that `prepare_chunks` wrote."""
    return tl.load(terms + tile * CHUNK * WIDTH + block(CHUNK, WIDTH, WIDTH))


@triton.jit(do_not_specialize=["length"])
def scan_forward(
    q_entry: tl.tensor,
    k_entry: tl.tensor,
    k_exit: tl.tensor,
    scores: tl.tensor,
    inverse: tl.tensor,
    decay: tl.tensor,
    v: tl.tensor,
    initial: tl.tensor,
    output: tl.tensor,
    final: tl.tensor,
    states: tl.tensor,
    errors: tl.tensor,
    length: int,
    H: tl.constexpr,
    D: tl.constexpr,
    DP: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    """One program carries Sᵀ [BV, DP] of one row and head through all chunks, from `initial` or from zero.

    In the forward pass it writes `output` [B, T, H, Dv] and the `final` state [B, H, D, Dv]. For the backward pass
    those are None, and it writes each chunk's entering Sᵀ to `states` [tiles, VP, DP] and its Eᵀ to `errors` [tiles,
    VP, C].
    """
    WORK: tl.constexpr = scores.dtype.element_ty
    state = tl.zeros([BV, DP], tl.float32)
    if initial is not None:
        place, exists = _state_block(D, DP, V, BV)
        state = tl.load(initial + place, exists, 0).to(tl.float32)
    at = block(CHUNK, BV, H * V)
    for n in range((length + CHUNK - 1) // CHUNK):
        tile, origin, inside = _locate_chunk(n, length, H, V, BV)
        entering = state.to(WORK)
        values = tl.trans(tl.load(v + origin + at, inside, 0)).to(tl.float32)
        residual = dot(entering, tl.trans(_load_term(k_entry, tile, DP)), values)
        error = dot(residual.to(WORK), tl.trans(_load_term(inverse, tile, CHUNK))).to(WORK)
        if output is None:
            rows = tile * VP + tl.program_id(1) * BV
            tl.store(states + rows * DP + block(BV, DP, DP), entering)
            tl.store(errors + rows * CHUNK + block(BV, CHUNK, CHUNK), error)
        else:
            read = dot(entering, tl.trans(_load_term(q_entry, tile, DP)))
            read = dot(error, tl.trans(_load_term(scores, tile, CHUNK)), read)
            tl.store(output + origin + at, tl.trans(read.to(output.dtype.element_ty)), inside)
        state *= tl.load(decay + tile * DP + tl.arange(0, DP))[None, :]
        state = dot(error, _load_term(k_exit, tile, DP), state)
    if final is not None:
        place, exists = _state_block(D, DP, V, BV)
        tl.store(final + place, state, exists)


@triton.jit(do_not_specialize=["length"])
def scan_backward(
    q_entry: tl.tensor,
    k_entry: tl.tensor,
    k_exit: tl.tensor,
    scores: tl.tensor,
    inverse: tl.tensor,
    decay: tl.tensor,
    d_output: tl.tensor,
    d_final: tl.tensor,
    d_v: tl.tensor,
    d_initial: tl.tensor,
    d_states: tl.tensor,
    length: int,
    H: tl.constexpr,
    D: tl.constexpr,
    DP: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    """One program carries dSᵀ [BV, DP] of one row and head from `d_final` back through all chunks.

        dV = Mᵀ·(Pᵀ·dO + Kᵉ·dS);      dS ← Diag(e^G_last)·dS + Q⁺ᵀ·dO − K⁺ᵀ·dV

    It writes `d_v` [B, T, H, Dv], the gradient of each chunk's leaving state to `d_states` [tiles, VP, DP], and
    `d_initial` [B, H, D, Dv] unless that is None.
    """
    WORK: tl.constexpr = scores.dtype.element_ty
    place, exists = _state_block(D, DP, V, BV)
    d_state = tl.load(d_final + place, exists, 0)
    at = block(CHUNK, BV, H * V)
    chunks = (length + CHUNK - 1) // CHUNK
    for done in range(chunks):
        tile, origin, inside = _locate_chunk(chunks - 1 - done, length, H, V, BV)
        leaving = d_state.to(WORK)
        tl.store(d_states + (tile * VP + tl.program_id(1) * BV) * DP + block(BV, DP, DP), leaving)
        d_read = tl.trans(tl.load(d_output + origin + at, inside, 0))
        d_error = dot(d_read, _load_term(scores, tile, CHUNK))
        d_error = dot(leaving, tl.trans(_load_term(k_exit, tile, DP)), d_error)
        d_values = dot(d_error.to(WORK), _load_term(inverse, tile, CHUNK)).to(WORK)
        tl.store(d_v + origin + at, tl.trans(d_values), inside)
        d_state *= tl.load(decay + tile * DP + tl.arange(0, DP))[None, :]
        d_state = dot(d_values, _load_term(k_entry, tile, DP), d_state)
        d_state = dot(d_read, _load_term(q_entry, tile, DP), d_state)
    if d_initial is not None:
        place, exists = _state_block(D, DP, V, BV)
        tl.store(d_initial + place, d_state, exists)
