"""Blocks of chunks for KDA's PyTorch backend: their decays, document masks and scratch buffers.

Kimi Delta Attention (KDA) is computed a chunk of C tokens at a time, and a *block* is N consecutive chunks, few enough
to fit a CPU's cache. `kda_chunks` has the algorithm, and explains the symbols G, X, K⁻, L and A.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

# e^−80 times a small key would be subnormal. So e^G is multiplied by this power of two, and e^−G divided, which moves
# both to the middle of float32's range. To match, the state is held divided by it.
CENTRE = 2.0**58
_BLOCK_CHUNKS = 16

T = TypeVar("T")


class Chunks:
    """A tensor [N, B·H, C, D] with cached views of it. Making a view costs as much as one of the small matmuls."""

    def __init__(self, values: Tensor, rows: int) -> None:
        self.values = values
        self._rows = rows

    @cached_property
    def tokens(self) -> Tensor:
        """The view [B, N, C, H, D], which is the layout of the operator's inputs and outputs."""
        return self.values.unflatten(1, (self._rows, -1)).permute(1, 0, 3, 2, 4)

    @cached_property
    def flat(self) -> Tensor:
        """The view [N·B·H, C, D], for one batched matmul over all chunks."""
        return self.values.flatten(0, 1)

    @cached_property
    def each(self) -> Sequence[Tensor]:
        """One view [B·H, C, D] for each chunk."""
        return self.values.unbind()

    @cached_property
    def transposed(self) -> Chunks:
        return Chunks(self.values.mT, self._rows)

    @cached_property
    def halves(self) -> list[Chunks]:
        """The upper and lower half of a stacked matrix, such as K⁺ and Q⁺ of X."""
        return [Chunks(half, self._rows) for half in self.values.chunk(2, 2)]


