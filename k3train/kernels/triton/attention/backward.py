"""Attention's backward pass. One kernel computes dQ and another dK and dV, so that no sum needs an atomic.

Both recompute the scaled scores S = Q·Kᵀ/√D. With O the output, P = exp(S − log_sum_exp) the softmax, and delta = Σ
dO·O over each query's channels:

    dS = P·(dO Vᵀ − delta);    dQ = dS K/√D;    dK = dSᵀ Q/√D;    dV = Pᵀ dO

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

_QUERY_TILING = Tiling(queries=128, keys=64, warps=8, stages=3)
# At K3's widths, dK and dV take 160 of a thread's 255 registers.
_KEY_TILING = Tiling(queries=32, keys=128, warps=8, stages=3)
_DELTA_TOKENS = 64


def compute_delta(output: Tensor, d_output: Tensor) -> Tensor:
    """Returns Σ d_output·output over the channels, as [B, H, T] in float32."""
    rows, length, heads, _ = output.shape
    delta = output.new_empty(rows, heads, length, dtype=torch.float32)
    _delta[triton.cdiv(length, _DELTA_TOKENS), heads, rows](
        descriptor(output, _DELTA_TOKENS), descriptor(d_output, _DELTA_TOKENS), delta, length, TOKENS=_DELTA_TOKENS
    )
    return delta


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first_keys: Tensor,
    shift: int,
    d_output: Tensor,
    log_sum_exp: Tensor,
    delta: Tensor,
    launch: Launch,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `q`, `k` and `v`. `log_sum_exp` and `delta` are [B, H, Tq]; see `attention_forward`."""
    rows, query_count, heads, width = q.shape
    key_count = k.shape[1]
    d_q, d_k, d_v = (aligned_empty(x, x.shape[-1]) for x in (q, k, v))

    def inputs(tiling: Tiling) -> tuple[object, ...]:
        by_query = *split_descriptors(q, tiling.queries), descriptor(d_output, tiling.queries), log_sum_exp, delta
        return *by_query, *split_descriptors(k, tiling.keys), descriptor(v, tiling.keys), query_count, key_count, shift

    tiling = replace(_QUERY_TILING, **launch.get("queries", {})).for_type(q)
    _query_gradient[triton.cdiv(query_count, tiling.queries), heads, rows](
        *inputs(tiling), first_keys, *split_descriptors(d_q, tiling.queries), SCALE=width**-0.5, **tiling.options
    )
    # [B, Tk]: one past the last query that sees each key, which is the first query whose document starts after it.
    keys = torch.arange(key_count, dtype=torch.int32, device=q.device).repeat(rows, 1)
    query_stops = torch.searchsorted(first_keys, keys, right=True, out_int32=True)
    tiling = replace(_KEY_TILING, **launch.get("keys", {})).for_type(q)
    _key_gradients[triton.cdiv(key_count, tiling.keys), heads, rows](
        *inputs(tiling),
        query_stops,
        *split_descriptors(d_k, tiling.keys),
        descriptor(d_v, tiling.keys),
        SCALE=width**-0.5,
        **tiling.options,
    )
    return d_q, d_k, d_v


@triton.jit(do_not_specialize=["length"])
def _delta(
    output: tl.tensor_descriptor,
    d_output: tl.tensor_descriptor,
    delta: tl.tensor,
    length: tl.tensor,
    TOKENS: tl.constexpr,
) -> None:
    """One program computes `delta` [B, H, length] for TOKENS tokens of one head."""
    start = tl.program_id(0) * TOKENS
    tokens = start + tl.arange(0, TOKENS)
    terms = load(output, start, 0).to(tl.float32) * load(d_output, start, 0).to(tl.float32)
    tl.store(delta + head_start(length) + tokens, tl.sum(terms, 1), tokens < length)


