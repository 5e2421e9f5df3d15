"""One hop of a dispatch: an all-to-all that sends a row once to each peer that needs it, and the way back.

A row travels with its *choices* [2k]: its token's k routing weights, and then the slots of those k pairs. `plan.py`
says what a slot is. The slots are exact as floats, and this way they need no all-to-all of their own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from k3train.kernels.reference.permute import RowMap
from k3train.kernels.registry import ops
from k3train.parallel.all_to_all import Begin, Transport, start_collective, start_exchange
from k3train.parallel.expert.plan import Splits, distinct


def as_choices(weights: Tensor, slots: Tensor) -> Tensor:
    dtype = torch.promote_types(weights.dtype, torch.float32)
    return torch.cat([weights.to(dtype), slots.to(dtype)], 1)


def slots_among(choices: Tensor, wanted: range) -> Tensor:
    """Returns the index [rows, k] of each chosen slot in `wanted`, or ``len(wanted)`` if it is not there."""
    slots = choices[:, choices.shape[1] // 2 :].int() - wanted.start
    return slots.masked_fill_(slots < 0, len(wanted)).clamp_(max=len(wanted))


class Hop(Protocol):
    """One hop of one layer's dispatch, for one micro-batch. `start` is called first."""

    def start(self, rows: Tensor, choices: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
        """Starts sending `rows` and their `choices`. Returns a call that waits, and gives those that have arrived."""

    def start_again(self, rows: Tensor) -> Callable[[], Tensor]:
        """Starts sending the same `rows` the same way, without their choices and with no gradient."""

    def send_back(self, results: Tensor, behind_gradient: Callable[[], None]) -> Tensor:
        """Sends the `results` of the rows that arrived back. Returns their sum for each row that left this rank.

        The backward pass calls `behind_gradient` once it has started this hop, and before it waits.
        """


def followed_by(begin: Begin, call: Callable[[], None]) -> Begin:
    """Returns a `Begin` that makes `call` once `begin` has started its collective."""

    def begin_and_call(x: Tensor) -> tuple[Tensor, Callable[[], Any]]:
        under_way = begin(x)
        call()
        return under_way

    return begin_and_call


class AllToAllHop:
    """A `Hop` over `transport`, whose ranks serve equal and consecutive parts of `slots`."""

    def __init__(self, transport: Transport, slots: range, splits: Splits) -> None:
        self._transport = transport
        self._slots = slots
        self._splits = splits

    def start(self, rows: Tensor, choices: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
        peer_count = len(self._splits.send)
        peers = distinct(slots_among(choices, self._slots) // (len(self._slots) // peer_count), peer_count)
        by_peer = peers.flatten().argsort(stable=True)[: sum(self._splits.send)]
        self._row_map = RowMap.of(by_peer // peers.shape[1], len(rows))
        # The choices have their own all-to-all. Joining them to the rows would copy every row twice more.
        wait_for_rows = self.start_again(rows)
        wait_for_choices = self.start_again(choices)
        return lambda: (wait_for_rows(), wait_for_choices())

    def start_again(self, rows: Tensor) -> Callable[[], Tensor]:
        (copies,) = ops.spread(rows, self._row_map)
        return start_exchange(self._transport, copies, self._splits.send, self._splits.receive)

    def send_back(self, results: Tensor, behind_gradient: Callable[[], None]) -> Tensor:
        begin = self._transport.begin_all_to_all
        send, receive = self._splits
        begin_gradient = followed_by(lambda d_rows: begin(d_rows, send, receive), behind_gradient)
        returned = start_collective(results, lambda rows: begin(rows, receive, send), begin_gradient)()
        return ops.collect([returned], self._row_map)
