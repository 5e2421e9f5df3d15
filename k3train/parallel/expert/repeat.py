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

    Each hop starts right behind the gradient's same hop, at `start_next_hop`. So the hop across nodes runs beside the
    gradient's hop within the node, and the last hop beside the backward pass of the experts' last matmul.

    Only the saved tensors that need the rows should keep this object alive. If there are none, nothing is sent.
    """

    def __init__(self, hops: Sequence[Hop], by_slot: RowMap) -> None:
        self._hops_left = list(hops)
        self._by_slot = by_slot
        self._wait_for_rows: list[Callable[[], Tensor]] = []

    def save_tokens(self, output: Tensor, latent: Tensor) -> Tensor:
        """Returns the layer's `output`, whose backward pass hands this object the tokens `latent`."""
        return _CallInBackward.apply(output, latent.detach(), weakref.WeakMethod(self._take_tokens))

    def _take_tokens(self, latent: Tensor) -> None:
        self._wait_for_rows.append(lambda: latent)

    def start_next_hop(self) -> None:
        rows = self._wait_for_rows.pop()()
        self._wait_for_rows.append(self._hops_left.pop(0).start_again(rows))

    def finish(self) -> Tensor:
        """Waits for the last hop, and returns the rows of all experts."""
        assert not self._hops_left
        return ops.spread(self._wait_for_rows.pop()(), self._by_slot)[0]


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