@triton.jit(do_not_specialize=["query_count", "key_count", "shift"])
def _query_gradient(
    q: tl.tensor_descriptor,
    q_rest: tl.tensor_descriptor,
    d_output: tl.tensor_descriptor,
    log_sum_exp: tl.tensor,
    delta: tl.tensor,
    k: tl.tensor_descriptor,
    k_rest: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    shift: tl.tensor,
    first_keys: tl.tensor,
    d_q: tl.tensor_descriptor,
    d_q_rest: tl.tensor_descriptor,
    SCALE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program computes dQ [QUERIES, D] for one tile of queries in one head, KEYS keys at a time."""
    # The last queries see the most keys, so they start first.
    start = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES
    queries = start + tl.arange(0, QUERIES)
    first, stop = visible_keys(first_keys, queries, query_count, key_count, shift)
    unmasked_first = tl.max(first)
    unmasked_stop = tl.min(stop)
    query, query_rest = load_split(q, q_rest, start)
    d_out = load(d_output, start, 0)
    row_offsets = head_start(query_count) + queries
    valid = queries < query_count
    base = tl.load(log_sum_exp + row_offsets, valid, 0.0) * LOG2_E
    row_delta = tl.load(delta + row_offsets, valid, 0.0)
    d_query = zeros(QUERIES, q)
    d_query_rest = zeros(QUERIES, q_rest)
    for key_start in range(tl.min(first), tl.max(stop), KEYS):
        key, key_rest = load_split(k, k_rest, key_start)
        # With Triton 3.6, chaining these two matmuls would deepen the pipeline beyond the shared memory of sm_100.
        scores = matmul(query, key.T) * (SCALE * LOG2_E) - base[:, None]
        scores += matmul(query_rest, key_rest.T) * (SCALE * LOG2_E)
        if (key_start < unmasked_first) | (key_start + KEYS > unmasked_stop):
            scores = mask_scores(scores, key_start, first, stop)
        d_scores = tl.exp2(scores) * (matmul(d_out, load(v, key_start, 0).T) - row_delta[:, None])
        d_query = matmul(d_scores, key, d_query)
        d_query_rest = matmul(d_scores, key_rest, d_query_rest)
    store(d_q, start, 0, d_query * SCALE)
    store(d_q_rest, start, d_query.shape[1], d_query_rest * SCALE)


@triton.jit(do_not_specialize=["query_count", "key_count", "shift"])
def _key_gradients(
    q: tl.tensor_descriptor,
    q_rest: tl.tensor_descriptor,
    d_output: tl.tensor_descriptor,
    log_sum_exp: tl.tensor,
    delta: tl.tensor,
    k: tl.tensor_descriptor,
    k_rest: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    shift: tl.tensor,
    query_stops: tl.tensor,
    d_k: tl.tensor_descriptor,
    d_k_rest: tl.tensor_descriptor,
    d_v: tl.tensor_descriptor,
    SCALE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program computes dK [KEYS, D] and dV [KEYS, Dv] for one tile of keys in one head, QUERIES queries at a time.

    Scores are transposed here, [KEYS, QUERIES], so that they go into the next matmul straight from the registers.
    """
    start = tl.program_id(0) * KEYS
    keys = start + tl.arange(0, KEYS)
    first = tl.maximum(keys - shift, 0)
    stop = tl.load(query_stops + tl.program_id(2).to(tl.int64) * key_count + keys, keys < key_count, 0)
    unmasked_first = tl.max(first)
    unmasked_stop = tl.min(stop)
    key, key_rest = load_split(k, k_rest, start)
    value = load(v, start, 0)
    log_sum_exp += head_start(query_count)
    delta += head_start(query_count)
    d_key = zeros(KEYS, k)
    d_key_rest = zeros(KEYS, k_rest)
    d_value = zeros(KEYS, v)
    for query_start in range(tl.min(first), tl.max(stop), QUERIES):
        queries = query_start + tl.arange(0, QUERIES)
        query, query_rest = load_split(q, q_rest, query_start)
        d_out = load(d_output, query_start, 0)
        base = tl.load(log_sum_exp + queries, queries < query_count, 0.0) * LOG2_E
        scores = matmul(key_rest, query_rest.T, matmul(key, query.T)) * (SCALE * LOG2_E) - base[None, :]
        if (query_start < unmasked_first) | (query_start + QUERIES > unmasked_stop):
            scores = mask_scores(scores, query_start, first, stop)
        weights = tl.exp2(scores)
        d_value = matmul(weights, d_out, d_value)
        row_delta = tl.load(delta + queries, queries < query_count, 0.0)
        d_scores = weights * (matmul(value, d_out.T) - row_delta[None, :])
        d_key = matmul(d_scores, query, d_key)
        d_key_rest = matmul(d_scores, query_rest, d_key_rest)
    store(d_k, start, 0, d_key * SCALE)
    store(d_k_rest, start, d_key.shape[1], d_key_rest * SCALE)
    store(d_v, start, 0, d_value)
