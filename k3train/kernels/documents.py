"""Document boundaries in a packed batch, and the indices that operators derive from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from k3train.errors import InputError

_SHORTEST_BUCKET = 16  # All documents of up to this many tokens share one group.


@dataclass(frozen=True)
class Buckets:
    """Documents grouped by length and right-padded, so that each group is an ordinary batch for SDPA."""

    gather: list[Tensor]  # For each group, [documents, longest]: indices into the B·T tokens.
    real: list[Tensor]  # For each group, [documents, longest]: false on padding.
    scatter: Tensor  # [B·T]: each token's index in the groups, once they are flattened and concatenated.


@dataclass(frozen=True)
class Sequences:
    """The documents of all rows as the sequences of one long row, which is how other libraries take them."""

    edges: Tensor  # [sequences + 1]: cu_seqlens in int64, on the device.
    host_edges: Tensor  # The same on the host.
    firsts: Tensor  # [B]: the first sequence of each row.
    lasts: Tensor  # [B]: the last sequence of each row.
    longest: int  # The most tokens in a sequence.

    @property
    def count(self) -> int:
        return len(self.edges) - 1


class Documents:
    """The document boundaries of one micro-batch.

    `offsets` [B, T] gives each token's distance from the start of its document, so 0 marks a start. A row whose first
    offset is above 0 continues a document whose earlier tokens are elsewhere, such as on another context-parallel rank.

    `offsets` stays on the host, and `device` is where the derived tensors go. All layers share one instance, so no
    layer has to synchronize with the device to learn the boundaries.
    """

    def __init__(self, offsets: Tensor, device: torch.device) -> None:
        self.offsets = offsets
        self.device = device

    @classmethod
    def from_starts(cls, starts: Tensor, device: torch.device) -> Self:
        """Builds the boundaries from `starts` [B, T], which is true on each document's first token.

        Every row starts a document, whatever `starts` says of its first token.
        """
        positions = torch.arange(starts.shape[1])
        return cls(positions - torch.where(starts, positions, 0).cummax(1).values, device)

    @classmethod
    def from_cu_seqlens(
        cls, cu_seqlens: Tensor | Sequence[int] | None, rows: int, length: int, device: torch.device
    ) -> Self:
        """Builds the boundaries from cumulative document lengths over the `rows` × `length` tokens, row after row.

        Every row starts a document, so None gives one document for each row.
        """
        starts = torch.zeros(rows * length + 1, dtype=torch.bool)
        if cu_seqlens is not None:
            edges = torch.as_tensor(cu_seqlens).to("cpu", torch.long)
            is_list = edges.ndim == 1 and len(edges) >= 2
            spans_batch = is_list and edges[0] == 0 and edges[-1] == rows * length
            if not spans_batch or (edges.diff() < 0).any():
                raise InputError(
                    f"cu_seqlens must rise from 0 to the {rows * length} tokens of the batch, row after row; "
                    f"got {edges.flatten()[:8].tolist()}{'...' if edges.numel() > 8 else ''}"
                )
            starts[edges] = True
        return cls.from_starts(starts[:-1].view(rows, length), device)

    def part(self, row: int, tokens: slice) -> Documents:
        """Returns the boundaries of some tokens of one row. They share this batch's offsets on the device."""
        part = Documents(self.offsets[row : row + 1, tokens], self.device)
        part.device_offsets = self.device_offsets[row : row + 1, tokens]
        return part

    @cached_property
    def packed(self) -> bool:
        """Whether any document starts inside a row."""
        return bool((self.offsets[:, 1:] == 0).any())

    @cached_property
    def device_offsets(self) -> Tensor:
        """`offsets`, copied to the device once."""
        return self.offsets.to(self.device, non_blocking=True)

    @cached_property
    def sequences(self) -> Sequences:
        """The documents as sequences. All layers get the same tensors, by whose identity fla caches its indices."""
        starts = self.offsets == 0
        starts[:, 0] = True
        edges = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([starts.numel()])])
        ends = starts.sum(1).cumsum(0)
        on_device = partial(Tensor.to, device=self.device, non_blocking=True)
        firsts = on_device(ends - starts.sum(1))
        return Sequences(on_device(edges), edges, firsts, on_device(ends - 1), int(edges.diff().max()))

    @cached_property
    def buckets(self) -> Buckets:
        """The documents, grouped by the power of two that their length rounds up to.

        That gives few groups, and padding at most doubles the tokens.
        """
        starts = self.offsets == 0
        starts[:, 0] = True
        first = starts.flatten().nonzero()[:, 0]
        lengths = first.diff(append=torch.tensor([starts.numel()]))
        groups = lengths.clamp(min=_SHORTEST_BUCKET).double().log2().ceil()
        gather = []
        real = []
        filled = 0
        scatter = torch.empty(starts.numel(), dtype=torch.long)
        for group in groups.unique():
            members = groups == group
            steps = torch.arange(int(lengths[members].max()))
            inside = steps < lengths[members, None]
            # Padding repeats the document's own first token, so that no other document's values come near it.
            index = first[members, None] + steps * inside
            scatter[index[inside]] = filled + inside.flatten().nonzero()[:, 0]
            filled += index.numel()
            gather.append(index.to(self.device, non_blocking=True))
            real.append(inside.to(self.device, non_blocking=True))
        return Buckets(gather, real, scatter.to(self.device, non_blocking=True))
