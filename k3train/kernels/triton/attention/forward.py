"""Attention's forward pass, with an online softmax over the keys that a tile of queries can see.

Query i sees the keys from first_keys[i], where its document starts, to i + shift. A head's channels are loaded in two
parts whose widths are powers of two, such as `q` and `q_rest`.
"""

from __future__ import annotations

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.launch_settings import Launch
from k3train.kernels.triton.attention.tiles import (
    LOG2_E,
    Tiling,
    descriptor,
    head_start,
    load,
    load_split,
    mask_scores,
    split_descriptors,
    store,
    visible_keys,
    zeros,
)
from k3train.kernels.triton.matmuls import aligned_empty, matmul

_TILING = Tiling(queries=128, keys=64, warps=8, stages=3)


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, first_keys: Tensor, shift: int, launch: Launch
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output [B, Tq, H, Dv], the log-sum-exp [B, H, Tq] and each head's largest score [H].

    `q` is [B, Tq, H, D], `k` is [B, Tk, H, D] and `v` is [B, Tk, H, Dv], all `aligned`. `first_keys` is [B, Tq].
    """
    rows, length, heads, width = q.shape
    tiling = replace(_TILING, **launch.get("forward", {})).for_type(q)
    tiles = triton.cdiv(length, tiling.queries)
    output = aligned_empty(q, v.shape[-1])
    log_sum_exp, peaks = (q.new_empty(rows, heads, size, dtype=torch.float32) for size in (length, tiles))
    _attend[tiles, heads, rows](
        *split_descriptors(q, tiling.queries),
        *split_descriptors(k, tiling.keys),
        descriptor(v, tiling.keys),
        descriptor(output, tiling.queries),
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
    """One program computes the output [QUERIES, Dv] of one tile of queries in one head, KEYS keys at a time.

    It also writes those queries' `log_sum_exp` [B, H, Tq], and the tile's largest score to `peaks` [B, H, tiles].
    """
    # The last queries see the most keys, so they start first.
    start = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES
    queries = start + tl.arange(0, QUERIES)
    first, stop = visible_keys(first_keys, queries, query_count, key_count, shift)
    # All queries of the tile see the keys in this range, so tiles of keys within it need no mask.
    unmasked_first = tl.max(first)
    unmasked_stop = tl.min(stop)
    query, query_rest = load_split(q, q_rest, start)
    # Scores are in base 2 until the end.
    largest = tl.full([QUERIES], -float("inf"), tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    accumulator = zeros(QUERIES, v)
    for key_start in range(tl.min(first), tl.max(stop), KEYS):
        key, key_rest = load_split(k, k_rest, key_start)
        scores = matmul(query_rest, key_rest.T, matmul(query, key.T))
        if (key_start < unmasked_first) | (key_start + KEYS > unmasked_stop):
            scores = mask_scores(scores, key_start, first, stop)
        new_largest = tl.maximum(largest, tl.max(scores, 1) * (SCALE * LOG2_E))
        base = tl.where(new_largest == -float("inf"), 0.0, new_largest)
        rescale = tl.exp2(largest - base)
        weights = tl.exp2(scores * (SCALE * LOG2_E) - base[:, None])
        largest = new_largest
        total = total * rescale + tl.sum(weights, 1)
        accumulator = matmul(weights, load(v, key_start, 0), accumulator * rescale[:, None])
    total = tl.where(total == 0, 1.0, total)
    store(output, start, 0, accumulator * (1 / total)[:, None])
    valid = queries < query_count
    tl.store(log_sum_exp + head_start(query_count) + queries, (largest + tl.log2(total)) / LOG2_E, valid)
    peak = tl.max(tl.where(valid, largest, -float("inf"))) / LOG2_E
    tl.store(peaks + head_start(tl.num_programs(0)) + tl.program_id(0), peak)
