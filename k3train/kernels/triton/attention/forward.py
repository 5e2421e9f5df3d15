"""The output, the log-sum-exp and the largest score, in one pass over the keys that a tile of queries can see."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.triton.attention.tiles import (
    LOG2_E,
    Tiling,
    aligned_empty,
    halves,
    head_start,
    hide,
    load,
    load_halves,
    product,
    store,
    visible_keys,
    whole,
    zeros,
)

_TILING = Tiling(queries=128, keys=64, warps=8, stages=3)


def attend(q: Tensor, k: Tensor, v: Tensor, first_keys: Tensor, shift: int) -> tuple[Tensor, Tensor, Tensor]:
    """The output [B, Tq, H, Dv], the log-sum-exp [B, H, Tq] and each head's largest score [H]."""
    rows, length, heads, width = q.shape
    tiling = _TILING.for_type(q)
    tiles = triton.cdiv(length, tiling.queries)
    output = aligned_empty(q, v.shape[-1])
    log_sum_exp, peaks = (q.new_empty(rows, heads, size, dtype=torch.float32) for size in (length, tiles))
    _attend[tiles, heads, rows](
        *halves(q, tiling.queries),
        *halves(k, tiling.keys),
        whole(v, tiling.keys),
        whole(output, tiling.queries),
        log_sum_exp,
        peaks,
        first_keys,
        length,
        k.shape[1],
        shift,
        SCALE=width**-0.5,
        **tiling.options,
    )
    return output, log_sum_exp, peaks.amax((0, 2))


@triton.jit(do_not_specialize=["query_count", "key_count", "shift"])
def _attend(
    q: tl.tensor_descriptor,
    q_rest: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    k_rest: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    output: tl.tensor_descriptor,
    log_sum_exp: tl.tensor,
    peaks: tl.tensor,
    first_keys: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    shift: tl.tensor,
    SCALE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    # The last queries see the most keys, so they start first.
    start = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES
    queries = start + tl.arange(0, QUERIES)
    first, stop = visible_keys(first_keys, queries, query_count, key_count, shift)
    shared_first = tl.max(first)
    shared_stop = tl.min(stop)
    query, query_rest = load_halves(q, q_rest, start)
    # Scores are in base 2 until the end.
    largest = tl.full([QUERIES], -float("inf"), tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = zeros(QUERIES, v)
    for key_start in range(tl.min(first), tl.max(stop), KEYS):
        key, key_rest = load_halves(k, k_rest, key_start)
        scores = product(query_rest, key_rest.T, product(query, key.T))
        if (key_start < shared_first) | (key_start + KEYS > shared_stop):
            scores = hide(scores, key_start, first, stop)
        new_largest = tl.maximum(largest, tl.max(scores, 1) * (SCALE * LOG2_E))
        base = tl.where(new_largest == -float("inf"), 0.0, new_largest)
        shrink = tl.exp2(largest - base)
        weights = tl.exp2(scores * (SCALE * LOG2_E) - base[:, None])
        largest = new_largest
        total = total * shrink + tl.sum(weights, 1)
        mixed = product(weights, load(v, key_start, 0), mixed * shrink[:, None])
    total = tl.where(total == 0, 1.0, total)
    store(output, start, 0, mixed * (1 / total)[:, None])
    real = queries < query_count
    tl.store(log_sum_exp + head_start(query_count) + queries, (largest + tl.log2(total)) / LOG2_E, real)
    peak = tl.max(tl.where(real, largest, -float("inf"))) / LOG2_E
    tl.store(peaks + head_start(tl.num_programs(0)) + tl.program_id(0), peak)
