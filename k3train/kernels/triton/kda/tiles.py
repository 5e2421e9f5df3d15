"""What the KDA kernels share: a chunk's place in memory, its gates, and its decays.

Tiles are numbered by row, then chunk, then head, and `row_chunk` numbers the chunks of all rows. Sums of g over tokens
are computed on the tensor cores, as matmuls with masks [C, C] of zeros and ones.

To compute all pairs of tokens in one matmul, the decay from token j to a later token i must be split at a reference
point into a factor for i and a factor for j. One reference for a whole chunk would need factors up to e^320, which
overflows. So the pairs fall into three *levels*, each with reference points of its own:

    0: both lie in one run of 16 tokens, whose start is the reference. The bound on g keeps the factors in range.
    1, 2: they lie in the two halves of a run of 32 or 64, whose middle is the reference. No factor exceeds 1.

Every exponent is a sum of g between tokens of one document, never a difference of sums. So nothing cancels, and a
token's output does not depend on later tokens or on other documents, even in its rounding.
"""

import triton
import triton.language as tl

from k3train.kernels.kda_constants import DECAY_RUN, MAX_EXPONENT

CHUNK = tl.constexpr(64)
LEVELS = tl.constexpr(3)
# A chunk has one mask for each level, and three more. For each token, those select the tokens from the chunk's start up
# to it, those after it, and those from it to the end of its document.
MASKS = tl.constexpr(6)
_RUN = tl.constexpr(DECAY_RUN)
# Moves the factors of level 0 from [e^−80, e^80] to [e^−40, e^40], far from both ends of the floats' range.
_CENTRE = tl.constexpr(MAX_EXPONENT / 2)
_LOG2_E = tl.constexpr(1.4426950408889634)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """Returns `total` + `a`·`b` in float32. Float32 operands are multiplied in full precision, not in TF32."""
    # The interpreter cannot multiply bfloat16.
    if _INTERPRETED or a.dtype == tl.float32:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def prefer_fp16(x: tl.tensor, WORK: tl.constexpr) -> tl.tensor:
    """Casts `x` to float16 if WORK is bfloat16. It is for matmul operands that are known to fit float16's range.

    float16 has three more bits of precision than bfloat16, at the same speed.
    """
    if tl.bfloat16 == WORK:
        x = x.to(tl.float16)
    return x


@triton.jit
def tokens_of(row_chunk: tl.tensor, length: int) -> tuple[tl.tensor, tl.tensor]:
    """Returns the index of the chunk's first token among all B·T, and a mask [C] of its tokens that exist."""
    chunks = (length + CHUNK - 1) // CHUNK
    start = row_chunk % chunks * CHUNK
    return row_chunk // chunks * length + start, tl.arange(0, CHUNK) < length - start


