"""The blocks of chunks that KDA's PyTorch form works on: their decays, their masks and their scratch memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

# e^−80 times a small key is subnormal. This power of two moves e^G and e^−G to the middle of float32's range.
# The state is held divided by it.
CENTRE = 2.0**58
_BLOCK_CHUNKS = 16

T = TypeVar("T")


class Chunks:
    """A tensor [N, B·H, C, D] that keeps its views, which cost as much to make as a small product."""

    def __init__(self, values: Tensor, rows: int) -> None:
        self.values = values
        self._rows = rows

    @cached_property
    def tokens(self) -> Tensor:
        """As [B, N, C, H, D]."""
        return self.values.unflatten(1, (self._rows, -1)).permute(1, 0, 3, 2, 4)

    @cached_property
    def flat(self) -> Tensor:
        return self.values.flatten(0, 1)

    @cached_property
    def each(self) -> Sequence[Tensor]:
        return self.values.unbind()

    @cached_property
    def transposed(self) -> Chunks:
        return Chunks(self.values.mT, self._rows)

    @cached_property
    def halves(self) -> list[Chunks]:
        return [Chunks(half, self._rows) for half in self.values.chunk(2, 2)]


class ChunkBlock:
    """Some chunks of all rows. Its part of a tensor comes as [B, N, C, H, D], and is worked on as `Chunks`.

    Blocks of one size take turns with the same `shared` scratch memory and masks.
    """

    def __init__(self, like: Tensor, starts: Tensor | None, shared: dict[object, Any]) -> None:
        self.rows, self.count, self.chunk, self.heads, _ = like.shape
        self._like = like
        self._shared = shared
        self.cut = [False] * self.count if starts is None else starts.any(2).any(0).tolist()
        self.visible = self._once("lower", lambda: self._ones(self.chunk).tril_().expand(self.rows, self.count, -1, -1))
        self.document: Tensor | None = None  # [B, N, C], counted from the one that enters.
        if starts is not None and any(self.cut):
            starts = starts.to(like.device, non_blocking=True)
            document = self.document = starts.flatten(1).cumsum(1).view_as(starts)
            self.visible = self.visible & (document[..., None] == document[..., None, :])
            # The tokens that see their chunk's entering state, and those that reach its leaving state.
            self.sees = self._by_head(starts.cumsum(2)[..., None] == 0).to(like.dtype)
            self.reaches = self._by_head((document == document[..., -1:])[..., None]).to(like.dtype)

    def _once(self, name: object, make: Callable[[], T]) -> T:
        if name not in self._shared:
            self._shared[name] = make()
        return self._shared[name]

    def _mask(self, name: object, make: Callable[[], Tensor]) -> Tensor:
        return self._once(name, make) if self.document is None else make()

    def _ones(self, side: int) -> Tensor:
        return torch.ones(side, side, dtype=torch.bool, device=self._like.device)

    def _by_head(self, x: Tensor) -> Tensor:
        """[B, N, C, ...], the same for all heads."""
        return x.transpose(0, 1).repeat_interleave(self.heads, 1)

    def new(self, tokens: int, width: int) -> Chunks:
        return Chunks(self._like.new_empty(self.count, self.rows * self.heads, tokens, width), self.rows)

    def scratch(self, name: str, tokens: int, width: int) -> Chunks:
        return self._once(name, lambda: self.new(tokens, width))

    def decayed(self, q: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Chunks, Chunks, Sequence[Tensor]]:
        """e^G as tokens; X; K⁻; and each chunk's e^G_last [B·H, D, 1]."""
        # The masked product restarts the sum at each document, so none rounds differently for its neighbours' sake.
        summing = self._mask("summing", lambda: self.visible.to(g.dtype) * math.log2(math.e))
        up = (summing @ g.flatten(3)).exp2_().view_as(g)
        decay = up[:, :, -1].transpose(0, 1).clone(memory_format=torch.contiguous_format)
        up *= CENTRE
        x = self.scratch("x", 2 * self.chunk, k.shape[-1])
        k_down = self.scratch("k", self.chunk, k.shape[-1])
        torch.mul(q, up, out=x.halves[1].tokens)
        torch.mul(k, up, out=x.halves[0].tokens)
        torch.div(k, up, out=k_down.tokens).mul_(beta)
        return up, x, k_down, decay.view(self.count, -1, k.shape[-1], 1).unbind()

    def hidden(self, *, diagonal: bool) -> Tensor:
        """What is left out of [L; A], with or without A's diagonal."""

        def make() -> Tensor:
            visible = self.visible[0, 0] if self.document is None else self._by_head(self.visible)
            below = visible.tril(-1)
            return ~torch.cat([below, visible if diagonal else below], -2)

        return self._mask(("hidden", diagonal), make)

    def at_the_state(self, x: Chunks, k_down: Chunks, *, in_place: bool = False) -> tuple[Chunks, Chunks]:
        """X and K⁻, without the tokens that a document's start parts from the state."""
        if self.document is None:
            return x, k_down
        seen = x if in_place else self.scratch("x seen", *x.values.shape[2:])
        reaching = k_down if in_place else self.scratch("k seen", *k_down.values.shape[2:])
        torch.mul(x.values, self.sees.repeat(1, 1, 2, 1), out=seen.values)
        torch.mul(k_down.values, self.reaches, out=reaching.values)
        return seen, reaching

    def forget(self, state: Tensor, index: int) -> None:
        if self.cut[index]:
            state *= self.sees[index, :, -1:]

    def sum_onward(self, x: Tensor, at_end: Tensor, out: Tensor) -> None:
        """For each token, the sum of `x` [B, N, C, H·D] to the end of its document. `at_end` follows the block."""
        inside = self._mask("onward", lambda: self.visible.mT.to(x.dtype)) @ x
        later = self._once("later", lambda: self._ones(self.count).triu_().to(x.dtype))
        heads = torch.cat([inside[:, 1:, 0], at_end[:, None]], 1)
        if (document := self.document) is None:
            torch.add(inside, (later @ heads)[:, :, None], out=out)
            return
        last = document[:, :, -1:]
        next_first = torch.cat([document[:, 1:, 0], document[:, -1:, -1]], 1)
        carried = (later * (last == next_first[:, None])) @ heads
        torch.addcmul(inside, carried[:, :, None], (document == last)[..., None].to(x.dtype), out=out)


def blocks(
    tensors: Sequence[Tensor], starts: Tensor | None, chunk: int, *, backward: bool = False
) -> Iterator[tuple[ChunkBlock, Sequence[Tensor]]]:
    """Each block, with its part of each of `tensors` [B, T, H, D]."""
    if not tensors[0].numel():
        return
    parts = list(zip(*(x.unflatten(1, (-1, chunk)).split(_BLOCK_CHUNKS, 1) for x in tensors), strict=True))
    edges = [None] * len(parts) if starts is None else starts.unflatten(1, (-1, chunk)).split(_BLOCK_CHUNKS, 1)
    count = 0
    shared = dict[object, Any]()
    for part, own_starts in list(zip(parts, edges, strict=True))[:: -1 if backward else 1]:
        if part[0].shape[1] != count:
            count = part[0].shape[1]
            shared = {}
        yield ChunkBlock(part[0], own_starts, shared), part
