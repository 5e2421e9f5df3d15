"""The matmuls of the linear layers and the experts in training, with a backward pass that writes no needless tensor.

Compared with autograd's own matmul:

- A weight's gradient is added to the float32 sum in its `.grad` by the matmul that computes it.
- Weights that share an input add their terms of its gradient to one tensor.
- The input is saved before the product is computed, so a recomputation that needs only the input stops there.
- Each matmul is announced to the overlapped schedule, and the zero-bubble schedule may defer the weights' gradients.

That takes two nodes in the graph. `_WeightGradients` comes first and saves the input. `_Outputs` computes the products,
and its backward pass computes the input's gradient and hands the outputs' gradients on to the first node.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from k3train.config import Config
from k3train.kernels.matmul_hook import before_matmul
from k3train.kernels.products import DenseProducts, GroupedProducts, Products
from k3train.kernels.reference.quantize import unpacked_width
from k3train.model.backbone import DecoderLayer
from k3train.model.injection import HasMatmuls, HasTensorParallel, Matmuls
from k3train.model.k3 import K3
from k3train.model.mla import MLA
from k3train.model.moe import Experts
from k3train.parallel.pipeline.zero_bubble import DeferredWeights
from k3train.parallel.weight_gradients import gradient_dtype

Defer = Callable[[Callable[[], None]], None]
Precision = Callable[[Products], Products]
# Under FP8, a weight stays in bfloat16 if the model is wider than this many times its shorter side. In K3 those are the
# projections of KDA's forget and write gates.
_NARROW_RATIO = 16


def _plain(products: Products) -> Products:
    return products


class TrainingMatmuls(Matmuls):
    """One module's matmuls.

    Args:
        rows_per_token: The rows of its input for each of the rank's own tokens. With 0, no matmul is announced.
        defer: If given, it takes each call that computes a weight's gradient, to make it later.
        precision: Returns the products to use in place of the plain ones, such as those in FP8.
    """

    def __init__(self, rows_per_token: int, defer: Defer | None = None, precision: Precision = _plain) -> None:
        self._rows_per_token = rows_per_token
        self._defer = defer
        self._precision = precision

    def linear(self, x: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._multiply(self._precision(DenseProducts()), x, weights)

    def grouped(self, x: Tensor, stacks: Sequence[Tensor], counts: Tensor) -> Sequence[Tensor]:
        return self._multiply(self._precision(GroupedProducts(counts)), x, stacks)

    def _multiply(self, products: Products, x: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        # Copies of other ranks' experts are not announced, since not every rank has some. Their gradients are not
        # deferred, since they go to the owners within the backward pass.
        is_own = isinstance(weights[0], nn.Parameter)
        call = _Call(products, self._rows_per_token, self._defer) if is_own else _Call(products, 0, None)
        if not torch.is_grad_enabled():
            return call.outputs(x, weights)
        trained = [weight for weight in weights if weight.requires_grad]
        placeholders = _WeightGradients.apply(call, x.detach(), *trained) if trained else ()
        return _Outputs.apply(call, weights, x, *placeholders)


@dataclass(frozen=True, slots=True)
class _Call:
    """How the matmuls of one input run. `TrainingMatmuls` describes the last two fields."""

    products: Products
    rows_per_token: int
    defer: Defer | None

    def announce(self, weight: Tensor) -> None:
        if self.rows_per_token:
            before_matmul(self.rows_per_token * weight.shape[-2] * unpacked_width(weight))

    def outputs(self, x: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
        multiply = self.products.multiplier(_rows(x))
        outputs = []
        for weight in weights:
            self.announce(weight)
            outputs.append(multiply(weight).view(*x.shape[:-1], weight.shape[-2]))
        return tuple(outputs)

    def accumulate(self, weight: Tensor, x: Tensor, d_y: Tensor) -> None:
        """Adds one micro-batch's term to `weight.grad`."""
        self.announce(weight)
        weight.grad = self.products.add_weight_gradient(weight.grad, x, d_y, gradient_dtype(weight))


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)


