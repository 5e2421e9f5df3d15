"""Sends the tokens again in the backward pass, in place of saving their copies (``memory.dispatch=recompute``)."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from k3train.kernels.reference.permute import RowMap
from k3train.kernels.registry import ops
from k3train.parallel.expert.hop import Hop


class RepeatedDispatch:
    """A dispatch over `hops`, whose arrivals `by_slot` copies to the experts' order.

    The first hop is the slow one. It starts as soon as the gradient has made that hop, and so runs beside the
    gradient's next hop and the backward pass of the experts' last matmul, which needs no tokens.
    """

    def __init__(self, hops: Sequence[Hop], by_slot: RowMap) -> None:
        self._hops = hops
        self._by_slot = by_slot
        self._under_way: list[Callable[[], Tensor]] = []

    def start_with_gradient_of(self, x: Tensor, latent: Tensor) -> Tensor:
        """Returns `x`. When the backward pass has its gradient, the first hop starts from the tokens `latent`."""
        # Only the saved tensors that need the rows keep this object alive. If there are none, nothing is sent.
        return _CallInBackward.apply(x, latent.detach(), weakref.WeakMethod(self._start))

    def _start(self, latent: Tensor) -> None:
        self._under_way.append(self._hops[0].start_again(latent))

    def finish(self) -> Tensor:
        """Makes the remaining hops, and returns the rows of all experts."""
        rows = self._under_way.pop()()
        for hop in self._hops[1:]:
            rows = hop.start_again(rows)()
        return ops.spread(rows, self._by_slot)[0]


class _CallInBackward(torch.autograd.Function):
    """The identity on `x`, whose backward pass calls the weakly held `method` with `argument`.

    `argument` is saved through autograd, so that the memory policies apply to it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, argument: Tensor, method: weakref.WeakMethod[Callable[[Tensor], None]]) -> Tensor:
        ctx.save_for_backward(argument)
        ctx.method = method
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, d_x: Tensor) -> tuple[Tensor, None, None]:
        if method := ctx.method():
            method(*ctx.saved_tensors)
        return d_x, None, None
