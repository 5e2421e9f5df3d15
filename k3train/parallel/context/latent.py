"""MLA across ranks, for any degree: gather the compressed latent, and expand it to keys and values a block at a time.

For K3 that is 576 values a token, where keys and values are 30,720. No more than one block is ever expanded: the
softmax is merged block by block, and the backward pass expands each block again.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from k3train.config import ModelConfig
from k3train.kernels.attention import tile_size
from k3train.kernels.documents import Documents
from k3train.kernels.precision import widen
from k3train.model.mla import Attend
from k3train.parallel.context.segments import gather_segments, own_segments
from k3train.parallel.group import Group


@dataclass(frozen=True)
class _Queries:
    """A tile of one row's queries, with the positions that they have and that they may look back to."""

    local: slice
    first: int
    stop: int
    earliest_key: int
    latest_start: int


class LatentExchange(Attend):
    def __init__(self, config: ModelConfig, group: Group) -> None:
        super().__init__(config)
        self._group = group

    def __call__(
        self, q: Tensor, latent: Tensor, expansion: Tensor, documents: Documents, peak: Tensor | None
    ) -> Tensor:
        everything = gather_segments(latent.unflatten(1, (2, -1)), self._group).flatten(1, 2)
        return _BlockAttention.apply(q, everything, expansion, self, documents, peak)

    def tiles(self, q: Tensor, documents: Documents) -> Iterator[tuple[int, slice, list[_Queries]]]:
        """For `q` [B, H, T, D]: each row and block of keys that a query here can see, with the tiles that do."""
        segment, side = q.shape[2] // 2, tile_size(q, q.shape[1])
        for row, offsets in enumerate(documents.offsets):
            tiles = []
            for half, number in enumerate(own_segments(self._group)):
                for start in range(0, segment, side):
                    size, first = min(side, segment - start), number * segment + start
                    starts = (position - int(offsets[position]) for position in (first, first + size - 1))
                    local = half * segment + start
                    tiles.append(_Queries(slice(local, local + size), first, first + size, *starts))
            for start in range(tiles[0].earliest_key // side * side, tiles[-1].stop, side):
                if seeing := [tile for tile in tiles if tile.earliest_key < start + side and start < tile.stop]:
                    yield row, slice(start, min(start + side, len(offsets))), seeing


def _scores(q: Tensor, k: Tensor, row: int, block: slice, tile: _Queries, documents: Documents) -> Tensor:
    scores = q[row, :, tile.local] @ k.mT
    if block.stop > tile.first + 1 or block.start < tile.latest_start:
        positions = torch.arange(tile.first, tile.stop, device=q.device)[:, None]
        distance = positions - torch.arange(block.start, block.stop, device=q.device)
        hidden = (distance < 0) | (distance > documents.device_offsets[row, tile.first : tile.stop, None])
        scores.masked_fill_(hidden, -torch.inf)
    return scores


def _by_head(x: Tensor) -> Tensor:
    return widen(x).transpose(-3, -2).contiguous()


class _BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        latent: Tensor,
        expansion: Tensor,
        plan: LatentExchange,
        documents: Documents,
        peak: Tensor | None,
    ) -> Tensor:
        scaled = _by_head(q) * q.shape[-1] ** -0.5
        output = scaled.new_zeros(*scaled.shape[:3], plan.head_widths[1])
        # A finite floor, because a tile can hide every key from some of its queries.
        largest = torch.full_like(output[..., :1], torch.finfo(output.dtype).min)
        total = torch.zeros_like(largest)
        for row, block, tiles in plan.tiles(scaled, documents):
            k, v = map(_by_head, plan.expand(latent[row, block], expansion))
            for tile in tiles:
                here = row, slice(None), tile.local
                scores = _scores(scaled, k, row, block, tile, documents)
                new_largest = torch.maximum(largest[here], scores.amax(-1, keepdim=True))
                shrink, weights = (largest[here] - new_largest).exp_(), scores.sub_(new_largest).exp_()
                largest[here] = new_largest
                total[here].mul_(shrink).add_(weights.sum(-1, keepdim=True))
                output[here].mul_(shrink).add_(weights @ v)
        if peak is not None:
            peak.clamp_(min=largest.amax((0, 2, 3)))
        output /= total
        ctx.save_for_backward(q, latent, expansion, output, largest + total.log())
        ctx.plan, ctx.documents = plan, documents
        return output.transpose(1, 2).to(q.dtype)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        q, latent, expansion, output, log_total = ctx.saved_tensors
        scale, d_output = q.shape[-1] ** -0.5, _by_head(d_output)
        scaled, along = _by_head(q) * scale, (d_output * output).sum(-1, keepdim=True)
        d_q, d_latent, d_expansion = (
            torch.zeros_like(scaled),
            torch.zeros_like(latent),
            torch.zeros_like(widen(expansion)),
        )
        for row, block, tiles in ctx.plan.tiles(scaled, ctx.documents):
            inputs = latent[row, block].detach().requires_grad_(), expansion.detach().requires_grad_()
            with torch.enable_grad():
                k, v = map(_by_head, ctx.plan.expand(*inputs))
            d_k, d_v = torch.zeros_like(k), torch.zeros_like(v)
            for tile in tiles:
                here = row, slice(None), tile.local
                weights = _scores(scaled, k, row, block, tile, ctx.documents).sub_(log_total[here]).exp_()
                d_v.baddbmm_(weights.mT, d_output[here])
                d_scores = (d_output[here] @ v.mT).sub_(along[here]).mul_(weights)
                d_k.baddbmm_(d_scores.mT, scaled[here])
                d_q[here] += d_scores @ k
            d_latent[row, block], d_weight = torch.autograd.grad((k, v), inputs, (d_k, d_v))
            d_expansion += d_weight
        return (d_q * scale).transpose(1, 2).to(q.dtype), d_latent, d_expansion.to(expansion.dtype), None, None, None
