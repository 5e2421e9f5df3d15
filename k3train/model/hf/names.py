"""The names and dtypes under which the Hugging Face format stores the tensors of `k3train.config.parameters`."""

from __future__ import annotations

import functools
import re

import torch

from k3train.config import ModelConfig, VisionConfig
from k3train.config.parameters import ParameterSpec, parameter_specs


def expert_name(spec: ParameterSpec, expert: int) -> str:
    """Returns the Hugging Face name of one expert's matrix in a stack: ``experts.w1`` has ``experts.7.w1.weight``."""
    prefix, _, matrix = spec.hf_name.rpartition(".")
    return f"{prefix}.{expert}.{matrix}.weight"


def storage_dtype(spec: ParameterSpec, model_dtype: torch.dtype) -> torch.dtype:
    """Returns a tensor's dtype in a model of `model_dtype`. The routers' biases are float32 even under float64."""
    if spec.is_buffer:
        return torch.float32
    return torch.promote_types(model_dtype, torch.float32) if spec.float32 else model_dtype


def model_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {name: spec.shape for name, spec in parameter_specs(config).items()}


def spec_by_name(name: str) -> ParameterSpec:
    """Returns the spec of such a tensor in the full K3, for callers with no config. Its sizes are not the caller's."""
    return _specs_without_indices()[_without_index(name)]


def _without_index(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)


@functools.cache
def _specs_without_indices() -> dict[str, ParameterSpec]:
    parts = {"vision": VisionConfig(), "num_nextn_predict_layers": 1, "draft_blocks": (1,)}
    specs = parameter_specs(ModelConfig().model_copy(update=parts))
    return {_without_index(name): spec for name, spec in specs.items()}


def is_expert_stack(name: str) -> bool:
    return spec_by_name(name).is_expert_stack


def stored_dtype(name: str, model_dtype: torch.dtype) -> torch.dtype:
    return storage_dtype(spec_by_name(name), model_dtype)
