"""Low-rank adapters (LoRA): a frozen matrix W computes as W + scale·B·A, with A [rank, in] and B [out, rank]."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from k3train.config import ModelConfig
from k3train.config.lora import LoraConfig
from k3train.config.lora_parameters import adapter_specs

# Returns x·weightᵀ for each weight.
Multiply = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]


class Adapter(NamedTuple):
    """The adapter of one matrix, or of a stack of experts."""

    a: Tensor
    b: Tensor
    scale: float


class HasAdapters:
    """A module to which `add_adapters` can add parameters."""

    adapter_scale = 0.0  # It is 0 without them.
    adapter_names: tuple[str, ...] = ()


def add_adapters(model: nn.Module, config: ModelConfig, lora: LoraConfig) -> None:
    """Adds the adapters of `lora`, uninitialized, to a model or to a range of its layers."""
    weights = dict(model.named_parameters())
    for name, spec in adapter_specs(config, lora).items():
        if spec.adapts in weights:
            module_name, _, attribute = name.rpartition(".")
            module = model.get_submodule(module_name)
            module.register_parameter(attribute, nn.Parameter(weights[spec.adapts].new_empty(spec.shape)))
            assert isinstance(module, HasAdapters)
            module.adapter_scale = lora.scale
            module.adapter_names += (attribute,)


def adapted(
    multiply: Multiply, adapters: Sequence[Adapter | None], x: Tensor, weights: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Returns ``multiply(x, weights)``, with its adapter's term added to the output of each weight that has one.

    The adapters come first. They save all the activations that the backward pass needs, so a recomputation that ends
    here stops before the large matmuls.
    """
    present = {index: adapter for index, adapter in enumerate(adapters) if adapter}
    if not present:
        return multiply(x, weights)
    low_rank = multiply(x, [adapter.a for adapter in present.values()])
    terms = {
        index: multiply(narrow * adapter.scale, [adapter.b])[0]
        for (index, adapter), narrow in zip(present.items(), low_rank, strict=True)
    }
    return [y + terms.pop(index) if index in terms else y for index, y in enumerate(multiply(x, weights))]