class ChunkBlock:
    """Up to 16 consecutive chunks of all rows and heads, with the masks for the documents that start in them.

    `like` [B, N, C, H, D] is the block's part of an input, and gives the sizes, dtype and device. `starts` [B, N, C] is
    true on each document's first token, and is on the host. `shared` caches scratch buffers and masks, which blocks of
    the same size reuse one after another.
    """

    def __init__(self, like: Tensor, starts: Tensor | None, shared: dict[object, Any]) -> None:
        self.rows, self.count, self.chunk, self.heads, _ = like.shape
        self._like = like
        self._shared = shared
        # For each chunk, whether a document starts in it in any row.
        self.has_start = [False] * self.count if starts is None else starts.any(2).any(0).tolist()
        # [B, N, C, C]: whether token i of a chunk sees token j, which is not later and of the same document.
        self.visible = self._cached(
            "lower", lambda: self._ones(self.chunk).tril_().expand(self.rows, self.count, -1, -1)
        )
        # [B, N, C]: each token's document, where 0 continues from before the block. None if no document starts here.
        self.document: Tensor | None = None
        if starts is not None and any(self.has_start):
            starts = starts.to(like.device, non_blocking=True)
            document = starts.flatten(1).cumsum(1).view_as(starts)
            self.document = document
            self.visible = self.visible & (document[..., None] == document[..., None, :])
            # Both are [N, B·H, C, 1]. `reads_state` is 1 for the tokens before any document starts in their chunk,
            # which see its initial state. `writes_state` is 1 for the chunk's last document, which forms its final one.
            self.reads_state = self._by_head(starts.cumsum(2)[..., None] == 0).to(like.dtype)
            self.writes_state = self._by_head((document == document[..., -1:])[..., None]).to(like.dtype)

    def _cached(self, name: object, make: Callable[[], T]) -> T:
        if name not in self._shared:
            self._shared[name] = make()
        return self._shared[name]

    def _mask(self, name: object, make: Callable[[], Tensor]) -> Tensor:
        """Returns `make()`, which is cached only if no document starts in the block."""
        return self._cached(name, make) if self.document is None else make()

    def _ones(self, side: int) -> Tensor:
        return torch.ones(side, side, dtype=torch.bool, device=self._like.device)

    def _by_head(self, x: Tensor) -> Tensor:
        """Repeats `x` [B, N, C, ...] for all heads, as [N, B·H, C, ...]."""
        return x.transpose(0, 1).repeat_interleave(self.heads, 1)

    def new(self, tokens: int, width: int) -> Chunks:
        """Allocates an uninitialized [N, B·H, `tokens`, `width`]."""
        return Chunks(self._like.new_empty(self.count, self.rows * self.heads, tokens, width), self.rows)

    def scratch(self, name: str, tokens: int, width: int) -> Chunks:
        """Like `new`, but returns a buffer that the next block will overwrite."""
        return self._cached(name, lambda: self.new(tokens, width))

    def apply_decays(
        self, q: Tensor, k: Tensor, g: Tensor, beta: Tensor
    ) -> tuple[Tensor, Chunks, Chunks, Sequence[Tensor]]:
        """Returns e^G [B, N, C, H, D], X, K⁻, and each chunk's e^G_last [B·H, D, 1].

        The first two are multiplied by `CENTRE`, and K⁻ is divided by it.
        """
        # G comes from a masked matmul that restarts at each document, so other documents do not affect its rounding.
        # The mask includes the factor log₂e, so that `exp2` gives e^G.
        summing = self._mask("summing", lambda: self.visible.to(g.dtype) * math.log2(math.e))
        decay_up = (summing @ g.flatten(3)).exp2_().view_as(g)
        decay = decay_up[:, :, -1].transpose(0, 1).clone(memory_format=torch.contiguous_format)
        decay_up *= CENTRE
        x = self.scratch("x", 2 * self.chunk, k.shape[-1])
        k_down = self.scratch("k", self.chunk, k.shape[-1])
        torch.mul(q, decay_up, out=x.halves[1].tokens)
        torch.mul(k, decay_up, out=x.halves[0].tokens)
        torch.div(k, decay_up, out=k_down.tokens).mul_(beta)
        return decay_up, x, k_down, decay.view(self.count, -1, k.shape[-1], 1).unbind()

    def masked_pairs(self, *, diagonal: bool) -> Tensor:
        """Returns a mask [..., 2·C, C] of the entries to zero in [L; A]. With `diagonal`, A keeps its diagonal."""

        def make() -> Tensor:
            visible = self.visible[0, 0] if self.document is None else self._by_head(self.visible)
            below = visible.tril(-1)
            return ~torch.cat([below, visible if diagonal else below], -2)

        return self._mask(("hidden", diagonal), make)

    def mask_for_state(self, x: Chunks, k_down: Chunks, *, in_place: bool = False) -> tuple[Chunks, Chunks]:
        """Returns X and K⁻, zeroed for tokens that a document boundary separates from the state.

        For X that is the chunk's initial state, and for K⁻ its final state.
        """
        if self.document is None:
            return x, k_down
        seen = x if in_place else self.scratch("x seen", *x.values.shape[2:])
        reaching = k_down if in_place else self.scratch("k seen", *k_down.values.shape[2:])
        torch.mul(x.values, self.reads_state.repeat(1, 1, 2, 1), out=seen.values)
        torch.mul(k_down.values, self.writes_state, out=reaching.values)
        return seen, reaching

    def reset_at_start(self, state: Tensor, index: int) -> None:
        """Zeroes `state` [B·H, D, Dv] in place, for the rows in which a document starts in chunk `index`."""
        if self.has_start[index]:
            state *= self.reads_state[index, :, -1:]

    def sum_to_document_end(self, x: Tensor, at_end: Tensor, out: Tensor) -> None:
        """Writes to `out` the sum of `x` [B, N, C, H·D] from each token to the end of its document.

        `at_end` [B, H·D] stands for all tokens after the block, and counts towards the block's last document.
        """
        inside = self._mask("onward", lambda: self.visible.mT.to(x.dtype)) @ x
        later = self._cached("later", lambda: self._ones(self.count).triu_().to(x.dtype))
        # For each chunk, the sum over the first document of the next chunk.
        next_sums = torch.cat([inside[:, 1:, 0], at_end[:, None]], 1)
        document = self.document
        if document is None:
            torch.add(inside, (later @ next_sums)[:, :, None], out=out)
            return
        last = document[:, :, -1:]
        next_first = torch.cat([document[:, 1:, 0], document[:, -1:, -1]], 1)
        # A chunk's last document may go on through later chunks. `carried` is its sum over those.
        carried = (later * (last == next_first[:, None])) @ next_sums
        torch.addcmul(inside, carried[:, :, None], (document == last)[..., None].to(x.dtype), out=out)


def iterate_blocks(
    tensors: Sequence[Tensor], starts: Tensor | None, chunk: int, *, backward: bool = False
) -> Iterator[tuple[ChunkBlock, Sequence[Tensor]]]:
    """Yields each block with its part [B, N, C, H, D] of each of `tensors` [B, T, H, D], last first if `backward`.

    T is a multiple of `chunk`. `starts` [B, T] is true on each document's first token.
    """
    if not tensors[0].numel():
        return
    parts = list(zip(*(x.unflatten(1, (-1, chunk)).split(_BLOCK_CHUNKS, 1) for x in tensors), strict=True))
    edges = [None] * len(parts) if starts is None else starts.unflatten(1, (-1, chunk)).split(_BLOCK_CHUNKS, 1)
    count = 0
    shared: dict[object, Any] = {}
    ordered = list(zip(parts, edges, strict=True))
    if backward:
        ordered.reverse()
    for part, own_starts in ordered:
        if part[0].shape[1] != count:  # A block of another size needs buffers of its own.
            count = part[0].shape[1]
            shared = {}
        yield ChunkBlock(part[0], own_starts, shared), part
