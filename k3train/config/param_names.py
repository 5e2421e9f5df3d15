"""The names of a model's tensors, from its config alone, and those that patterns choose."""

from __future__ import annotations

import difflib
import fnmatch
import functools
import re

from k3train.config.architecture import ModelConfig

DRAFT_INPUT = "mtp.feature_proj.weight"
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
_READOUT = "output_attn_res_norm output_attn_res_proj norm"
_FEED_FORWARD = "gate_proj up_proj down_proj"


def as_released(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _weights(prefix: str, modules: str) -> list[str]:
    return [f"{prefix}{module}.weight" for module in modules.split()]


def _layer(prefix: str, *, mla: bool, dense: bool) -> list[str]:
    mixer = f"{prefix}self_attn."
    moe = f"{prefix}block_sparse_moe."
    names = _weights(prefix, "self_attention_res_norm self_attention_res_proj input_layernorm")
    names += _weights(prefix, "mlp_res_norm mlp_res_proj post_attention_layernorm") + _weights(mixer, "g_proj o_proj")
    if mla:
        names += _weights(mixer, "q_a_proj q_a_layernorm q_b_proj kv_a_proj_with_mqa kv_a_layernorm kv_b_proj")
    else:
        names += _weights(mixer, "q_proj k_proj v_proj f_a_proj f_b_proj b_proj")
        names += _weights(f"{mixer}core.", "q_conv1d k_conv1d v_conv1d o_norm")
        names += [f"{mixer}core.A_log", f"{mixer}core.dt_bias"]
    if dense:
        return names + _weights(f"{prefix}mlp.", _FEED_FORWARD)
    names += _weights(moe, "gate routed_expert_down_proj routed_expert_norm routed_expert_up_proj")
    names += [moe + name for name in ("gate.e_score_correction_bias", "experts.w1", "experts.w2", "experts.w3")]
    return names + _weights(f"{moe}shared_experts.", _FEED_FORWARD)


def tensor_names(model: ModelConfig) -> list[str]:
    names = _weights("", "embed_tokens lm_head") + _weights("readout.", _READOUT)
    mla = model.mla_layers
    for n in range(model.num_hidden_layers):
        names += _layer(f"layers.{n}.", mla=n in mla, dense=n < model.first_k_dense_replace)
    if model.num_nextn_predict_layers:
        names += _weights("mtp.", "feature_norm embedding_norm input_proj") + _weights("mtp.readout.", _READOUT)
        names += _layer("mtp.layer.", mla=True, dense=False) + [DRAFT_INPUT] * bool(model.draft_blocks)
    if model.vision:
        names += _weights("vision.", "patch_proj pos_emb final_layernorm merge_proj text_proj post_norm")
        for n in range(model.vision.num_hidden_layers):
            names += _weights(f"vision.blocks.{n}.", "norm0 wqkv wo norm1 fc0 fc1")
    return names


def _chosen(key: str, patterns: tuple[str, ...], among: dict[str, str], what: str) -> set[str]:
    """A pattern fits any run of whole parts of a name, ours or the release's."""
    chosen = set()
    for pattern in patterns:
        fits = re.compile(fnmatch.translate(f"*.{pattern.strip('. ')}.*")).match
        found = {name for name, theirs in among.items() if fits(f".{name}.") or fits(f".{theirs}.")}
        if not found:
            parts = sorted({part for pair in among.items() for name in pair for part in name.split(".")})
            near = difflib.get_close_matches(pattern, parts, n=1)
            hint = f"Did you mean {near[0]}?" if near else "A pattern is such as experts, layers.3 or self_attn.*_proj."
            raise ValueError(f"{key} has {pattern!r}, which fits none of the {what} tensors. {hint}")
        chosen |= found
    return chosen


@functools.lru_cache(maxsize=8)
def frozen_backbone(model: ModelConfig) -> frozenset[str]:
    """What the tuning of a draft leaves alone."""
    return frozenset(name for name in tensor_names(model) if not name.startswith("mtp."))


@functools.lru_cache(maxsize=8)
def frozen_names(model: ModelConfig, freeze: tuple[str, ...], unfreeze: tuple[str, ...]) -> frozenset[str]:
    if not freeze and not unfreeze:
        return frozenset()
    names = {name: as_released(name) for name in tensor_names(model)}
    frozen = _chosen("train.freeze", freeze, names, "model's")
    frozen -= _chosen("train.unfreeze", unfreeze, {name: names[name] for name in frozen}, "frozen")
    if all(name in frozen or name.endswith("e_score_correction_bias") for name in names):
        raise ValueError("train.freeze leaves no weight to train. Name some in train.unfreeze.")
    return frozenset(frozen)
