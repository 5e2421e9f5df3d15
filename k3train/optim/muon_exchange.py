"""Sends Muon's transfers point to point, in up to two hops.

In the first hop every transfer leaves its source, for its target or for its relay. In the second, the relays pass on
what they received. All that one rank has for another in a hop is one message. Sender and receiver both order its parts
by source, then by target, and then as the plan lists them.

A *transfer* is a slice of a weight's momentum or update, as `muon_plan.py` lists them. A *relay* is a third rank that
forwards it, so that no rank needs a connection to every other (`k3train.parallel.rank_grid`).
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
    """Sends transfers among `group`, as tensors of `dtype`."""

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
        """Sends the `leaving` transfers, receives the `arriving` ones, and passes on the `relayed`.

        `read` is called once for each leaving transfer's values, and `write` with each arriving transfer's.
        """
        rank = self.group.rank
        for transfer in leaving:
            if transfer.peer == rank:
                write(transfer, read(transfer))
        leaving = [transfer for transfer in leaving if transfer.peer != rank]
        direct = [transfer for transfer in arriving if transfer.peer != rank and transfer.relay is None]
        indirect = [transfer for transfer in arriving if transfer.relay is not None]
        self._second_hop(self._first_hop(leaving, direct, relayed, read, write), indirect, write)

    def _first_hop(
        self,
        leaving: Sequence[Transfer],
        direct: Sequence[Transfer],
        relayed: Sequence[Relayed],
        read: Callable[[Transfer], Tensor],
        write: Callable[[Transfer, Tensor], object],
    ) -> dict[int, Tensor]:
        """Runs the first hop, and returns the messages to relay in the second, by target."""

        def route(part: Transfer | Relayed) -> tuple[int, int]:
            return (part.peer, self.group.rank) if isinstance(part, Transfer) else (part.source, part.target)

        leaving = sorted(leaving, key=lambda transfer: (transfer.neighbour, transfer.peer))
        sent, slots = self._allocate_messages(
            [transfer.neighbour for transfer in leaving], [transfer.values for transfer in leaving]
        )
        for transfer, slot in zip(leaving, slots, strict=True):
            slot.view(transfer.size).copy_(read(transfer))
        incoming: list[Transfer | Relayed] = sorted([*direct, *relayed], key=route)
        received, slots = self._allocate_messages(
            [route(part)[0] for part in incoming], [part.values for part in incoming]
        )
        self.group.send_and_receive(sent, received)
        del sent

        onward: dict[int, list[Tensor]] = {}
        for part, slot in zip(incoming, slots, strict=True):
            if isinstance(part, Transfer):
                write(part, slot.view(part.size))
            else:
                onward.setdefault(part.target, []).append(slot)
        return {target: torch.cat(parts) for target, parts in onward.items()}

    def _second_hop(
        self, sent: dict[int, Tensor], indirect: Sequence[Transfer], write: Callable[[Transfer, Tensor], object]
    ) -> None:
        incoming = sorted(indirect, key=lambda transfer: (transfer.neighbour, transfer.peer))
        received, slots = self._allocate_messages(
            [transfer.neighbour for transfer in incoming], [transfer.values for transfer in incoming]
        )
        self.group.send_and_receive(sent, received)
        for transfer, slot in zip(incoming, slots, strict=True):
            write(transfer, slot.view(transfer.size))

    def _allocate_messages(self, ranks: list[int], sizes: list[int]) -> tuple[dict[int, Tensor], Sequence[Tensor]]:
        """Allocates one buffer for parts of `sizes`, sorted by their `ranks`. Returns its views by rank and by part."""
        if not ranks:
            return {}, []
        totals: Counter[int] = Counter()
        for rank, size in zip(ranks, sizes, strict=True):
            totals[rank] += size
        buffer = torch.empty(sum(sizes), dtype=self.dtype, device=self.device)
        return dict(zip(totals, buffer.split(list(totals.values())), strict=True)), buffer.split(sizes)
