"""The gradients. One kernel owns a tile of queries and another a tile of keys, so no sum needs an atomic.

With P = exp(S − log_sum_exp) and along = Σ dO·O:  dS = P·(dO Vᵀ − along),  dQ = dS K,  dK = dSᵀ Q,  dV = Pᵀ dO.
"""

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

_QUERY_TILING = Tiling(queries=128, keys=64, warps=8, stages=3)
# At K3's widths, dK and dV take 160 of a thread's 255 registers.
_KEY_TILING = Tiling(queries=32, keys=128, warps=8, stages=3)
_ALONG_TOKENS = 64


def along_output(output: Tensor, d_output: Tensor) -> Tensor:
    """Σ d_output·output, as [B, H, T]."""
    rows, length, heads, _ = output.shape
    along = output.new_empty(rows, heads, length, dtype=torch.float32)
    _along_output[triton.cdiv(length, _ALONG_TOKENS), heads, rows](
        whole(output, _ALONG_TOKENS), whole(d_output, _ALONG_TOKENS), along, length, TOKENS=_ALONG_TOKENS
    )
    return along


def gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first_keys: Tensor,
    shift: int,
    d_output: Tensor,
    log_sum_exp: Tensor,
    along: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, query_count, heads, width = q.shape
    key_count = k.shape[1]
    d_q, d_k, d_v = (aligned_empty(x, x.shape[-1]) for x in (q, k, v))

    def inputs(tiling: Tiling) -> tuple[object, ...]:
        by_query = *halves(q, tiling.queries), whole(d_output, tiling.queries), log_sum_exp, along
        return *by_query, *halves(k, tiling.keys), whole(v, tiling.keys), query_count, key_count, shift

    tiling = _QUERY_TILING.for_type(q)
    _query_gradient[triton.cdiv(query_count, tiling.queries), heads, rows](
        *inputs(tiling), first_keys, *halves(d_q, tiling.queries), SCALE=width**-0.5, **tiling.options
    )
    # A key is seen until a query's document starts after it.
    keys = torch.arange(key_count, dtype=torch.int32, device=q.device).repeat(rows, 1)
    query_stops = torch.searchsorted(first_keys, keys, right=True, out_int32=True)
    tiling = _KEY_TILING.for_type(q)
    _key_gradients[triton.cdiv(key_count, tiling.keys), heads, rows](
        *inputs(tiling),
        query_stops,
        *halves(d_k, tiling.keys),
        whole(d_v, tiling.keys),
        SCALE=width**-0.5,
        **tiling.options,
    )
    return d_q, d_k, d_v


@triton.jit(do_not_specialize=["length"])
def _along_output(
    output: tl.tensor_descriptor,
    d_output: tl.tensor_descriptor,
    along: tl.tensor,
    length: tl.tensor,
    TOKENS: tl.constexpr,
) -> None:
    start = tl.program_id(0) * TOKENS
    tokens = start + tl.arange(0, TOKENS)
    terms = load(output, start, 0).to(tl.float32) * load(d_output, start, 0).to(tl.float32)
    tl.store(along + head_start(length) + tokens, tl.sum(terms, 1), tokens < length)


@triton.jit(do_not_specialize=["query_count", "key_count", "shift"])
def _query_gradient(
    q: tl.tensor_descriptor,
    q_rest: tl.tensor_descriptor,
    d_output: tl.tensor_descriptor,
    log_sum_exp: tl.tensor,
    along: tl.tensor,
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
    # The last queries see the most keys, so they start first.
    start = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES
    queries = start + tl.arange(0, QUERIES)
    first, stop = visible_keys(first_keys, queries, query_count, key_count, shift)
    shared_first = tl.max(first)
    shared_stop = tl.min(stop)
    query, query_rest = load_halves(q, q_rest, start)
    d_mixed = load(d_output, start, 0)
    places = head_start(query_count) + queries
    real = queries < query_count
    base = tl.load(log_sum_exp + places, real, 0.0) * LOG2_E
    centre = tl.load(along + places, real, 0.0)
    d_query = zeros(QUERIES, q)
    d_query_rest = zeros(QUERIES, q_rest)
    for key_start in range(tl.min(first), tl.max(stop), KEYS):
        key, key_rest = load_halves(k, k_rest, key_start)
        # Chaining these products would deepen the pipeline on sm_100, beyond its shared memory with Triton 3.6.
        scores = product(query, key.T) * (SCALE * LOG2_E) - base[:, None]
        scores += product(query_rest, key_rest.T) * (SCALE * LOG2_E)
        if (key_start < shared_first) | (key_start + KEYS > shared_stop):
            scores = hide(scores, key_start, first, stop)
        d_scores = tl.exp2(scores) * (product(d_mixed, load(v, key_start, 0).T) - centre[:, None])
        d_query = product(d_scores, key, d_query)
        d_query_rest = product(d_scores, key_rest, d_query_rest)
    store(d_q, start, 0, d_query * SCALE)
    store(d_q_rest, start, d_query.shape[1], d_query_rest * SCALE)


@triton.jit(do_not_specialize=["query_count", "key_count", "shift"])
def _key_gradients(
    q: tl.tensor_descriptor,
    q_rest: tl.tensor_descriptor,
    d_output: tl.tensor_descriptor,
    log_sum_exp: tl.tensor,
    along: tl.tensor,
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
    """Scores are [keys, queries] here, so that they go into the next product straight from the registers."""
    start = tl.program_id(0) * KEYS
    keys = start + tl.arange(0, KEYS)
    first = tl.maximum(keys - shift, 0)
    stop = tl.load(query_stops + tl.program_id(2).to(tl.int64) * key_count + keys, keys < key_count, 0)
    shared_first = tl.max(first)
    shared_stop = tl.min(stop)
    key, key_rest = load_halves(k, k_rest, start)
    value = load(v, start, 0)
    log_sum_exp += head_start(query_count)
    along += head_start(query_count)
    d_key = zeros(KEYS, k)
    d_key_rest = zeros(KEYS, k_rest)
    d_value = zeros(KEYS, v)
    for query_start in range(tl.min(first), tl.max(stop), QUERIES):
        queries = query_start + tl.arange(0, QUERIES)
        query, query_rest = load_halves(q, q_rest, query_start)
        d_mixed = load(d_output, query_start, 0)
        base = tl.load(log_sum_exp + queries, queries < query_count, 0.0) * LOG2_E
        scores = product(key_rest, query_rest.T, product(key, query.T)) * (SCALE * LOG2_E) - base[None, :]
        if (query_start < shared_first) | (query_start + QUERIES > shared_stop):
            scores = hide(scores, query_start, first, stop)
        weights = tl.exp2(scores)
        d_value = product(weights, d_mixed, d_value)
        centre = tl.load(along + queries, queries < query_count, 0.0)
        d_scores = weights * (product(value, d_mixed.T) - centre[None, :])
        d_key = product(d_scores, query, d_key)
        d_key_rest = product(d_scores, query_rest, d_key_rest)
    store(d_k, start, 0, d_key * SCALE)
    store(d_k_rest, start, d_key.shape[1], d_key_rest * SCALE)
    store(d_v, start, 0, d_value)
