"""Differentiable collectives with a separate start and wait, so that compute overlaps them in both passes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

# Starts a collective on a tensor. Returns the buffer of its result, and a call that waits.
Begin = Callable[[Tensor], tuple[Tensor, Callable[[], Any]]]


class Transport(Protocol):
    """A backend for all-to-all. `Group` is one; another needs only this method."""

    def begin_all_to_all(self, x: Tensor, send: list[int], receive: list[int]) -> tuple[Tensor, Callable[[], Any]]:
        """Starts sending `send[r]` rows of `x` to each rank r, and receiving `receive[r]` rows from it.

        Returns a new tensor with storage of its own, and a call that waits until that holds the received rows.
        """


def start_exchange(transport: Transport, x: Tensor, send: list[int], receive: list[int]) -> Callable[[], Tensor]:
    """Starts sending `send[r]` rows of `x` to each rank r. Returns a call that waits and gives the rows received."""
    return start_collective(
        x,
        lambda rows: transport.begin_all_to_all(rows, send, receive),
        lambda d_rows: transport.begin_all_to_all(d_rows, receive, send),
    )


def start_collective(x: Tensor, begin: Begin, begin_backward: Begin) -> Callable[[], Tensor]:
    """Starts ``begin(x)``, and returns a call that waits and gives the result.

    The backward pass starts `begin_backward` where the forward pass waited, and waits where that one started.
    """
    exchange = _Exchange(begin, begin_backward)
    placeholder = _Start.apply(x, exchange)
    return lambda: _Wait.apply(placeholder, exchange)


class _Exchange:
    """The state that `_Start` and `_Wait` share. In the backward pass they swap roles, and the rows flow back."""

    def __init__(self, begin: Begin, begin_backward: Begin) -> None:
        self._begin = begin
        self._begin_backward = begin_backward
        self._under_way: list[tuple[Tensor, Callable[[], Any]]] = []

    def start(self, x: Tensor, backward: bool) -> Tensor:
        """Starts the transfer. Returns an empty tensor, which only links the two halves in the autograd graph."""
        begin = self._begin_backward if backward else self._begin
        self._under_way.append(begin(x))
        return x.new_empty(0)

    def wait_for_rows(self) -> Tensor:
        arriving, wait = self._under_way.pop()
        wait()
        return arriving


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.start(x, backward=False)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.exchange.wait_for_rows(), None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.wait_for_rows()

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None]:
        return ctx.exchange.start(d_y, backward=True), None
