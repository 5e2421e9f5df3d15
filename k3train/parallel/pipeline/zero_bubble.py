"""Splits the backward pass for the zero-bubble schedule: input gradients come first, and weight gradients later.

Each matmul runs on a detached weight, so that autograd computes only the gradient of its input. A node on its output
catches the output's gradient, and queues a call that computes the weight's gradient when the schedule asks for it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from k3train.kernels.cpu import linear
from k3train.kernels.reference.grouped_linear import grouped_linear, grouped_weight_gradient
from k3train.model.layers import Linear
from k3train.model.moe import Experts

# For each module, the calls that add its deferred weight gradients.
DeferredWork = dict[nn.Module, list[Callable[[], None]]]


def _linear_weight_gradient(x: Tensor, d_y: Tensor) -> Tensor:
    return linear(d_y.flatten(0, -2).T, x.flatten(0, -2).T)


class DeferredWeights:
    """Replaces the matmuls of a model's linear layers and experts by ones that queue their weight gradients."""

    def __init__(self, model: nn.Module) -> None:
        self._queue: DeferredWork = {}
        for module in model.modules():
            if isinstance(module, Linear):
                module.matmul = partial(self._matmul, module, linear, _linear_weight_gradient)
            elif isinstance(module, Experts):
                module.matmul = partial(self._matmul, module, grouped_linear, grouped_weight_gradient)

    def take(self) -> DeferredWork:
        """Returns and forgets the work that backward passes have queued since the last call."""
        queue = self._queue
        self._queue = {}
        return queue

    def _matmul(
        self,
        module: nn.Module,
        forward: Callable[..., Tensor],
        gradient: Callable[..., Tensor],
        x: Tensor,
        weight: Tensor,
        *rest: Tensor,
    ) -> Tensor:
        """Returns ``forward(x, weight, *rest)``, whose backward pass queues ``gradient(x, d_y, *rest)``."""
        needs_both_gradients = torch.is_grad_enabled() and x.requires_grad and weight.requires_grad
        # Balanced expert parallelism also computes with temporary copies of other ranks' experts, which are not
        # parameters. Their gradients cannot be deferred, because they are sent to the owners within the backward pass.
        if not (needs_both_gradients and isinstance(weight, nn.Parameter)):
            return forward(x, weight, *rest)

        def accumulate(x: Tensor, d_y: Tensor) -> None:
            d_weight = gradient(x, d_y, *rest)
            weight.grad = d_weight.contiguous() if weight.grad is None else weight.grad.add_(d_weight)

        def defer(x: Tensor, d_y: Tensor) -> None:
            self._queue.setdefault(module, []).append(partial(accumulate, x, d_y))

        # Detached, so that autograd skips the weight's gradient. It is wrapped as a parameter because the saved-tensor
        # hooks would otherwise take it for an activation, and might offload it or round it to FP8.
        constant = nn.Parameter(weight.detach(), requires_grad=False)
        return _DeferWeightGradient.apply(forward(x, constant, *rest), x.detach(), defer)


class _DeferWeightGradient(torch.autograd.Function):
    """The identity on `y`, whose backward pass calls ``defer(x, d_y)``.

    `x` is saved through autograd, so that recomputation, FP8 storage and offload apply to it as to any activation.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, defer: Callable[[Tensor, Tensor], None]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.defer = defer
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None, None]:
        ctx.defer(*ctx.saved_tensors, d_y)
        return d_y, None, None
