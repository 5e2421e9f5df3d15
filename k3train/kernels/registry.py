"""Which form of each operator this process uses. The model calls them as ``ops.gated_kda(...)``."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from k3train.kernels.reference import attention, attn_res, convolution, experts, kda, loss, norms, quantize, router

# Each operator's module, which has the same name in every back end, and its functions.
OPERATORS = {
    "kda": ("kda", ("gated_kda",)),
    "residuals": ("attn_res", ("mix_and_norm",)),
    "attention": ("attention", ("causal_attention", "block_attention", "block_attention_backward")),
    "convolution": ("convolution", ("short_convolution",)),
    "gated_norm": ("norms", ("gated_rms_norm",)),
    "situ_glu": ("experts", ("situ_glu",)),
    "permute": ("experts", ("permute", "combine")),
    "router": ("router", ("choose_experts",)),
    "loss": ("loss", ("linear_cross_entropy",)),
    "quantise": ("quantize", ("round_to_mx",)),
}
_PACKAGES = {"torch": "k3train.kernels.reference", "triton": "k3train.kernels.triton", "fla": "k3train.kernels.fla"}


def form(operator: str, backend: str) -> dict[str, Callable[..., Any]]:
    """The operator's functions by name. Raises `ImportError` if the back end is not installed, or lacks it."""
    module, names = OPERATORS[operator]
    found = importlib.import_module(f"{_PACKAGES[backend]}.{module}")
    return {name: getattr(found, name) for name in names}


class Operators:
    def __init__(self) -> None:
        self.gated_kda = kda.gated_kda
        self.mix_and_norm = attn_res.mix_and_norm
        self.short_convolution = convolution.short_convolution
        self.gated_rms_norm = norms.gated_rms_norm
        self.linear_cross_entropy = loss.linear_cross_entropy
        self.causal_attention = attention.causal_attention
        self.block_attention = attention.block_attention
        self.block_attention_backward = attention.block_attention_backward

        self.situ_glu = experts.situ_glu
        self.permute = experts.permute
        self.combine = experts.combine
        self.choose_experts = router.choose_experts
        self.round_to_mx = quantize.round_to_mx

    def use(self, choice: Mapping[str, str]) -> None:
        """`choice` gives a back end for some of the operators."""
        for operator, backend in choice.items():
            vars(self).update(form(operator, backend))


ops = Operators()
