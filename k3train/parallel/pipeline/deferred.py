"""Splits a backward pass for the zero-bubble schedule: weight gradients wait, while input gradients move on."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from k3train.kernels.experts import grouped_linear, grouped_weight_gradient
from k3train.model.layers import Linear
from k3train.model.moe import Experts

Work = dict[nn.Module, list[Callable[[], None]]]


def _linear_weight_gradient(x: Tensor, d_y: Tensor) -> Tensor:
    return d_y.flatten(0, -2).T @ x.flatten(0, -2)


class DeferredWeights:
    def __init__(self, model: nn.Module) -> None:
        self._queue: Work = {}
        for module in model.modules():
            if isinstance(module, Linear):
                module.product = partial(self._product, module, F.linear, _linear_weight_gradient)
            elif isinstance(module, Experts):
                module.product = partial(self._product, module, grouped_linear, grouped_weight_gradient)

    def take(self) -> Work:
        """What the backward passes since the last call left to do."""
        queue, self._queue = self._queue, {}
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
        # A borrowed expert is no leaf: its gradient has to travel home within the backward pass.
        if not (torch.is_grad_enabled() and x.requires_grad and weight.is_leaf):
            return forward(x, weight, *rest)
        y, saved = forward(x, weight.detach(), *rest), [x.detach()]

        def accumulate(d_y: Tensor) -> None:
            d_weight = gradient(saved.pop(), d_y, *rest)
            weight.grad = d_weight.contiguous() if weight.grad is None else weight.grad.add_(d_weight)

        y.register_hook(lambda d_y: self._queue.setdefault(module, []).append(partial(accumulate, d_y)))
        return y
