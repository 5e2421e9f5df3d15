"""The segments of a sequence under context parallelism, and its documents as one rank sees them.

The split is the zigzag one: a sequence is cut into 2·cp equal segments, and rank r has segments r and 2·cp − 1 − r.
That gives every rank the same amount of causal attention.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.parallel.group import Group
from k3train.parallel.sequence_layout import segments_by_rank


def own_segments(group: Group) -> tuple[int, int]:
    """Returns the numbers of this rank's early and late segment."""
    return group.rank, 2 * group.size - 1 - group.rank


def _in_text_order(segments: Sequence[Tensor]) -> list[Tensor]:
    # Each rank's early segment is at an even index, and its late one follows. The late ones are in reverse order.
    return [*segments[0::2], *reversed(segments[1::2])]


def segments_in_order(gathered: Tensor) -> list[Tensor]:
    """Returns views [B, ...] of all ranks' segments `gathered` [cp, B, 2, ...], in the order of the text."""
    return _in_text_order([segment for pair in gathered.unbind() for segment in pair.unbind(1)])


def in_sequence_order(x: Tensor) -> Tensor:
    """Reorders the segments of `x` [B, 2·cp, ...] from the order of an all-gather to that of the text."""
    return torch.stack(_in_text_order(x.unbind(1)), 1)


def in_rank_order(x: Tensor) -> Tensor:
    """The inverse of `in_sequence_order`."""
    segments = x.unbind(1)
    return torch.stack([segments[n] for n in segments_by_rank(len(segments) // 2)], 1)


def gather_segments(x: Tensor, group: Group) -> Tensor:
    """All-gathers this rank's segments [B, 2, ...] as [B, 2·cp, ...], in the order of the text."""
    return in_sequence_order(group.stack(x).movedim(0, 1).flatten(1, 2))


class SplitDocuments(Documents):
    """The documents of whole sequences, which every rank knows, with views of them for this rank's segments."""

    def __init__(self, whole: Documents, group: Group) -> None:
        super().__init__(whole.offsets, whole.device)
        self._group = group
        self._openings: dict[int, Documents] = {}

    @cached_property
    def segments(self) -> Documents:
        """The documents with each of this rank's segments as a sequence: [2·B, T / (2·cp)]."""
        by_segment = self.offsets.unflatten(1, (2 * self._group.size, -1))
        return Documents(by_segment[:, own_segments(self._group)].flatten(0, 1), self.device)

    def openings(self, halo: int) -> Documents:
        """Returns the first `halo` tokens of `segments`, after as many positions for the tokens that precede them."""
        if halo not in self._openings:
            offsets = torch.nn.functional.pad(self.segments.offsets[:, :halo], (halo, 0))
            self._openings[halo] = Documents(offsets, self.device)
        return self._openings[halo]
