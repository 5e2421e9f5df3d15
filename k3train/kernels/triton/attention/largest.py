"""Each head's largest attention score, for QK-Clip, from a library's kernel that reports only the log-sum-exp.

A query's largest score is at most its log-sum-exp, and at least that minus log(keys). So the log-sum-exps give a lower
bound on the head's largest score, and only the queries whose log-sum-exp exceeds that bound need their scores again.
The result is exact. The more a head's scores stand out, the fewer queries remain.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.triton.attention.tiles import (
    Tiling,
    head_start,
    load_split,
    mask_scores,
    split_descriptors,
    visible_keys,
)
from k3train.kernels.triton.matmuls import aligned, matmul

_TILING = Tiling(queries=128, keys=128, warps=8, stages=3)


def raise_peak(peak: Tensor, q: Tensor, k: Tensor, first_keys: Tensor, shift: int, log_sum_exp: Tensor) -> None:
    """Raises `peak` [H] in place to each head's largest score.

    `log_sum_exp` is [B, H, Tq], and the other arguments are those of `attention_forward`.
    """
    rows, length, heads, width = q.shape
    log_sum_exp = log_sum_exp.contiguous()
    bound = peak.clamp(min=log_sum_exp.amax((0, 2)) - math.log(k.shape[1]))
    tiling = _TILING.for_type(q)
    tiles = triton.cdiv(length, tiling.queries)
    peaks = log_sum_exp.new_empty(rows, heads, tiles)
    _largest_scores[tiles, heads, rows](
        *split_descriptors(aligned(q), tiling.queries),
        *split_descriptors(aligned(k), tiling.keys),
        log_sum_exp,
        bound,
        peaks,
        first_keys,
        length,
        k.shape[1],
        shift,
        SCALE=width**-0.5,
        **tiling.options,
    )
    peak.copy_(peaks.amax((0, 2)))


@triton.jit(do_not_specialize=["length", "key_count", "shift"])
def _largest_scores(
    q: tl.tensor_descriptor,
    q_rest: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    k_rest: tl.tensor_descriptor,
    log_sum_exp: tl.tensor,
    bounds: tl.tensor,
    peaks: tl.tensor,
    first_keys: tl.tensor,
    length: tl.tensor,
    key_count: tl.tensor,
    shift: tl.tensor,
    SCALE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program writes to `peaks` [B, H, tiles] the larger of its head's bound and its tile's largest score."""
    # The last queries see the most keys, so they start first.
    start = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES
    queries = start + tl.arange(0, QUERIES)
    peak = tl.load(bounds + tl.program_id(1))
    if tl.max(tl.load(log_sum_exp + head_start(length) + queries, queries < length, -float("inf"))) > peak:
        first, stop = visible_keys(first_keys, queries, length, key_count, shift)
        unmasked_first = tl.max(first)
        unmasked_stop = tl.min(stop)
        query, query_rest = load_split(q, q_rest, start)
        largest = tl.full([QUERIES], -float("inf"), tl.float32)
        for key_start in range(tl.min(first), tl.max(stop), KEYS):
            key, key_rest = load_split(k, k_rest, key_start)
            scores = matmul(query_rest, key_rest.T, matmul(query, key.T))
            if (key_start < unmasked_first) | (key_start + KEYS > unmasked_stop):
                scores = mask_scores(scores, key_start, first, stop)
            largest = tl.maximum(largest, tl.max(scores, 1))
        peak = tl.maximum(peak, tl.max(tl.where(queries < length, largest, -float("inf"))) * SCALE)
    tl.store(peaks + head_start(tl.num_programs(0)) + tl.program_id(0), peak)
