"""Causal softmax attention within documents, without a T × T buffer.

`causal_attention` handles whole sequences through torch's scaled_dot_product_attention (SDPA). `block_attention` and
its backward pass handle one block of keys at a time, for context parallelism, whose caller merges the blocks.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.kernels.precision import widen

# The most attention scores that a tiled pass holds at once. The key is `is_cpu`: on a CPU, a tile should fit the cache.
_TILE_SCORES = {True: 1 << 19, False: 1 << 27}


def tile_size(x: Tensor, batch: int) -> int:
    """Returns the side of a square tile of scores on `x`'s device. `batch` is the number of rows times heads."""
    return max(16, int((_TILE_SCORES[x.is_cpu] / batch) ** 0.5) // 16 * 16)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, documents: Documents, peak: Tensor | None = None) -> Tensor:
    """Returns the attention output [B, T, H, Dv] for `q`, `k` [B, T, H, D] and `v` [B, T, H, Dv].

    Scores are scaled by D^−½. `peak` [H], if given, is each head's running maximum attention logit. It is updated in
    place to the maximum of itself and the head's largest score in this call.
    """
    if peak is not None:
        peak.clamp_(min=_largest_scores(q, k, documents))
    scale = q.shape[-1] ** -0.5
    value_width = v.shape[-1]
    # The fused kernels need one width for q, k and v; otherwise PyTorch falls back to whole score matrices.
    width = max(q.shape[-1], value_width)
    q, k, v = (F.pad(x, (0, width - x.shape[-1])) if x.shape[-1] < width else x for x in (q, k, v))

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale).transpose(1, 2)[..., :value_width]

    if not documents.packed:
        return attend(q, k, v)
    buckets = documents.buckets
    grouped = [_by_bucket(x, documents) for x in (q, k, v)]
    outputs = torch.cat([attend(*qkv).flatten(0, 1) for qkv in zip(*grouped, strict=True)])
    return outputs.index_select(0, buckets.scatter).unflatten(0, q.shape[:2])


def _by_bucket(x: Tensor, documents: Documents) -> list[Tensor]:
    """Regroups `x` [B, T, H, D] into one padded batch [documents, longest, H, D] for each length bucket."""
    gather = documents.buckets.gather
    picked = x.flatten(0, 1).index_select(0, torch.cat([index.flatten() for index in gather]))
    groups = picked.split([index.numel() for index in gather])
    return [group.unflatten(0, index.shape) for group, index in zip(groups, gather, strict=True)]


@torch.no_grad()
def _largest_scores(q: Tensor, k: Tensor, documents: Documents) -> Tensor:
    """Returns each head's largest visible score [H]. SDPA does not report it, so the scores are computed again."""
    if not documents.packed:
        return _largest_in_batch(q, k, None)
    groups = zip(_by_bucket(q, documents), _by_bucket(k, documents), documents.buckets.real, strict=True)
    return torch.stack([_largest_in_batch(*group) for group in groups]).amax(0)


def _largest_in_batch(q: Tensor, k: Tensor, real: Tensor | None) -> Tensor:
    """`_largest_scores` for a batch with one document in each row. `real` [B, T] is false on padding."""
    rows, length, heads, width = q.shape
    q = q.transpose(1, 2).contiguous()
    k = k.transpose(1, 2).contiguous()
    tile = min(tile_size(q, rows * heads), length)
    future = torch.full((tile, tile), -torch.inf, dtype=q.dtype, device=q.device).triu(1)
    by_query = q.new_full((rows, heads, length), -torch.inf)
    for start in range(0, length, tile):
        queries = q[:, :, start : start + tile]
        best = by_query[:, :, start : start + tile]
        for key_start in range(0, start + 1, tile):
            scores = queries @ k[:, :, key_start : key_start + tile].mT
            if key_start == start:
                scores += future[: scores.shape[-2], : scores.shape[-1]]
            torch.maximum(best, scores.amax(-1), out=best)
    if real is not None:
        by_query.masked_fill_(~real[:, None], -torch.inf)
    return widen(by_query.amax((0, 2))) * width**-0.5


