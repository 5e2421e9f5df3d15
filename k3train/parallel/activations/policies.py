"""Applies the config's ``memory`` section to a pipeline stage. docs/memory.md says what each kind of activation is.

The model's modules announce their sublayers and operations to an `ActivationPolicy`. `MemoryPolicy` is the one that
acts on that, through the `SavedTensorManager` of the forward pass that is under way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from k3train.config.memory import KINDS, MemoryConfig
from k3train.kernels.reference.fp8 import BLOCK
from k3train.kernels.registry import ops
from k3train.model.injection import ActivationPolicy, HasActivationPolicy
from k3train.model.kda import KDACore
from k3train.model.mla import MLA
from k3train.model.moe import LatentMoE
from k3train.parallel.activations.recompute import is_recomputing, once
from k3train.parallel.activations.saved_tensors import (
    SavedTensorManager,
    active_manager,
    managed_by,
    mark_recomputable,
)
from k3train.parallel.activations.window import OffloadWindow

T = TypeVar("T")


class MemoryPolicy(ActivationPolicy):
    """Keeps, recomputes, rounds to FP8 or offloads each kind of activation, as `memory` says.

    It acts only within `run_stage` and while gradients are enabled. Elsewhere every call is a plain call. The
    stages of one rank share a `window`.
    """

    def __init__(self, memory: MemoryConfig, window: OffloadWindow | None = None) -> None:
        self._memory = memory
        self._window = window or OffloadWindow(memory.offload_window)
        policies = {memory.policy(kind) for kind in KINDS if kind != "dispatch"}
        # The default keeps all but the dispatched tokens. Only the experts' saved tensors then pass through Python.
        self._experts_only = policies == {"keep"}
        self._uses_fp8 = any("fp8" in policy for policy in policies)

    def run_stage(self, forward: Callable[..., T], *arguments: Any) -> T:
        """Runs one forward pass of a pipeline stage, with a manager of its own for the tensors that it saves."""
        if not torch.is_grad_enabled():
            return forward(*arguments)
        manager = SavedTensorManager(self._memory, self._window)
        manager.claim(arguments, "keep")  # The pipeline holds a stage's inputs in any case.
        with managed_by(manager), nullcontext() if self._experts_only else manager.saving("keep"):
            outputs = forward(*arguments)
        manager.close(outputs)
        return outputs

    def _manager(self, kind: str) -> SavedTensorManager | None:
        """Returns the manager for activations of `kind`, or None if they are left to autograd."""
        if self._experts_only and kind not in ("experts", "dispatch"):
            return None
        return active_manager() if torch.is_grad_enabled() else None

    def sublayer(self, kind: str, function: Callable[..., T], *arguments: Any) -> T:
        manager = self._manager(kind)
        if manager is None:
            return function(*arguments)
        manager.next_sublayer()
        policy = self._memory.policy(kind)
        if policy != "recompute":
            with manager.saving(policy):
                return function(*arguments)
        manager.allow_fp8(arguments)
        manager.claim(arguments, self._memory.stored("vision" if kind == "vision" else "residuals"))
        return manager.recompute(function, arguments, drop_results=False)

    def elementwise(self, function: Callable[..., T], *arguments: Any, allow_fp8: bool = True) -> T:
        """Runs a cheap operation, whose results and intermediates follow the policy ``memory.elementwise``.

        Its arguments follow the policy of the sublayer around it.
        """
        manager = self._manager("elementwise")
        if manager is None:
            return function(*arguments)
        policy = self._memory.policy("elementwise")
        manager.claim(arguments)
        if allow_fp8:
            manager.allow_fp8(arguments)
        if policy == "recompute":
            # Weights are copied because FSDP may have freed them by the time of the recomputation. MLA's expansion of
            # its latents has a weight too large to copy. It is the only operation with weights that refuses FP8, so
            # `allow_fp8` also tells it apart.
            return manager.recompute(function, arguments, drop_results=True, copy_weights=allow_fp8)
        with manager.saving(policy):
            results = function(*arguments)
        manager.claim(results, policy)
        if allow_fp8:
            manager.allow_fp8(results)
        return results

    def situ_glu(self, inputs: Sequence[Tensor], caps: tuple[float, float], weights: Tensor | None = None) -> Tensor:
        """Runs SiTU-GLU. If the sublayer stores its inputs in FP8, the operator itself compresses and reads them."""
        gate, up = inputs
        manager = self._manager("elementwise")
        if manager is None or "fp8" not in manager.policy or gate.shape[-1] % BLOCK:
            return super().situ_glu(inputs, caps, weights)
        y, *compressed = ops.situ_glu_to_fp8(gate, up, caps, weights)
        return mark_recomputable("elementwise", y, ops.situ_glu_from_fp8, compressed, caps, weights)

    def matmul(self, function: Callable[[Tensor, Sequence[Tensor]], T], x: Tensor, weights: Sequence[Tensor]) -> T:
        manager = active_manager() if self._uses_fp8 and torch.is_grad_enabled() else None
        if manager is None:
            return function(x, weights)
        manager.allow_fp8(x)
        y = function(x, weights)
        manager.allow_fp8(y)
        return y

    def dispatch(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        if self._manager("dispatch") is None:
            return function(*arguments)
        return mark_recomputable("dispatch", function(*arguments), function, *arguments)

    def once(self, function: Callable[[], T]) -> T:
        return once(function)

    def is_recomputing(self) -> bool:
        return is_recomputing()

    def stored_as(self, kind: str) -> AbstractContextManager[None]:
        manager = self._manager(kind)
        return nullcontext() if manager is None else manager.saving(self._memory.stored(kind))


def apply_memory_policy(model: nn.Module, policy: MemoryPolicy) -> None:
    """Assigns `policy` to the model's modules and to their replaceable parts, such as the token dispatcher.

    Call it after context and expert parallelism have replaced those parts, so that their replacements get it.
    """
    for module in model.modules():
        if isinstance(module, HasActivationPolicy):
            module.activations = policy
        if isinstance(module, KDACore):
            module.recurrence.activations = policy
        elif isinstance(module, MLA):
            module.attend.activations = policy
        elif isinstance(module, LatentMoE):
            module.dispatch.activations = policy
