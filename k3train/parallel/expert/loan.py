"""Copies hot experts to the ranks that help with them.

The copies exist only while their layer computes: they are freed after the forward pass and fetched again for the
backward pass. So all layers and micro-batches share the same spare memory, which one rank's experts bound.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from k3train.parallel.exchange import Transport, start_exchange


class ExpertLoan:
    """`quota` [R, E], on the host, says how many of each expert's pairs each rank computes."""

    def __init__(self, quota: Tensor, me: int, transport: Transport, device: torch.device) -> None:
        ranks = len(quota)
        away = quota.view(ranks, ranks, -1) * (1 - torch.eye(ranks, dtype=quota.dtype))[..., None]  # [taker, home, e]
        self.borrowed = away[me].flatten().nonzero()[:, 0]
        self.rows = int(away[me].sum())
        self._lent = away[:, me].nonzero()[:, 1].to(device, non_blocking=True)
        self._sizes = away[:, me].count_nonzero(1).tolist(), away[me].count_nonzero(1).tolist()
        self._transport = transport
        self._stacks: Sequence[Tensor] = ()
        self._copies: list[Tensor] = []

    def start(self, stacks: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """A copy's gradient returns home by the same exchange."""
        self._stacks = stacks
        waits = [start_exchange(self._transport, stack.index_select(0, self._lent), *self._sizes) for stack in stacks]

        def wait() -> list[Tensor]:
            copies = [wait_for_one() for wait_for_one in waits]
            self._copies = [copy.data for copy in copies]  # The same storage, outside the graph.
            return copies

        return wait

    def finish(self, output: Tensor) -> Tensor:
        for copy in self._copies:
            copy.untyped_storage().resize_(0)
        return _BeforeBackward.apply(output, self)

    def fetch_again(self) -> None:
        """Into the storage that the backward pass has saved."""
        begin = self._transport.begin_all_to_all
        transfers = [begin(stack.detach().index_select(0, self._lent), *self._sizes) for stack in self._stacks]
        for copy, (arriving, wait) in zip(self._copies, transfers, strict=True):
            wait()
            copy.untyped_storage().resize_(arriving.nbytes)
            copy.copy_(arriving)
        self._copies = []


class _BeforeBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, loan: ExpertLoan) -> Tensor:
        ctx.loan = loan
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, None]:
        ctx.loan.fetch_again()
        return d_output, None
