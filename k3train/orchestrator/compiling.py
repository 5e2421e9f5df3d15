"""Applies torch.compile, under ``kernels.compile``, to the memory-bound parts that use no kernel of their own.

Those parts are plain functions of tensors. They contain no collectives, no parallelism hooks and no document
boundaries, any of which would break the graph or make it compile again for every batch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from k3train.kernels.registry import load_backend, ops

# The operators to compile, and whether their shapes vary. The rows of the experts and of the vision tower do.
_DYNAMIC = {"residuals": False, "gated_norm": False, "rms_norm": True, "situ_glu": True}
# Each width, each training phase and each number of inputs to the residual mix (AttnRes) has a graph of its own.
_MAX_GRAPHS = 256


def compile_operators(choice: Mapping[str, str]) -> None:
    """Compiles the elementwise operators for which `choice` has the PyTorch backend."""
    torch._dynamo.config.recompile_limit = _MAX_GRAPHS
    for operator, dynamic in _DYNAMIC.items():
        if choice[operator] == "torch":
            for name, function in load_backend(operator, "torch").items():
                setattr(ops, name, _compiled_for_training(function, dynamic))


def _compiled_for_training(function: Callable[..., Any], dynamic: bool) -> Callable[..., Any]:
    """Returns a function that is compiled where gradients are enabled, and runs eagerly elsewhere.

    Without gradients, Dynamo misaligns the arguments of an autograd function whose `forward` takes ``*args``.
    """
    compiled = torch.compile(function, dynamic=dynamic)
    return lambda *arguments: (compiled if torch.is_grad_enabled() else function)(*arguments)
