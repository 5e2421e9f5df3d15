"""Which optimizer takes each weight, and into which blocks Muon cuts it. K3's own split is unpublished."""

from __future__ import annotations

import re

from k3train.config import ModelConfig

_ADAM = re.compile(r"^(embed_tokens|lm_head|vision)\.|\.b_proj\.|_conv1d\.|_res_proj\.")
_NO_DECAY = re.compile(r"_conv1d\.|_res_proj\.|\.pos_emb\.")


def muon_rows(name: str, shape: tuple[int, ...], config: ModelConfig) -> tuple[int, ...] | None:
    """The rows of each block in one unit, which is a head, an expert or the whole matrix. Nothing means AdamW."""
    if len(shape) < 2 or _ADAM.search(name):
        return None
    module = name.split(".")[-2]
    if module in ("q_proj", "k_proj", "v_proj", "f_b_proj"):
        return (config.kda_head_dim,)
    if module == "g_proj":
        is_mla = name.startswith("mtp.") or int(name.split(".")[1]) in config.mla_layers
        return (config.v_head_dim if is_mla else config.kda_head_dim,)
    parts = {
        "q_b_proj": (config.qk_nope_head_dim, config.qk_rope_head_dim),
        "kv_b_proj": (config.qk_nope_head_dim, config.v_head_dim),
        "kv_a_proj_with_mqa": (config.kv_lora_rank, config.qk_rope_head_dim),
    }
    return parts.get(module, (shape[-2],))


def decays(name: str, shape: tuple[int, ...]) -> bool:
    """Weight decay is for matrices: not for gains, decay rates, convolutions, AttnRes queries or positions."""
    return len(shape) >= 2 and not _NO_DECAY.search(name)
