"""What each of our tensors is called in the release, and how it is stored there."""

from __future__ import annotations

import re

import torch

from k3train.config import ModelConfig
from k3train.model.k3 import K3

_TEXT = "language_model.model."
_RENAMES = [
    (r"^lm_head\.", "language_model.lm_head."),
    (r"^(embed_tokens|layers|mtp)\.", _TEXT + r"\1."),
    (r"^readout\.", _TEXT),
    (r"\.core\.", "."),
    (r"^vision\.patch_proj\.", "vision_tower.patch_embed.proj."),
    (r"^vision\.pos_emb\.", "vision_tower.patch_embed.pos_emb."),
    (r"^vision\.(blocks\.\d+)\.(fc\d)\.", r"vision.\1.mlp.\2."),
    (r"^vision\.(blocks|final_layernorm)\.", r"vision_tower.encoder.\1."),
    (r"^vision\.merge_proj\.", "mm_projector.proj.0."),
    (r"^vision\.text_proj\.", "mm_projector.proj.2."),
    (r"^vision\.post_norm\.", "mm_projector.post_norm."),
]


def released_name(name: str, expert: int | None = None) -> str:
    """For a stack of experts, the name of one expert's plain matrix."""
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name if expert is None else expert_name(name, expert)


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
