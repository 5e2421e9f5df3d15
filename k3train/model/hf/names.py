"""What each of our tensors is called in the release, and how it is stored there."""

from __future__ import annotations

import torch

from k3train.config import ModelConfig
from k3train.config.param_names import as_released
from k3train.model.k3 import K3


def released_name(name: str, expert: int | None = None) -> str:
    """For a stack of experts, the name of one expert's plain matrix."""
    return as_released(name) if expert is None else expert_name(as_released(name), expert)


def expert_name(stack: str, expert: int) -> str:
    prefix, _, matrix = stack.rpartition(".")
    return f"{prefix}.{expert}.{matrix}.weight"


def is_expert_stack(name: str) -> bool:
    return name.endswith((".experts.w1", ".experts.w2", ".experts.w3"))


def stored_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    """KDA's core and the router bias are float32 in a model of any lower precision."""
    if name.endswith("e_score_correction_bias"):
        return torch.float32
    return torch.promote_types(dtype, torch.float32) if ".core." in name else dtype


def model_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        return {name: tuple(tensor.shape) for name, tensor in K3(config).state_dict().items()}
