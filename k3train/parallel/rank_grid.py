"""Routes Muon's messages over a grid of ranks, to bound the number of peers that one rank exchanges with.

NCCL keeps sockets, queue pairs and buffers for every peer, and a matrix may be sharded over thousands of ranks. So the
ranks of a stage are arranged in a grid, and each exchanges only with its own row and column. Any other message passes
through a relay: the rank in the row of the matrix's owner and the column of the shard's holder.

A matrix's *owner* is the rank that orthogonalizes it, and a *holder* is any rank with a shard of it.
"""

from __future__ import annotations

from dataclasses import dataclass

# A stage of up to this many ranks is one column, and needs no relays.
MOST_ROWS = 128
NODE_RANKS = 8


@dataclass(frozen=True)
class RankGrid:
    """`ranks` ranks in rows of `width`. Those that do not fill a row are added to the last one."""

    ranks: int
    width: int

    @classmethod
    def of(cls, ranks: int) -> RankGrid:
        """Returns the grid for a stage of `ranks`.

        Each row is one node, so that one hop is on NVLink, unless that would make too many rows.
        """
        if ranks <= MOST_ROWS:
            return cls(ranks, 1)
        width = NODE_RANKS
        while ranks // width > max(MOST_ROWS, 2 * width):
            width *= 2
        return cls(ranks, width)

    def row(self, rank: int) -> range:
        last_start = (self.ranks // self.width - 1) * self.width
        start = rank - rank % self.width
        return range(start, start + self.width) if start < last_start else range(last_start, self.ranks)

    def column(self, rank: int) -> range:
        return range(rank % self.width, self.ranks, self.width)

    def peers(self, rank: int) -> list[int]:
        """Returns all the ranks that `rank` may exchange with."""
        return sorted({*self.row(rank), *self.column(rank)} - {rank})

    def relay(self, holder: int, owner: int) -> int | None:
        """Returns the rank that passes on messages between these two, or None if they exchange directly."""
        row = self.row(owner)
        if holder in row or holder % self.width == owner % self.width:
            return None
        return row.start + holder % self.width
