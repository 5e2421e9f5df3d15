"""Causal softmax attention within documents, without a T × T buffer."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.kernels.precision import widen

# The most scores held at once by a pass in tiles, on a CPU (a cache's worth) and on an accelerator.
_TILE_SCORES = {True: 1 << 19, False: 1 << 27}


def tile_size(x: Tensor, batch: int) -> int:
    """The side of a square tile of scores, for `batch` heads and rows on `x`'s device."""
    return max(16, int((_TILE_SCORES[x.is_cpu] / batch) ** 0.5) // 16 * 16)


def document_attention(q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> Tensor:
    """`q`, `k` [B, T, H, D] and `v` [B, T, H, Dv] to [B, T, H, Dv], with scores scaled by D^−½."""
    scale, value_width = q.shape[-1] ** -0.5, v.shape[-1]
    # The fused kernels want one width for all three; otherwise PyTorch falls back to whole score matrices.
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
    gather = documents.buckets.gather
    picked = x.flatten(0, 1).index_select(0, torch.cat([index.flatten() for index in gather]))
    groups = picked.split([index.numel() for index in gather])
    return [group.unflatten(0, index.shape) for group, index in zip(groups, gather, strict=True)]


@torch.no_grad()
def largest_scores(q: Tensor, k: Tensor, documents: Documents) -> Tensor:
    """Each head's largest scaled score [H] among the pairs that `document_attention` attends to."""
    if not documents.packed:
        return _largest(q, k, None)
    groups = zip(_by_bucket(q, documents), _by_bucket(k, documents), documents.buckets.real, strict=True)
    return torch.stack([_largest(*group) for group in groups]).amax(0)


def _largest(q: Tensor, k: Tensor, real: Tensor | None) -> Tensor:
    rows, length, heads, width = q.shape
    q, k = q.transpose(1, 2).contiguous(), k.transpose(1, 2).contiguous()
    tile = min(tile_size(q, rows * heads), length)
    future = torch.full((tile, tile), -torch.inf, dtype=q.dtype, device=q.device).triu(1)
    by_query = q.new_full((rows, heads, length), -torch.inf)
    for start in range(0, length, tile):
        queries, best = q[:, :, start : start + tile], by_query[:, :, start : start + tile]
        for key_start in range(0, start + 1, tile):
            scores = queries @ k[:, :, key_start : key_start + tile].mT
            if key_start == start:
                scores += future[: scores.shape[-2], : scores.shape[-1]]
            torch.maximum(best, scores.amax(-1), out=best)
    if real is not None:
        by_query.masked_fill_(~real[:, None], -torch.inf)
    return widen(by_query.amax((0, 2))) * width**-0.5
