"""The names and dtypes under which the Hugging Face format stores the tensors of `k3train.config.parameters`."""

from __future__ import annotations

import torch

from k3train.config import ModelConfig
from k3train.config.parameters import ParameterSpec, parameter_specs


def expert_name(spec: ParameterSpec, expert: int) -> str:
    """Returns the Hugging Face name of one expert's matrix in a stack: ``experts.w1`` has ``experts.7.w1.weight``."""
    prefix, _, matrix = spec.hf_name.rpartition(".experts.")
    return f"{prefix}.experts.{expert}.{matrix}.weight"


def storage_dtype(spec: ParameterSpec, model_dtype: torch.dtype) -> torch.dtype:
    """Returns a tensor's dtype in a model of `model_dtype`. The routers' biases are float32 even under float64."""
    if spec.is_buffer:
        return torch.float32
    return torch.promote_types(model_dtype, torch.float32) if spec.float32 else model_dtype


def model_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {name: spec.shape for name, spec in parameter_specs(config).items()}
