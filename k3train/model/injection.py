"""The injection points of tensor parallelism, the matmuls and the activation policies (checkpointing, FP8, offload).

The modules call these objects where a parallel layout or a policy has work to do. The classes here do none, so a model
that is left alone is a plain model on one device. `k3train.parallel` assigns subclasses to the modules' attributes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

from torch import Tensor

from k3train.kernels.cpu import linear
from k3train.kernels.reference.grouped_linear import grouped_linear
from k3train.kernels.registry import ops

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])


class TensorParallel:
    """The two collectives around a tensor-parallel module. On one rank both are the identity.

    Each has a form that only starts it, and returns a call that waits for the result. Work between the two overlaps the
    collective, in both passes.
    """

    def start_gather(self, x: Tensor) -> Callable[[], Tensor]:
        return lambda: x

    def start_reduce_scatter(self, y: Tensor) -> Callable[[], Tensor]:
        return lambda: y

    def gather(self, x: Tensor) -> Tensor:
        """All-gathers the sequence: this rank's tokens [B, T / tp, d] to all tokens [B, T, d]."""
        return self.start_gather(x)()

    def reduce_scatter(self, y: Tensor) -> Tensor:
        """Sums the ranks' partial outputs [B, T, d], and returns this rank's tokens of the sum [B, T / tp, d]."""
        return self.start_reduce_scatter(y)()


class HasTensorParallel:
    """A module whose weights tensor parallelism divides, and whose forward pass therefore calls `tp`."""

    tp = TensorParallel()


class Matmuls:
    """Multiplies one input by one or more weights, and returns an output for each. This one leaves it to autograd."""

    def linear(self, x: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns x·weightᵀ [..., out], for `x` [..., in] and each weight [out, in]."""
        return [linear(x, weight) for weight in weights]

    def grouped(self, x: Tensor, stacks: Sequence[Tensor], counts: Tensor) -> Sequence[Tensor]:
        """Applies each expert's matrix in each stack [E, out, in] to its `counts` [E] rows of `x` [pairs, in]."""
        return [grouped_linear(x, stack, counts) for stack in stacks]


class HasMatmuls:
    """A module that multiplies by its weights through `matmuls`."""

    matmuls = Matmuls()


class ActivationPolicy:
    """Decides how activations are kept for the backward pass. This one leaves them to autograd.

    Each method that takes a `function` returns ``function(*arguments)``. A policy that recomputes calls the function
    again in the backward pass, so every activation that the function reads must be among the arguments.
    """

    def sublayer(self, kind: str, function: Callable[..., T], *arguments: Any) -> T:
        """Runs a sublayer under the policy ``memory.<kind>``."""
        return function(*arguments)

    def elementwise(self, function: Callable[..., T], *arguments: Any, allow_fp8: bool = True) -> T:
        """Runs an operation that is cheap to repeat, under the policy ``memory.elementwise``."""
        return function(*arguments)

    def situ_glu(self, inputs: Sequence[Tensor], caps: tuple[float, float], weights: Tensor | None = None) -> Tensor:
        """Runs SiTU-GLU as an elementwise operation, on the gate and up projections in `inputs`."""
        return self.elementwise(ops.situ_glu, *inputs, *caps, weights)

    def matmul(self, function: Callable[[Tensor, Sequence[Tensor]], T], x: Tensor, weights: Sequence[Tensor]) -> T:
        """Runs matmuls whose input and outputs may be stored in FP8."""
        return function(x, weights)

    def dispatch(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Runs the operation that copies tokens to their experts, under the policy ``memory.dispatch``."""
        return function(*arguments)

    def once(self, function: Callable[[], T]) -> T:
        """Makes a decision, such as the router's choice of experts, that a recomputation must reuse and not repeat."""
        return function()

    def is_recomputing(self) -> bool:
        """Returns whether the caller is being run again, and so must add nothing to the step's statistics."""
        return False

    def stored_as(self, kind: str) -> AbstractContextManager[None]:
        """Returns a context whose saved tensors are stored as those of `kind`, but are never recomputed."""
        return nullcontext()


class HasActivationPolicy:
    """A module, or a part of one, that runs its operations through `activations`."""

    activations = ActivationPolicy()


def sublayer(kind: str) -> Callable[[Method], Method]:
    """Decorates a module's method, so that it runs under the policy ``memory.<kind>``.

    A subclass inherits the policy with the method. If it replaces the method without calling `super()`, it decorates
    its own.
    """

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def under_policy(self: Any, *arguments: Any) -> Any:
            return self.activations.sublayer(kind, functools.partial(method, self), *arguments)

        return cast(Method, under_policy)

    return decorate