class _WeightGradients(torch.autograd.Function):
    """Returns a placeholder for each weight's output: a tensor without values, which only receives its gradient."""

    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x)
        ctx.call = call
        # Copies of other ranks' experts are not held, so that they are freed between the passes.
        ctx.parameters = [weight for weight in weights if isinstance(weight, nn.Parameter)]
        rows = x.shape[:-1].numel()
        return tuple(x.new_empty_strided((rows, weight.shape[-2]), (0, 0)) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *d_ys: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        x = _rows(*ctx.saved_tensors)
        if not ctx.parameters:
            return None, None, *(call.products.add_weight_gradient(None, x, d_y, x.dtype) for d_y in d_ys)
        for parameter, d_y in zip(ctx.parameters, d_ys, strict=True):
            if call.defer:
                call.defer(partial(call.accumulate, parameter, x, d_y))
            else:
                call.accumulate(parameter, x, d_y)
        return (None,) * (2 + len(d_ys))


class _Outputs(torch.autograd.Function):
    """Returns x·weightᵀ for each weight. They come in a sequence, so that autograd asks for no gradients of them."""

    @staticmethod
    def forward(
        ctx: Any, call: _Call, weights: Sequence[Tensor], x: Tensor, *placeholders: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*(weights if x.requires_grad else ()))
        ctx.call = call
        ctx.is_trained = [weight.requires_grad for weight in weights]
        return call.outputs(x, weights)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        d_ys = list(map(_rows, d_outputs))
        d_x = None
        for weight, d_y in zip(ctx.saved_tensors, d_ys, strict=False):  # None were saved if x needs no gradient.
            call.announce(weight)
            d_x = call.products.add_input_gradient(d_x, d_y, weight)
        if d_x is not None:
            d_x = d_x.view(*d_outputs[0].shape[:-1], d_x.shape[1])
        return None, None, d_x, *itertools.compress(d_ys, ctx.is_trained)


def precision_of(config: Config, device: torch.device) -> Precision:
    """Returns the precision of the decoder layers' matmuls. Raises `InputError` if `device` lacks it."""
    if not config.train.fp8_matmuls:
        return _plain
    from k3train.kernels import float8  # torchao is optional.

    narrowest = config.model.hidden_size // _NARROW_RATIO
    return partial(float8.Float8Products, casts=float8.casts_for(device), narrowest=narrowest)


def apply_training_matmuls(model: K3, tp: int, deferred: DeferredWeights | None, precision: Precision = _plain) -> None:
    """Gives the model's linear layers and experts their `TrainingMatmuls`, under tensor parallelism of degree `tp`.

    Only those of the decoder layers get `precision`, and are announced: the vision tower's depend on a rank's images.
    """
    rows_per_token = _rows_per_token(model, tp)
    for module in model.modules():
        if isinstance(module, HasMatmuls):
            defer = partial(deferred.add, module) if deferred else None
            rows = rows_per_token.get(module, 0)
            module.matmuls = TrainingMatmuls(rows, defer, precision if rows else _plain)


def _rows_per_token(model: K3, tp: int) -> dict[nn.Module, int]:
    """Returns, for each module within a decoder layer, the rows of its input for each of the rank's own tokens."""
    rows: dict[nn.Module, int] = {}
    for module in model.modules():  # Outer modules come first, and inner ones overwrite their entries.
        if isinstance(module, DecoderLayer):
            rows |= dict.fromkeys(module.modules(), 1)
        elif module in rows and isinstance(module, HasTensorParallel):
            rows |= dict.fromkeys(module.modules(), tp)
            if isinstance(module, MLA):  # These two come before the gather.
                rows |= {module.q_a_proj: 1, module.kv_a_proj_with_mqa: 1}
        elif isinstance(module, Experts):
            rows[module] = model.config.num_experts_per_token
    return rows
