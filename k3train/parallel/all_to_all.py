"""A differentiable all-to-all in two halves, so that other work can run while rows travel, forward and backward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor


class Transport(Protocol):
    """What moves the rows. A `Group` is one, and a faster one needs only this method.

    It gives a new tensor, with storage of its own, that holds the arriving rows once the returned call is over.
    """

    def begin_all_to_all(self, x: Tensor, send: list[int], receive: list[int]) -> tuple[Tensor, Callable[[], Any]]: ...


def start_exchange(transport: Transport, x: Tensor, send: list[int], receive: list[int]) -> Callable[[], Tensor]:
    """Sends `send[r]` rows of `x` to each rank r. The returned call waits and gives the rows that came, by rank."""
    flight = _Flight(transport, send, receive)
    ticket = _Start.apply(x, flight)
    return lambda: _Wait.apply(ticket, flight)


class _Flight:
    def __init__(self, transport: Transport, send: list[int], receive: list[int]) -> None:
        self._transport = transport
        self._sizes = (send, receive)
        self._under_way: list[tuple[Tensor, Callable[[], Any]]] = []

    def depart(self, x: Tensor, backward: bool) -> Tensor:
        """Gives an empty tensor, which orders the two halves in the graph while the rows travel beside it."""
        self._under_way.append(self._transport.begin_all_to_all(x, *self._sizes[:: -1 if backward else 1]))
        return x.new_empty(0)

    def land(self) -> Tensor:
        arriving, wait = self._under_way.pop()
        wait()
        return arriving


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, flight: _Flight) -> Tensor:
        ctx.flight = flight
        return flight.depart(x, backward=False)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.flight.land(), None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, flight: _Flight) -> Tensor:
        ctx.flight = flight
        return flight.land()

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None]:
        return ctx.flight.depart(d_y, backward=True), None
