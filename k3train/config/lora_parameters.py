"""The table of parameters under LoRA: the base's, with its experts packed or not, and the adapters'.

An adapter of W [out, in] is two matrices, A [rank, in] and B [out, rank], and the layer computes with W + scale·B·A.
Each routed expert has its own, so the adapter of a stack is two stacks.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import replace

from k3train.config.architecture import MX_BLOCK_SIZE, ModelConfig
from k3train.config.lora import LoraConfig
from k3train.config.param_names import matching_names
from k3train.config.parameters import Init, ParameterSpec, Specs, Split, parameter_specs

# The matrices that can have an adapter. KDA's forget and write gates are of low rank already. MLA's `kv_b_proj` is
# folded into the queries for decoding, so a serving engine could not apply an adapter of it.
_ADAPTABLE = re.compile(
    r"layers\.\d+\.(self_attn\.([qkvgo]_proj|q_[ab]_proj|kv_a_proj_with_mqa)|mlp|block_sparse_moe\.(shared_)?experts)\."
)
_PACKED_BLOCK_BYTES = MX_BLOCK_SIZE // 2 + 1  # Two values to a byte, and one scale.


def adapter_names(name: str) -> tuple[str, str]:
    """Returns the names of A and B for a matrix: ``q_proj.lora_A`` for ``q_proj.weight``, ``w1_lora_A`` for ``w1``."""
    prefix = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
    return f"{prefix}lora_A", f"{prefix}lora_B"


@functools.lru_cache(maxsize=8)
def adapted_names(model: ModelConfig, lora: LoraConfig) -> tuple[str, ...]:
    """Returns the matrices that get an adapter, in the table's order. Raises `ValueError` for a target that is none."""
    adaptable = [name for name in parameter_specs(model) if _ADAPTABLE.match(name)]
    if not lora.targets:
        return tuple(name for name in adaptable if ".mlp." not in name)
    spelled_out = {
        name: name.replace(".self_attn.", ".attention.").replace(".experts.", ".routed_experts.") for name in adaptable
    }
    chosen = matching_names("train.lora.targets", lora.targets, spelled_out, "adaptable")
    return tuple(name for name in adaptable if name in chosen)


def _adapter(name: str, base: ParameterSpec, rank: int) -> Specs:
    """Returns the specs of A and B, which AdamW updates. B starts at zero, so that step 0 is the base.

    Tensor parallelism divides the one that has the base's divided dimension, and every rank has all of the other.
    """
    *experts, out_width, in_width = base.shape
    hf_module = base.hf_name.removesuffix(".weight")
    suffix = "" if base.is_expert_stack else ".weight"
    split_a = Split.NONE if base.split is Split.OUTPUTS else base.split
    split_b = Split.NONE if base.split is Split.INPUTS else base.split
    a = ParameterSpec((*experts, rank, in_width), split_a, init=Init.UNIFORM, hf_name=f"{hf_module}.lora_A{suffix}")
    b = ParameterSpec((*experts, out_width, rank), split_b, init=Init.ZEROS, hf_name=f"{hf_module}.lora_B{suffix}")
    return {
        own_name: replace(spec, weight_decay=True, adapts=name)
        for own_name, spec in zip(adapter_names(name), (a, b), strict=True)
    }


@functools.lru_cache(maxsize=8)
def adapter_specs(model: ModelConfig, lora: LoraConfig) -> Mapping[str, ParameterSpec]:
    """Returns the spec of every adapter's A and B, by name."""
    assert lora.rank
    base = parameter_specs(model)
    specs: Specs = {}
    for name in adapted_names(model, lora):
        specs |= _adapter(name, base[name], lora.rank)
    return specs


def _packed(stack: ParameterSpec) -> ParameterSpec:
    experts, out_width, in_width = stack.shape
    return replace(stack, shape=(experts, out_width, in_width // MX_BLOCK_SIZE * _PACKED_BLOCK_BYTES), packed=True)


@functools.lru_cache(maxsize=8)
def specs_with_lora(model: ModelConfig, lora: LoraConfig | None) -> Mapping[str, ParameterSpec]:
    """Returns the spec of every tensor that a run's model has: the base's and then, with `lora`, the adapters'."""
    base = parameter_specs(model)
    if lora is None:
        return base
    packed = {name: _packed(spec) for name, spec in base.items() if lora.packed_base and spec.is_expert_stack}
    return {**base, **packed, **adapter_specs(model, lora)}
