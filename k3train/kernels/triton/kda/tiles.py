"""What the kernels share: a chunk's place in memory, its gates, and its decays as products on the matrix units.

A tile is one head's chunk of 64 tokens. Tiles are numbered by row, then chunk, then head.

The decay from token j to token i is split at a reference point into a factor for each, and e^320 fits no float.
So the pairs of a chunk fall into three levels, each with reference points of its own:

    0: both lie in one run of 16 tokens, whose start is the reference. The bound on g keeps the factors in range.
    1, 2: they lie in the two halves of a run of 32 or 64, whose middle is the reference. No factor exceeds 1.

Every exponent is a sum of g between tokens of one document, never a difference of sums. So nothing cancels, and a
token's output does not depend on later tokens or on other documents even in its rounding.
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(64)
LEVELS = tl.constexpr(3)
# After one for each level, a chunk has masks that sum from the start, to the end, and to the document's end.
MASKS = tl.constexpr(6)
_RUN = tl.constexpr(16)
# Moves the factors of level 0 from [e^−80, e^80] to [e^−40, e^40], far from both ends of the floats' range.
_CENTRE = tl.constexpr(40.0)
_LOG2_E = tl.constexpr(1.4426950408889634)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    # The interpreter cannot multiply bfloat16.
    if _INTERPRETED or a.dtype == tl.float32:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def fine(x: tl.tensor, WORK: tl.constexpr) -> tl.tensor:
    """An operand of modest size. float16 has three more bits than bfloat16, at the same speed."""
    if tl.bfloat16 == WORK:
        x = x.to(tl.float16)
    return x


@triton.jit
def tokens_of(row_chunk: tl.tensor, length: int) -> tuple[tl.tensor, tl.tensor]:
    """The chunk's first token among the B·T, and which of its tokens exist."""
    chunks = (length + CHUNK - 1) // CHUNK
    start = row_chunk % chunks * CHUNK
    return row_chunk // chunks * length + start, tl.arange(0, CHUNK) < length - start


@triton.jit
def block(ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def document_starts(firsts: tl.tensor, row_chunk: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where in the chunk each token's document starts, and where the last one does; −1 if before the chunk."""
    firsts += row_chunk * CHUNK
    return tl.load(firsts + tl.arange(0, CHUNK)), tl.load(firsts + CHUNK - 1)


@triton.jit
def token_scales(scales: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From a tile's [3, C]: the factors that normalise q and k, and β."""
    i = tl.arange(0, CHUNK)
    return tl.load(scales + i), tl.load(scales + CHUNK + i), tl.load(scales + 2 * CHUNK + i)


@triton.jit
def gate_logits(
    forget: tl.tensor, dt_bias: tl.tensor, rate: tl.tensor, channels: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    return rate * (forget + tl.load(dt_bias + channels, channels < D, 0).to(tl.float32)[None, :])


@triton.jit
def _span(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """[C, C]: whether low[i] ≤ j < high[i]."""
    j = tl.arange(0, CHUNK)[None, :]
    return (low[:, None] <= j) & (j < high[:, None])


@triton.jit
def _mask(masks: tl.tensor, which: tl.tensor) -> tl.tensor:
    return tl.load(masks + which * CHUNK * CHUNK + block(CHUNK, CHUNK, CHUNK))


@triton.jit
def from_entry(g: tl.tensor, masks: tl.tensor, first: tl.tensor) -> tl.tensor:
    """The decay from the entering state to each token; 0 once a document has started."""
    return tl.where(first[:, None] < 0, tl.exp2(dot(_mask(masks, LEVELS), g) * _LOG2_E), 0.0)


@triton.jit
def to_exit(g: tl.tensor, masks: tl.tensor, last: tl.tensor) -> tl.tensor:
    """The decay from each token to the leaving state; 0 before the last document."""
    return tl.where(tl.arange(0, CHUNK)[:, None] >= last, tl.exp2(dot(_mask(masks, LEVELS + 1), g) * _LOG2_E), 0.0)


@triton.jit
def sum_to_the_end(x: tl.tensor, masks: tl.tensor, WORK: tl.constexpr) -> tl.tensor:
    """From each token to its document's last in the chunk. The terms cancel, so their rounding is summed as well."""
    ones = _mask(masks, LEVELS + 2).to(WORK)
    rounded = x.to(WORK)
    total = dot(ones, rounded)
    if tl.bfloat16 == WORK:
        total = dot(ones, (x - rounded).to(WORK), total)
    return total


@triton.jit
def level_factors(g: tl.tensor, masks: tl.tensor, level: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For the level's pairs, the decay from j to i is later[i]·earlier[j]."""
    exponent = dot(_mask(masks, level), g) * _LOG2_E
    exponent += tl.where(level == 0, _CENTRE * _LOG2_E, 0.0)
    return tl.exp2(exponent), tl.exp2(exponent * tl.where(level == 0, -1.0, 1.0))


@triton.jit
def level_pairs(first: tl.tensor, level: tl.tensor) -> tl.tensor:
    """[C, C]: the level's pairs j < i within one document."""
    i = tl.arange(0, CHUNK)
    run = _RUN << level
    return _span(tl.maximum(i & -run, first), tl.where(level == 0, i, i & -(run // 2)))


@triton.jit(do_not_specialize=["length"])
def describe_chunks(offsets: tl.tensor, firsts: tl.tensor, masks: tl.tensor, length: int) -> None:
    """What all heads share. A level's mask marks the tokens between each token and its reference."""
    row_chunk = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, CHUNK)
    first = tl.full([CHUNK], -1, tl.int32)
    if offsets is not None:
        token, real = tokens_of(row_chunk, length)
        starts = tl.load(offsets + token + i, real, 1) == 0
        first = tl.max(tl.where(starts[None, :] & (i[None, :] <= i[:, None]), i[None, :], -1), 1)
    tl.store(firsts + row_chunk * CHUNK + i, first)
    masks += row_chunk * MASKS * CHUNK * CHUNK + block(CHUNK, CHUNK, CHUNK)
    for level in range(LEVELS):
        run = _RUN << level
        reference = tl.where(level == 0, tl.maximum(i & -run, first), (i & -run) + run // 2)
        between = _span(tl.minimum(reference, i + 1), tl.maximum(reference, i + 1))
        tl.store(masks + level * CHUNK * CHUNK, tl.where(between, 1.0, 0.0))
    tl.store(masks + LEVELS * CHUNK * CHUNK, tl.where(i[None, :] <= i[:, None], 1.0, 0.0))
    tl.store(masks + (LEVELS + 1) * CHUNK * CHUNK, tl.where(i[None, :] > i[:, None], 1.0, 0.0))
    tl.store(masks + (LEVELS + 2) * CHUNK * CHUNK, tl.where(tl.trans(_span(first, i + 1)), 1.0, 0.0))
