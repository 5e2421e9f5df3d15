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
from k3train.kernels.documents import Documents
from k3train.kernels.precision import widen
from k3train.kernels.reference.attention import tile_size
from k3train.kernels.registry import ops
from k3train.model.mla import InnerAttention
from k3train.parallel.context.segments import gather_segments, own_segments
from k3train.parallel.group import Group

# On an accelerator: enough that merging costs little beside attending. For K3 they expand to 0.5 GB in bf16.
_BLOCK_KEYS = 8192


@dataclass(frozen=True)
class _Queries:
    """The queries of one segment that see a block of keys, with `reach` and `shift` as `block_attention` takes them."""

    local: slice
    reach: Tensor
    shift: int


class LatentExchange(InnerAttention):
    def __init__(self, config: ModelConfig, group: Group) -> None:
        super().__init__(config)
        self._group = group

    def __call__(
        self, q: Tensor, latent: Tensor, expansion: Tensor, documents: Documents, peak: Tensor | None
    ) -> Tensor:
        return self.attend(q, self.gather(latent), expansion, documents, peak)[0]

    def gather(self, latent: Tensor) -> Tensor:
        """The latent of whole rows."""
        if self._group.size == 1:
            return latent
        return gather_segments(latent.unflatten(1, (2, -1)), self._group).flatten(1, 2)

    def attend(
        self, q: Tensor, everything: Tensor, expansion: Tensor, documents: Documents, peak: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The output, and the scores' log-sum-exp [B, T, H], by which it can be merged with that of other keys."""
        return _BlockAttention.apply(q, everything, expansion, self, documents, peak)

    def blocks(self, q: Tensor, documents: Documents) -> Iterator[tuple[int, slice, list[_Queries]]]:
        """For `q` [B, T, H, D]: each row and block of keys that a query here can see, with the queries that do."""
        numbers = own_segments(self._group) if self._group.size > 1 else (0,)
        segment = q.shape[1] // len(numbers)
        size = tile_size(q, q.shape[2]) if q.is_cpu else _BLOCK_KEYS
        firsts = [number * segment for number in numbers]
        end = firsts[-1] + segment
        for row, offsets in enumerate(documents.offsets):
            starts = [torch.arange(first, first + segment) - offsets[first : first + segment] for first in firsts]
            for start in range(max(int(starts[0][0]), 0), end, size):
                block = slice(start, min(start + size, end))
                seeing = []
                for half, first in enumerate(firsts):
                    # From the block's first key, until a document starts beyond its last.
                    low = max(start - first, 0)
                    high = int(torch.searchsorted(starts[half], block.stop))
                    if low < high:
                        local = slice(half * segment + low, half * segment + high)
                        reach = documents.device_offsets[row, first + low : first + high]
                        seeing.append(_Queries(local, reach, first + low - start))
                if seeing:
                    yield row, block, seeing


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
    ) -> tuple[Tensor, Tensor]:
        output = widen(q.new_zeros(*q.shape[:3], plan.head_widths[1]))
        log_total = torch.full_like(output[..., 0], -torch.inf)
        for row, block, seeing in plan.blocks(q, documents):
            k, v = plan.expand(latent[row, block], expansion)
            for queries in seeing:
                here = row, queries.local
                part, log_part, largest = ops.block_attention(q[here], k, v, queries.reach, queries.shift)
                share = (log_part.T - log_total[here]).sigmoid_()
                output[here].lerp_(widen(part), share[..., None])
                log_total[here] = torch.logaddexp(log_total[here], log_part.T)
                if peak is not None:
                    peak.clamp_(min=largest)
        output = output.to(q.dtype)
        ctx.save_for_backward(q, latent, expansion, output, log_total)
        ctx.plan = plan
        ctx.documents = documents
        return output, log_total

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_log_total: Tensor) -> tuple[Tensor | None, ...]:
        q, latent, expansion, output, log_total = ctx.saved_tensors
        along = (widen(d_output) * output).sum(-1).sub_(d_log_total)
        d_q, d_expansion = (torch.zeros_like(x, dtype=log_total.dtype) for x in (q, expansion))
        d_latent = torch.zeros_like(latent)
        for row, block, seeing in ctx.plan.blocks(q, ctx.documents):
            inputs = latent[row, block].detach().requires_grad_(), expansion.detach().requires_grad_()
            with torch.enable_grad():
                k, v = ctx.plan.expand(*inputs)
            d_expanded: list[Tensor] = []
            for queries in seeing:
                here = row, queries.local
                d_part, *d_block = ops.block_attention_backward(
                    q[here], k, v, queries.reach, queries.shift, d_output[here], log_total[here].T, along[here].T
                )
                d_q[here] += d_part
                d_expanded = list(map(torch.add, d_expanded, d_block)) or d_block
            d_latent[row, block], d_weight = torch.autograd.grad((k, v), inputs, d_expanded)
            d_expansion += d_weight
        return d_q.to(q.dtype), d_latent, d_expansion.to(expansion.dtype), None, None, None
