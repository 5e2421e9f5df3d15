"""MLA under context parallelism of any degree: all-gathers the latents, and expands them a block of keys at a time.

For K3 a latent is 576 values a token, where its keys and values are 30,720. No more than one block is ever expanded,
for a few heads at a time. The softmax is merged block by block, as in FlashAttention, and the backward pass expands
each block again.

The sequence has a zigzag split: it is cut into 2·cp segments, and rank r has the queries of segments r and 2·cp − 1 −
r, one after the other. `expansion` is the weight that turns latents into keys and values. `peak` [H], if given, records
each head's maximum attention logit for QK-Clip.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from k3train.config import ModelConfig
from k3train.config.context_methods import latent_block
from k3train.kernels.documents import Documents
from k3train.kernels.precision import widen
from k3train.kernels.reference.attention import tile_size
from k3train.kernels.registry import ops
from k3train.model.mla import InnerAttention
from k3train.parallel.context.segments import gather_segments, own_segments
from k3train.parallel.group import Group


@dataclass(frozen=True)
class _Queries:
    """The queries of one segment that see a block of keys, with their causal mask for `ops.block_attention`."""

    local: slice  # Their indices among this rank's tokens.
    reach: Documents  # Each query's distance from the start of its document, which is how far back it sees.
    shift: int  # The position of the first query in the sequence, minus that of the block's first key.


class LatentExchange(InnerAttention):
    """MLA's attention over a context-parallel `group`, by an all-gather of the latents."""

    def __init__(self, config: ModelConfig, group: Group) -> None:
        super().__init__(config)
        self._group = group

    def __call__(
        self, q: Tensor, latent: Tensor, expansion: Tensor, documents: Documents, peak: Tensor | None
    ) -> Tensor:
        return self.attend(q, self.gather(latent), expansion, documents, peak)[0]

    def gather(self, latent: Tensor) -> Tensor:
        """Returns the latents of the whole sequences, in the order of the text."""
        if self._group.size == 1:
            return latent
        return gather_segments(latent.unflatten(1, (2, -1)), self._group).flatten(1, 2)

    def attend(
        self, q: Tensor, all_latents: Tensor, expansion: Tensor, documents: Documents, peak: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the output, and the scores' log-sum-exp [B, T, H] for merging it with attention to other keys."""
        return _BlockAttention.apply(q, all_latents, expansion, self, documents, peak)

    def _block_shape(self, q: Tensor) -> tuple[int, int]:
        """Returns the heads and the keys that are expanded at a time."""
        _, tokens, heads, _ = q.shape
        if q.is_cpu:
            return heads, tile_size(q, heads)
        return latent_block(tokens // 2 if self._group.size > 1 else tokens, heads)

    def head_groups(self, q: Tensor) -> list[slice]:
        size = self._block_shape(q)[0]
        return [slice(first, first + size) for first in range(0, q.shape[2], size)]

    def blocks(self, q: Tensor, documents: Documents) -> Iterator[tuple[int, slice, list[_Queries]]]:
        """Yields (sequence, keys, queries) for each block of keys that any of the queries `q` [B, T, H, D] can see."""
        segment_numbers = own_segments(self._group) if self._group.size > 1 else (0,)
        segment = q.shape[1] // len(segment_numbers)
        size = self._block_shape(q)[1]
        # The position in the whole sequence at which each of this rank's segments begins.
        firsts = [number * segment for number in segment_numbers]
        end = firsts[-1] + segment
        for row, offsets in enumerate(documents.offsets):
            # `offsets` is each token's distance from the start of its document. So for each of the rank's segments,
            # this is the position at which each query's document starts.
            starts = [torch.arange(first, first + segment) - offsets[first : first + segment] for first in firsts]
            for start in range(max(int(starts[0][0]), 0), end, size):
                block = slice(start, min(start + size, end))
                query_ranges = []
                for half, first in enumerate(firsts):
                    # `half` is 0 for the early segment and 1 for the late one. Its queries `low` to `high` see the
                    # block: earlier ones precede all of its keys, and later ones are in documents that start after it.
                    low = max(start - first, 0)
                    high = int(torch.searchsorted(starts[half], block.stop))
                    if low < high:
                        local = slice(half * segment + low, half * segment + high)
                        reach = documents.part(row, slice(first + low, first + high))
                        query_ranges.append(_Queries(local, reach, first + low - start))
                if query_ranges:
                    yield row, block, query_ranges


class _BlockAttention(torch.autograd.Function):
    """Causal attention of this rank's queries to all latents, which saves no expanded keys or values."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        latent: Tensor,
        expansion: Tensor,
        attention: LatentExchange,
        documents: Documents,
        peak: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        output = widen(q.new_zeros(*q.shape[:3], attention.head_widths[1]))
        log_sum_exp = torch.full_like(output[..., 0], -torch.inf)
        by_head = expansion.unflatten(0, (q.shape[2], -1))
        for (row, block, query_ranges), heads in product(attention.blocks(q, documents), attention.head_groups(q)):
            k, v = attention.expand(latent[row, block], by_head[heads].flatten(0, 1))
            for queries in query_ranges:
                here = row, queries.local, heads
                part, block_log_sum_exp, largest = ops.block_attention(q[here], k, v, queries.reach, queries.shift)
                # The block's share of the softmax so far: e^new / (e^new + e^old), of the two log-sum-exps.
                block_weight = (block_log_sum_exp.T - log_sum_exp[here]).sigmoid_()
                output[here].lerp_(widen(part), block_weight[..., None])
                log_sum_exp[here] = torch.logaddexp(log_sum_exp[here], block_log_sum_exp.T)
                if peak is not None:
                    peak[heads].clamp_(min=largest)
        output = output.to(q.dtype)
        ctx.save_for_backward(q, latent, expansion, output, log_sum_exp)
        ctx.attention = attention
        ctx.documents = documents
        return output, log_sum_exp

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_log_sum_exp: Tensor) -> tuple[Tensor | None, ...]:
        q, latent, expansion, output, log_sum_exp = ctx.saved_tensors
        # FlashAttention's row sums of dO·O. The gradient of the log-sum-exp enters through the same term.
        delta = (widen(d_output) * output).sum(-1).sub_(d_log_sum_exp)
        by_head = expansion.unflatten(0, (q.shape[2], -1))
        d_q, d_by_head = (torch.zeros_like(x, dtype=log_sum_exp.dtype) for x in (q, by_head))
        d_latent = torch.zeros_like(latent)
        for row, block, query_ranges in ctx.attention.blocks(q, ctx.documents):
            d_block = torch.zeros_like(latent[row, block], dtype=log_sum_exp.dtype)
            for heads in ctx.attention.head_groups(q):
                inputs = [x.detach().requires_grad_() for x in (latent[row, block], by_head[heads])]
                with torch.enable_grad():
                    k, v = ctx.attention.expand(inputs[0], inputs[1].flatten(0, 1))
                d_expanded: list[Tensor] = []
                for queries in query_ranges:
                    here = row, queries.local, heads
                    d_part, *d_keys = ops.block_attention_backward(
                        q[here], k, v, queries.reach, queries.shift, d_output[here], log_sum_exp[here].T, delta[here].T
                    )
                    d_q[here].add_(d_part)
                    d_expanded = list(map(torch.add, d_expanded, d_keys)) if d_expanded else d_keys
                d_inputs = torch.autograd.grad((k, v), inputs, d_expanded)
                d_block.add_(d_inputs[0])
                d_by_head[heads].add_(d_inputs[1])
            d_latent[row, block] = d_block
        return d_q.to(q.dtype), d_latent, d_by_head.flatten(0, 1).to(expansion.dtype), None, None, None
