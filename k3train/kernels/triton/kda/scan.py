"""The sequential KDA kernels, which carry the state or its gradient from chunk to chunk.

The grid is (spans·H, blocks of BV value channels). `spans` is the table of `spans.Spans`, or None if each row is one
span. The package's docstring explains the symbols.

Everything that depends on the state is held transposed, with the value channels as rows. It is then the left operand of
every matmul and stays in registers, while the right operands are prefetched.
"""

import triton
import triton.language as tl

from k3train.kernels.triton.kda.tiles import CHUNK, block, dot


@triton.jit
def _span(spans: tl.tensor, chunks: tl.tensor, H: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's row, its first chunk, and one past its last. A row has `chunks`."""
    row = (tl.program_id(0) // H).to(tl.int64)
    first = tl.zeros_like(chunks)
    stop = chunks
    if spans is not None:
        first = tl.load(spans + 3 * row + 1)
        stop = tl.load(spans + 3 * row + 2)
        row = tl.load(spans + 3 * row).to(tl.int64)
    return row, first, stop


@triton.jit
def _equal(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Compares two scalars, as a mask [1, 1]. The interpreter cannot broadcast a scalar comparison into a mask."""
    return tl.full([1, 1], a, tl.int32) == tl.full([1, 1], b, tl.int32)


@triton.jit
def _state_block(
    row: tl.tensor, H: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, V: tl.constexpr, BV: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the offsets [BV, DP] of this program's part of a state [B, H, D, Dv], and their mask."""
    values = tl.program_id(1) * BV + tl.arange(0, BV)[:, None]
    channels = tl.arange(0, DP)[None, :]
    return (row * H + tl.program_id(0) % H) * D * V + channels * V + values, (values < V) & (channels < D)


@triton.jit
def _locate_chunk(
    row: tl.tensor, n: tl.tensor, length: int, H: tl.constexpr, V: tl.constexpr, BV: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the tile of the row's n-th chunk, and the offset and mask [C, BV] of its block of [B, T, H, Dv]."""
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
    spans: tl.tensor,
    length: int,
    H: tl.constexpr,
    D: tl.constexpr,
    DP: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    """One program carries Sᵀ [BV, DP] of one span and head through its chunks, from `initial` or from zero.

    In the forward pass it writes `output` [B, T, H, Dv] and the `final` state [B, H, D, Dv]. For the backward pass
    those are None, and it writes each chunk's entering Sᵀ to `states` [tiles, VP, DP] and its Eᵀ to `errors` [tiles,
    VP, C].
    """
    WORK: tl.constexpr = scores.dtype.element_ty
    chunks = (length + CHUNK - 1) // CHUNK
    row, first, stop = _span(spans, chunks, H)
    state = tl.zeros([BV, DP], tl.float32)
    if initial is not None:
        place, exists = _state_block(row, H, D, DP, V, BV)
        state = tl.load(initial + place, exists & _equal(first, 0), 0).to(tl.float32)
    at = block(CHUNK, BV, H * V)
    for n in range(first, stop):
        tile, origin, inside = _locate_chunk(row, n, length, H, V, BV)
        writes = ~_equal(n, first) | _equal(first, 0)  # Otherwise the span before does.
        entering = state.to(WORK)
        values = tl.trans(tl.load(v + origin + at, inside, 0)).to(tl.float32)
        residual = dot(entering, tl.trans(_load_term(k_entry, tile, DP)), values)
        error = dot(residual.to(WORK), tl.trans(_load_term(inverse, tile, CHUNK))).to(WORK)
        if output is None:
            rows = tile * VP + tl.program_id(1) * BV
            tl.store(states + rows * DP + block(BV, DP, DP), entering, writes)
            tl.store(errors + rows * CHUNK + block(BV, CHUNK, CHUNK), error, writes)
        else:
            read = dot(entering, tl.trans(_load_term(q_entry, tile, DP)))
            read = dot(error, tl.trans(_load_term(scores, tile, CHUNK)), read)
            tl.store(output + origin + at, tl.trans(read.to(output.dtype.element_ty)), inside & writes)
        state *= tl.load(decay + tile * DP + tl.arange(0, DP))[None, :]
        state = dot(error, _load_term(k_exit, tile, DP), state)
    if final is not None:
        place, exists = _state_block(row, H, D, DP, V, BV)
        tl.store(final + place, state, exists & _equal(stop, chunks))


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
    spans: tl.tensor,
    length: int,
    H: tl.constexpr,
    D: tl.constexpr,
    DP: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    """One program carries dSᵀ [BV, DP] of one span and head back through its chunks, from `d_final` or from zero.

        dV = Mᵀ·(Pᵀ·dO + Kᵉ·dS);      dS ← Diag(e^G_last)·dS + Q⁺ᵀ·dO − K⁺ᵀ·dV

    It writes `d_v` [B, T, H, Dv], the gradient of each chunk's leaving state to `d_states` [tiles, VP, DP], and
    `d_initial` [B, H, D, Dv] unless that is None.
    """
    WORK: tl.constexpr = scores.dtype.element_ty
    chunks = (length + CHUNK - 1) // CHUNK
    row, first, stop = _span(spans, chunks, H)
    place, exists = _state_block(row, H, D, DP, V, BV)
    d_state = tl.load(d_final + place, exists & _equal(stop, chunks), 0)
    at = block(CHUNK, BV, H * V)
    for done in range(stop - first):
        tile, origin, inside = _locate_chunk(row, stop - 1 - done, length, H, V, BV)
        writes = ~_equal(done, 0) | _equal(stop, chunks)  # Otherwise the span after does.
        leaving = d_state.to(WORK)
        tl.store(d_states + (tile * VP + tl.program_id(1) * BV) * DP + block(BV, DP, DP), leaving, writes)
        d_read = tl.trans(tl.load(d_output + origin + at, inside, 0))
        d_error = dot(d_read, _load_term(scores, tile, CHUNK))
        d_error = dot(leaving, tl.trans(_load_term(k_exit, tile, DP)), d_error)
        d_values = dot(d_error.to(WORK), _load_term(inverse, tile, CHUNK)).to(WORK)
        tl.store(d_v + origin + at, tl.trans(d_values), inside & writes)
        d_state *= tl.load(decay + tile * DP + tl.arange(0, DP))[None, :]
        d_state = dot(d_values, _load_term(k_entry, tile, DP), d_state)
        d_state = dot(d_read, _load_term(q_entry, tile, DP), d_state)
    if d_initial is not None:
        place, exists = _state_block(row, H, D, DP, V, BV)
        tl.store(d_initial + place, d_state, exists & _equal(first, 0))