@torch.no_grad()
def block_attention(q: Tensor, k: Tensor, v: Tensor, documents: Documents, shift: int) -> tuple[Tensor, Tensor, Tensor]:
    """Attends from one row's queries [Tq, H, D] to a block of its keys [Tk, H, D] and values [Tk, H, Dv].

    `shift` is the position of the first query minus that of the first key, and `documents` has one row, with the
    queries' offsets in their documents. So query i sees the keys from i + shift − offsets[i] to i + shift.

    Returns the output [Tq, H, Dv], the scores' log-sum-exp [H, Tq] and each head's largest score [H]. A query that sees
    no key has the output 0 and the log-sum-exp −∞. The softmax is computed online, as in FlashAttention.
    """
    scaled = _by_head(q) * q.shape[-1] ** -0.5
    keys = _by_head(k)
    values = _by_head(v)
    output = scaled.new_zeros(*scaled.shape[:2], v.shape[-1])
    largest = torch.full_like(output[..., :1], -torch.inf)
    total = torch.zeros_like(output[..., :1])
    for rows, columns, scores in _score_tiles(scaled, keys, documents.device_offsets[0], shift):
        new_largest = torch.maximum(largest[:, rows], scores.amax(-1, keepdim=True))
        base = new_largest.nan_to_num(neginf=0)
        rescale = (largest[:, rows] - base).exp_()
        weights = scores.sub_(base).exp_()
        largest[:, rows] = new_largest
        total[:, rows].mul_(rescale).add_(weights.sum(-1, keepdim=True))
        output[:, rows].mul_(rescale).add_(weights @ values[:, columns])
    output /= total.clamp(min=1)  # `total` is at least 1, unless the query sees no key.
    return output.transpose(0, 1).to(q.dtype), (largest + total.log())[..., 0], largest.amax((1, 2))


@torch.no_grad()
def block_attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents,
    shift: int,
    d_output: Tensor,
    log_sum_exp: Tensor,
    delta: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns this block's contribution to the gradients of `q`, `k` and `v`. See `block_attention`.

    `log_sum_exp` [H, Tq] and `delta` [H, Tq] are those of all blocks merged. `delta` is Σ d_output·output over
    channels.
    """
    scale = q.shape[-1] ** -0.5
    scaled = _by_head(q) * scale
    keys = _by_head(k)
    values = _by_head(v)
    d_output = _by_head(d_output)
    d_q, d_k, d_v = map(torch.zeros_like, (scaled, keys, values))
    base = log_sum_exp.nan_to_num(neginf=0)
    for rows, columns, scores in _score_tiles(scaled, keys, documents.device_offsets[0], shift):
        weights = scores.sub_(base[:, rows, None]).exp_()
        d_scores = (d_output[:, rows] @ values[:, columns].mT).sub_(delta[:, rows, None]).mul_(weights)
        d_q[:, rows] += d_scores @ keys[:, columns]
        d_k[:, columns] += d_scores.mT @ scaled[:, rows]
        d_v[:, columns] += weights.mT @ d_output[:, rows]
    d_q, d_k, d_v = (x.transpose(0, 1).to(q.dtype) for x in (d_q.mul_(scale), d_k, d_v))
    return d_q, d_k, d_v


def _by_head(x: Tensor) -> Tensor:
    """Converts [T, H, D] to a contiguous [H, T, D], in float32 or wider."""
    return widen(x).transpose(0, 1).contiguous()


def _score_tiles(q: Tensor, k: Tensor, offsets: Tensor, shift: int) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yields each tile's slice of `q` [H, Tq, D], its slice of `k` [H, Tk, D], and its scores, −∞ where masked."""
    side = tile_size(q, len(q))
    positions = torch.arange(k.shape[1], device=q.device)
    last_keys = torch.arange(shift, shift + len(offsets), device=q.device)[:, None]
    first_keys = last_keys - offsets[:, None]
    for start in range(0, len(offsets), side):
        rows = slice(start, min(start + side, len(offsets)))
        stop = min(rows.stop + shift, k.shape[1])
        if q.is_cpu:
            earliest = int(first_keys[start])
            latest = int(first_keys[rows.stop - 1])
        else:  # Reading where the documents start would synchronize with the device, so visit and mask every tile.
            earliest = 0
            latest = stop
        for key_start in range(max(earliest, 0), stop, side):
            columns = slice(key_start, min(key_start + side, stop))
            scores = q[:, rows] @ k[:, columns].mT
            # Only a tile with keys before some query's document, or after some query, needs a mask.
            if key_start < latest or columns.stop > start + shift + 1:
                masked = (positions[columns] < first_keys[rows]) | (positions[columns] > last_keys[rows])
                scores.masked_fill_(masked, -torch.inf)
            yield rows, columns, scores
