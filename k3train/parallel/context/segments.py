"""The segments of a sequence under context parallelism, and its documents as one rank sees them.

The split is the zigzag one: a sequence is cut into 2·cp equal segments, and rank r has segments r and 2·cp − 1 − r.
That gives every rank the same amount of causal attention.
"""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.parallel.group import Group
from k3train.parallel.sequence_layout import segments_by_rank


def own_segments(group: Group) -> tuple[int, int]:
    """Returns the numbers of this rank's early and late segment."""
    return group.rank, 2 * group.size - 1 - group.rank


def in_sequence_order(x: Tensor, ranks: int) -> Tensor:
    """Reorders the segments of `x` [B, 2·ranks, ...] from the order of an all-gather to that of the text."""
    # Each rank's early segment is at an even index, and its late one follows. The late ones are in reverse order.
    return torch.cat([x[:, 0::2], x[:, 1::2].flip(1)], 1) if ranks > 1 else x


def in_rank_order(x: Tensor, ranks: int) -> Tensor:
    """The inverse of `in_sequence_order`."""
    return x[:, segments_by_rank(ranks)]


def gather_segments(x: Tensor, group: Group) -> Tensor:
    """All-gathers this rank's segments [B, 2, ...] as [B, 2·cp, ...], in the order of the text."""
    return in_sequence_order(group.stack(x).movedim(0, 1).flatten(1, 2), group.size)


class SplitDocuments(Documents):
    """The documents of whole sequences, which every rank knows, with views of them for this rank's segments."""

    def __init__(self, whole: Documents, group: Group) -> None:
        super().__init__(whole.offsets, whole.device)
        self._group = group
        self._haloed: dict[int, Documents] = {}

    @cached_property
    def segments(self) -> Documents:
        """The documents with each of this rank's segments as a sequence: [2·B, T / (2·cp)]."""
        by_segment = self.offsets.unflatten(1, (2 * self._group.size, -1))
        return Documents(by_segment[:, own_segments(self._group)].flatten(0, 1), self.device)

    def haloed(self, halo: int) -> Documents:
        """Returns `segments` with `halo` positions before each, for the preceding tokens that a convolution reads."""
        if halo not in self._haloed:
            self._haloed[halo] = Documents(torch.nn.functional.pad(self.segments.offsets, (halo, 0)), self.device)
        return self._haloed[halo]
