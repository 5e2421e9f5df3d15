"""``kernels.compile``: torch.compile on what is bound by memory and has no kernel of its own in use.

Those parts take tensors alone. They hold no collective, no hook of a layout and no document edges, which would break
the graph or compile it again for every batch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from k3train.kernels.registry import form, ops
from k3train.model.layers import RMSNorm
from k3train.parallel.parallelize import ParallelModel

# Whether its shapes vary. An expert rank gets another number of rows in every layer.
_DYNAMIC = {"residuals": False, "gated_norm": False, "situ_glu": True}
# Each width, number of sources and stage has a graph of its own.
_GRAPHS = 256


def compile_operators(choice: Mapping[str, str]) -> None:
    torch._dynamo.config.recompile_limit = _GRAPHS
    for operator, dynamic in _DYNAMIC.items():
        if choice[operator] == "torch":
            for name, function in form(operator, "torch").items():
                setattr(ops, name, _compiled_for_training(function, dynamic))


def _compiled_for_training(function: Callable[..., Any], dynamic: bool) -> Callable[..., Any]:
    """Without gradients, Dynamo shifts the arguments of an autograd function that takes any number of them."""
    compiled = torch.compile(function, dynamic=dynamic)
    return lambda *arguments: (compiled if torch.is_grad_enabled() else function)(*arguments)


def compile_norms(model: ParallelModel) -> None:
    """The vision tower's shapes change with every picture."""
    for name, norm in model.modules(RMSNorm):
        if not name.startswith("vision."):
            norm.normalise = torch.compile(norm.normalise, dynamic=False)
