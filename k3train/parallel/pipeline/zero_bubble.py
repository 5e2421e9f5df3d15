"""Splits a backward pass for the zero-bubble schedule: weight gradients wait, while input gradients move on."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from k3train.kernels.cpu import linear
from k3train.kernels.reference.experts import grouped_linear, grouped_weight_gradient
from k3train.model.layers import Linear
from k3train.model.moe import Experts

Work = dict[nn.Module, list[Callable[[], None]]]


def _linear_weight_gradient(x: Tensor, d_y: Tensor) -> Tensor:
    return linear(d_y.flatten(0, -2).T, x.flatten(0, -2).T)


class DeferredWeights:
    def __init__(self, model: nn.Module) -> None:
        self._queue: Work = {}
        for module in model.modules():
            if isinstance(module, Linear):
                module.product = partial(self._product, module, linear, _linear_weight_gradient)
            elif isinstance(module, Experts):
                module.product = partial(self._product, module, grouped_linear, grouped_weight_gradient)

    def take(self) -> Work:
        """What the backward passes since the last call left to do."""
        queue = self._queue
        self._queue = {}
        return queue

    def _product(
        self,
        module: nn.Module,
        forward: Callable[..., Tensor],
        gradient: Callable[..., Tensor],
        x: Tensor,
        weight: Tensor,
        *rest: Tensor,
    ) -> Tensor:
        # A borrowed expert is no parameter: its gradient has to travel home within the backward pass.
        if not (
            torch.is_grad_enabled() and x.requires_grad and weight.requires_grad and isinstance(weight, nn.Parameter)
        ):
            return forward(x, weight, *rest)

        def accumulate(x: Tensor, d_y: Tensor) -> None:
            d_weight = gradient(x, d_y, *rest)
            weight.grad = d_weight.contiguous() if weight.grad is None else weight.grad.add_(d_weight)

        def defer(x: Tensor, d_y: Tensor) -> None:
            self._queue.setdefault(module, []).append(partial(accumulate, x, d_y))

        # Still a parameter, so that no memory policy takes it for an activation.
        constant = nn.Parameter(weight.detach(), requires_grad=False)
        return _Deferring.apply(forward(x, constant, *rest), x.detach(), defer)


class _Deferring(torch.autograd.Function):
    """Passes `y` on. `x` is saved like any activation, under its memory policy."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, defer: Callable[[Tensor, Tensor], None]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.defer = defer
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None, None]:
        ctx.defer(*ctx.saved_tensors, d_y)
        return d_y, None, None
