"""Carries out one exchange of Muon's moves, in two hops.

In the first hop every move leaves its source, for its target or for its relay. In the second the relays pass on what
they got. All that one rank has for another in a hop is one message. Both order its parts by their sources, then by
their targets, and then as the plan has them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from k3train.optim.muon_plan import Relayed, Transfer
from k3train.parallel.group import Group


@dataclass(frozen=True)
class MuonExchange:
    """Moves travel among `group` as tensors of `dtype`."""

    group: Group
    dtype: torch.dtype
    device: torch.device

    def exchange(
        self,
        leaving: Sequence[Transfer],
        arriving: Sequence[Transfer],
        relayed: Sequence[Relayed],
        read: Callable[[Transfer], Tensor],
        write: Callable[[Transfer, Tensor], object],
    ) -> None:
        """Reads each `leaving` move once, writes each `arriving` one, and passes on the `relayed`."""
        me = self.group.rank
        for move in leaving:
            if move.peer == me:
                write(move, read(move))
        leaving = [move for move in leaving if move.peer != me]
        direct = [move for move in arriving if move.peer != me and move.relay is None]
        indirect = [move for move in arriving if move.relay is not None]
        self._second_hop(self._first_hop(leaving, direct, relayed, read, write), indirect, write)

    def _first_hop(
        self,
        leaving: Sequence[Transfer],
        direct: Sequence[Transfer],
        relayed: Sequence[Relayed],
        read: Callable[[Transfer], Tensor],
        write: Callable[[Transfer, Tensor], object],
    ) -> dict[int, Tensor]:
        """Gives the messages of the second hop, by target."""

        def route(part: Transfer | Relayed) -> tuple[int, int]:
            return (part.peer, self.group.rank) if isinstance(part, Transfer) else (part.source, part.target)

        leaving = sorted(leaving, key=lambda move: (move.neighbour, move.peer))
        sent, slots = self._messages([move.neighbour for move in leaving], [move.values for move in leaving])
        for move, slot in zip(leaving, slots, strict=True):
            slot.view(move.size).copy_(read(move))
        coming: list[Transfer | Relayed] = sorted([*direct, *relayed], key=route)
        received, slots = self._messages([route(part)[0] for part in coming], [part.values for part in coming])
        self.group.send_and_receive(sent, received)
        del sent

        onward: dict[int, list[Tensor]] = {}
        for part, slot in zip(coming, slots, strict=True):
            if isinstance(part, Transfer):
                write(part, slot.view(part.size))
            else:
                onward.setdefault(part.target, []).append(slot)
        return {target: torch.cat(parts) for target, parts in onward.items()}

    def _second_hop(
        self, sent: dict[int, Tensor], indirect: Sequence[Transfer], write: Callable[[Transfer, Tensor], object]
    ) -> None:
        coming = sorted(indirect, key=lambda move: (move.neighbour, move.peer))
        received, slots = self._messages([move.neighbour for move in coming], [move.values for move in coming])
        self.group.send_and_receive(sent, received)
        for move, slot in zip(coming, slots, strict=True):
            write(move, slot.view(move.size))

    def _messages(self, ranks: list[int], sizes: list[int]) -> tuple[dict[int, Tensor], Sequence[Tensor]]:
        """One buffer for parts of `sizes`, in the order of their `ranks`: as a message by rank, and as the parts."""
        if not ranks:
            return {}, []
        totals: Counter[int] = Counter()
        for rank, size in zip(ranks, sizes, strict=True):
            totals[rank] += size
        buffer = torch.empty(sum(sizes), dtype=self.dtype, device=self.device)
        return dict(zip(totals, buffer.split(list(totals.values())), strict=True)), buffer.split(sizes)
