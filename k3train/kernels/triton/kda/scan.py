"""The part that runs chunk after chunk, for one head and a block of value channels.

Everything that depends on the state is held transposed, with the value channels as rows. It is then the left operand
of every product and stays in registers, while the right operands are fetched ahead.
"""

import triton
import triton.language as tl

from k3train.kernels.triton.kda.tiles import CHUNK, block, dot


@triton.jit
def _state_block(D: tl.constexpr, DP: tl.constexpr, V: tl.constexpr, BV: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's part of a [B, H, D, Dv] state, as [BV, DP] offsets and their mask."""
    values = tl.program_id(1) * BV + tl.arange(0, BV)[:, None]
    channels = tl.arange(0, DP)[None, :]
    return tl.program_id(0).to(tl.int64) * D * V + channels * V + values, (values < V) & (channels < D)


@triton.jit
def _chunk(
    n: tl.tensor, length: int, H: tl.constexpr, V: tl.constexpr, BV: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile of this program's n-th chunk, where its block of a [B, T, H, Dv] tensor begins, and the block's mask."""
    row = (tl.program_id(0) // H).to(tl.int64)
    head = tl.program_id(0) % H
    start = tl.program_id(1) * BV
    inside = (tl.arange(0, CHUNK) < length - n * CHUNK)[:, None] & (start + tl.arange(0, BV) < V)[None, :]
    tile = (row * ((length + CHUNK - 1) // CHUNK) + n) * H + head
    return tile, ((row * length + n * CHUNK) * H + head) * V + start, inside


@triton.jit
def _term(terms: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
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
    surprises: tl.tensor,
    length: int,
    H: tl.constexpr,
    D: tl.constexpr,
    DP: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    """Gives either `output` and `final`, or for the backward pass each chunk's entering state and its E."""
    WORK: tl.constexpr = scores.dtype.element_ty
    state = tl.zeros([BV, DP], tl.float32)
    if initial is not None:
        place, exists = _state_block(D, DP, V, BV)
        state = tl.load(initial + place, exists, 0).to(tl.float32)
    at = block(CHUNK, BV, H * V)
    for n in range((length + CHUNK - 1) // CHUNK):
        tile, origin, inside = _chunk(n, length, H, V, BV)
        entering = state.to(WORK)
        values = tl.trans(tl.load(v + origin + at, inside, 0)).to(tl.float32)
        residual = dot(entering, tl.trans(_term(k_entry, tile, DP)), values)
        surprise = dot(residual.to(WORK), tl.trans(_term(inverse, tile, CHUNK))).to(WORK)
        if output is None:
            rows = tile * VP + tl.program_id(1) * BV
            tl.store(states + rows * DP + block(BV, DP, DP), entering)
            tl.store(surprises + rows * CHUNK + block(BV, CHUNK, CHUNK), surprise)
        else:
            read = dot(entering, tl.trans(_term(q_entry, tile, DP)))
            read = dot(surprise, tl.trans(_term(scores, tile, CHUNK)), read)
            tl.store(output + origin + at, tl.trans(read.to(output.dtype.element_ty)), inside)
        state *= tl.load(decay + tile * DP + tl.arange(0, DP))[None, :]
        state = dot(surprise, _term(k_exit, tile, DP), state)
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
    """dV = Mᵀ·(Pᵀ·dO + Kᵉ·dS);  dS ← Diag(e^G_last)·dS + Q⁺ᵀ·dO − K⁺ᵀ·dV.  `d_states` gets dS as it leaves a chunk."""
    WORK: tl.constexpr = scores.dtype.element_ty
    place, exists = _state_block(D, DP, V, BV)
    d_state = tl.load(d_final + place, exists, 0)
    at = block(CHUNK, BV, H * V)
    chunks = (length + CHUNK - 1) // CHUNK
    for done in range(chunks):
        tile, origin, inside = _chunk(chunks - 1 - done, length, H, V, BV)
        leaving = d_state.to(WORK)
        tl.store(d_states + (tile * VP + tl.program_id(1) * BV) * DP + block(BV, DP, DP), leaving)
        d_read = tl.trans(tl.load(d_output + origin + at, inside, 0))
        d_surprise = dot(d_read, _term(scores, tile, CHUNK))
        d_surprise = dot(leaving, tl.trans(_term(k_exit, tile, DP)), d_surprise)
        d_values = dot(d_surprise.to(WORK), _term(inverse, tile, CHUNK)).to(WORK)
        tl.store(d_v + origin + at, tl.trans(d_values), inside)
        d_state *= tl.load(decay + tile * DP + tl.arange(0, DP))[None, :]
        d_state = dot(d_values, _term(k_entry, tile, DP), d_state)
        d_state = dot(d_read, _term(q_entry, tile, DP), d_state)
    if d_initial is not None:
        place, exists = _state_block(D, DP, V, BV)
        tl.store(d_initial + place, d_state, exists)
