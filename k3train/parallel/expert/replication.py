"""Copies hot experts to the ranks that help with them.

The copies exist only while their layer computes: they are freed after the forward pass and fetched again for the
backward pass. So all layers and micro-batches share the same spare memory, which one rank's experts bound.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from k3train.parallel.activations.saved_tensors import open_ledger
from k3train.parallel.all_to_all import Transport, start_exchange


class ExpertReplicas:
    """`quota` [R, E], on the host, says how many of each expert's pairs each rank computes."""

    def __init__(self, quota: Tensor, me: int, transport: Transport, device: torch.device) -> None:
        ranks = len(quota)
        away = quota.view(ranks, ranks, -1) * (1 - torch.eye(ranks, dtype=quota.dtype))[..., None]  # [taker, home, e]
        self.borrowed = away[me].flatten().nonzero()[:, 0]
        self.rows = int(away[me].sum())
        self._lent = away[:, me].nonzero()[:, 1].to(device, non_blocking=True)
        self._sizes = away[:, me].count_nonzero(1).tolist(), away[me].count_nonzero(1).tolist()
        self._transport = transport

    def start(self, stacks: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """A copy's gradient returns home by the same exchange."""
        waits = [self._lend(stack) for stack in stacks]

        def wait() -> list[Tensor]:
            copies = [wait_for_one() for wait_for_one in waits]
            if ledger := open_ledger():
                for copy, stack in zip(copies, stacks, strict=True):
                    ledger.remake_from(copy, lambda stack: self._lend(stack)(), stack)
            return copies

        return wait

    def _lend(self, stack: Tensor) -> Callable[[], Tensor]:
        return start_exchange(self._transport, stack.index_select(0, self._lent), *self._sizes)
