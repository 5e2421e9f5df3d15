"""The table of operators, and `ops`, which holds the backend that this process uses for each.

The model calls operators as ``ops.gated_kda(...)``, so a backend can be swapped without touching the model. The
backends are ``torch`` (the reference), ``triton`` (our kernels, also with other `launch_settings`), and the adapters
for other libraries, each named as its package.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from k3train.kernels.launch_settings import launch_of, split_backend
from k3train.kernels.reference import (
    attention,
    attn_res,
    convolution,
    fp8,
    input_gradient,
    kda,
    loss,
    norms,
    permute,
    quantize,
    router,
    situ_glu,
    situ_glu_fp8,
    weight_gradient,
)


class Operator(NamedTuple):
    """A group of functions for which one backend is selected."""

    module: str  # The module that has the functions. It has the same name in every backend's package.
    functions: tuple[str, ...]


# The keys are stored in kernels.json and in checkpoints, so they cannot change. That is why "quantise" keeps its
# British spelling, although its module is `quantize`.
OPERATORS = {
    "kda": Operator("kda", ("gated_kda",)),
    "residuals": Operator("attn_res", ("mix_and_norm",)),
    "attention": Operator("attention", ("causal_attention", "block_attention", "block_attention_backward")),
    "convolution": Operator("convolution", ("short_convolution",)),
    "gated_norm": Operator("norms", ("gated_rms_norm",)),
    "situ_glu": Operator("situ_glu", ("situ_glu",)),
    "permute": Operator("permute", ("permute", "combine", "spread", "collect")),
    "router": Operator("router", ("choose_experts",)),
    "loss": Operator("loss", ("linear_cross_entropy",)),
    "quantise": Operator("quantize", ("round_to_mx", "unpack_mxfp4")),
    "rms_norm": Operator("norms", ("rms_norm",)),
    "fp8": Operator("fp8", ("to_fp8", "from_fp8")),
    "weight_gradient": Operator("weight_gradient", ("add_grouped_weight_gradient",)),
    "situ_glu_fp8": Operator("situ_glu_fp8", ("situ_glu_to_fp8", "situ_glu_from_fp8")),
    "input_gradient": Operator("input_gradient", ("add_grouped_input_gradient",)),
}


def load_backend(operator: str, backend: str) -> dict[str, Callable[..., Any]]:
    """Imports one backend of an operator, and returns its functions by name.

    Raises `ImportError` if the backend's library is not installed, or if its package has no module for the operator, as
    the adapters have none for most. An unknown operator or launch setting is a `KeyError`.
    """
    entry = OPERATORS[operator]
    plain, alternatives = split_backend(backend)
    package = "reference" if plain == "torch" else plain
    module = importlib.import_module(f"k3train.kernels.{package}.{entry.module}")
    functions = {name: getattr(module, name) for name in entry.functions}
    if not alternatives:
        return functions
    return {name: partial(function, launch=launch_of(operator, alternatives)) for name, function in functions.items()}


class Operators:
    """The operator functions in use. All are PyTorch's until `use` selects other backends."""

    def __init__(self) -> None:
        self.gated_kda = kda.gated_kda
        self.mix_and_norm = attn_res.mix_and_norm
        self.short_convolution = convolution.short_convolution
        self.gated_rms_norm = norms.gated_rms_norm
        self.linear_cross_entropy = loss.linear_cross_entropy
        self.causal_attention = attention.causal_attention
        self.block_attention = attention.block_attention
        self.block_attention_backward = attention.block_attention_backward
        self.situ_glu = situ_glu.situ_glu
        self.permute = permute.permute
        self.combine = permute.combine
        self.spread = permute.spread
        self.collect = permute.collect
        self.choose_experts = router.choose_experts
        self.round_to_mx = quantize.round_to_mx
        self.unpack_mxfp4 = quantize.unpack_mxfp4
        self.rms_norm = norms.rms_norm
        self.to_fp8 = fp8.to_fp8
        self.from_fp8 = fp8.from_fp8
        self.add_grouped_weight_gradient = weight_gradient.add_grouped_weight_gradient
        self.situ_glu_to_fp8 = situ_glu_fp8.situ_glu_to_fp8
        self.situ_glu_from_fp8 = situ_glu_fp8.situ_glu_from_fp8
        self.add_grouped_input_gradient = input_gradient.add_grouped_input_gradient

    def use(self, choice: Mapping[str, str]) -> None:
        """Switches backends. `choice` maps operator names to backend names; other operators stay as they are."""
        for operator, backend in choice.items():
            for name, function in load_backend(operator, backend).items():
                setattr(self, name, function)


ops = Operators()