@triton.jit
def block(ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Returns the offsets [ROWS, COLUMNS] of a block of a matrix whose rows are STRIDE apart."""
    return tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def document_starts(firsts: tl.tensor, row_chunk: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns where in the chunk each token's document starts [C], and where the last token's does.

    A document that starts before the chunk has −1.
    """
    firsts += row_chunk * CHUNK
    return tl.load(firsts + tl.arange(0, CHUNK)), tl.load(firsts + CHUNK - 1)


@triton.jit
def token_scales(scales: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Loads a tile's `scales` [3, C]: for each token, the factor that normalizes q, the one for k, and β."""
    i = tl.arange(0, CHUNK)
    return tl.load(scales + i), tl.load(scales + CHUNK + i), tl.load(scales + 2 * CHUNK + i)


@triton.jit
def gate_logits(
    forget: tl.tensor, dt_bias: tl.tensor, rate: tl.tensor, channels: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """Returns rate·(forget + dt_bias) for a block of `channels`, where `rate` is e^A_log."""
    return rate * (forget + tl.load(dt_bias + channels, channels < D, 0).to(tl.float32)[None, :])


@triton.jit
def _span(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Returns a mask [C, C] that is true where low[i] ≤ j < high[i]."""
    j = tl.arange(0, CHUNK)[None, :]
    return (low[:, None] <= j) & (j < high[:, None])


@triton.jit
def _load_mask(masks: tl.tensor, which: tl.tensor) -> tl.tensor:
    return tl.load(masks + which * CHUNK * CHUNK + block(CHUNK, CHUNK, CHUNK))


@triton.jit
def decay_from_entry(g: tl.tensor, masks: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Returns the decay from the entering state to each token, e^G. It is 0 once a document has started."""
    return tl.where(first[:, None] < 0, tl.exp2(dot(_load_mask(masks, LEVELS), g) * _LOG2_E), 0.0)


@triton.jit
def decay_to_exit(g: tl.tensor, masks: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Returns the decay from each token to the leaving state, e^(G_last − G). It is 0 before the last document."""
    return tl.where(tl.arange(0, CHUNK)[:, None] >= last, tl.exp2(dot(_load_mask(masks, LEVELS + 1), g) * _LOG2_E), 0.0)


@triton.jit
def sum_to_the_end(x: tl.tensor, masks: tl.tensor, WORK: tl.constexpr) -> tl.tensor:
    """Sums `x` [C, channels] from each token to the last token of its document within the chunk.

    The terms largely cancel, so in bfloat16 a second matmul adds what rounding them lost.
    """
    ones = _load_mask(masks, LEVELS + 2).to(WORK)
    rounded = x.to(WORK)
    total = dot(ones, rounded)
    if tl.bfloat16 == WORK:
        total = dot(ones, (x - rounded).to(WORK), total)
    return total


@triton.jit
def level_factors(g: tl.tensor, masks: tl.tensor, level: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns two factors [C, channels]. For the level's pairs, the decay from j to i is later[i]·earlier[j]."""
    exponent = dot(_load_mask(masks, level), g) * _LOG2_E
    exponent += tl.where(level == 0, _CENTRE * _LOG2_E, 0.0)
    return tl.exp2(exponent), tl.exp2(exponent * tl.where(level == 0, -1.0, 1.0))


@triton.jit
def level_pairs(first: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Returns a mask [C, C] of the level's pairs j < i that lie within one document."""
    i = tl.arange(0, CHUNK)
    run = _RUN << level
    # `i & -run` is the start of i's run. Above level 0, j ends at the start of i's half of that run.
    return _span(tl.maximum(i & -run, first), tl.where(level == 0, i, i & -(run // 2)))


@triton.jit
def all_pairs(first: tl.tensor) -> tl.tensor:
    """Returns a mask [C, C] of the pairs j < i of all levels that lie within one document."""
    return _span(first, tl.arange(0, CHUNK))


@triton.jit
def level_blocks(level: tl.tensor) -> tl.tensor:
    """Returns a mask [C, C] that selects the level's pairs from `all_pairs`, in whole blocks that load as vectors."""
    runs = tl.arange(0, CHUNK) // _RUN
    # The XOR of two runs' numbers is 0 at level 0, 1 at level 1, and 2 or 3 at level 2.
    return (tl.minimum(runs[:, None] ^ runs[None, :], 2) == level) & (runs[None, :] <= runs[:, None])


@triton.jit(do_not_specialize=["length"])
def describe_chunks(offsets: tl.tensor, firsts: tl.tensor, masks: tl.tensor, length: int) -> None:
    """One program writes one chunk's document starts and masks, which all heads share.

    `offsets` is [B, T] or None, `firsts` is [chunks, C] (see `document_starts`), and `masks` is [chunks, MASKS, C, C].
    Row i of a level's mask selects the tokens between token i and its reference point.
    """
    row_chunk = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, CHUNK)
    first = tl.full([CHUNK], -1, tl.int32)
    if offsets is not None:
        token, valid = tokens_of(row_chunk, length)
        starts = tl.load(offsets + token + i, valid, 1) == 0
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
