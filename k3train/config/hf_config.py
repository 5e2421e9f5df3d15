"""Converts between `ModelConfig` and the ``config.json`` of the Hugging Face format, and reads the files beside it."""

from __future__ import annotations

from typing import Any

from pydantic import ValidationError

from k3train.config.architecture import ModelConfig
from k3train.config.draft import DraftConfig
from k3train.errors import InputError
from k3train.storage import StoragePath

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
# The draft has a folder of its own, since some readers load every safetensors file beside config.json as the model's.
DRAFT_FILE = "draft/draft.json"
DRAFT_WEIGHTS = "draft/weights.safetensors"
_DRAFT_FORMAT = "k3train-draft"
_DRAFT_VERSION = 1
# Our names of fields, each with its name in config.json.
_KDA_FIELDS = {
    "kda_num_heads": "num_heads",
    "kda_head_dim": "head_dim",
    "short_conv_kernel_size": "short_conv_kernel_size",
    "gate_lower_bound": "gate_lower_bound",
    "full_attn_layers": "full_attn_layers",
}
_VISION_FIELDS = {
    "num_hidden_layers": "vt_num_hidden_layers",
    "hidden_size": "vt_hidden_size",
    "intermediate_size": "vt_intermediate_size",
    "num_attention_heads": "vt_num_attention_heads",
    "qkv_hidden_size": "qkv_hidden_size",
    "pos_emb_height": "init_pos_emb_height",
    "pos_emb_width": "init_pos_emb_width",
    "projector_ln_eps": "projector_ln_eps",
}
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "media_placeholder_token_id")
_OPTIONAL = {"initializer_range", "max_position_embeddings", "num_nextn_predict_layers"}
_TEXT_FIELDS = [
    name
    for name in ModelConfig.model_fields
    if name not in {"preset", "pretrained", "vision", "draft_blocks", "attn_res", *_KDA_FIELDS, *_TOKEN_IDS}
]
REQUIRED_FIELDS = {*_TEXT_FIELDS, *_KDA_FIELDS} - _OPTIONAL

# Switches of Moonshot's model code, with K3's values. A folder with other values holds another architecture.
_FIXED_TEXT = {
    "hidden_act": "situ",
    "latent_moe_use_norm": True,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "moe_layer_freq": 1,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "num_expert_group": 1,
    "tie_word_embeddings": False,
    "topk_group": 1,
}
_FIXED_KDA = {"use_full_rank_gate": True}
_FIXED_VISION = {
    "activation_func": "gelu_pytorch_tanh",
    "attn_bias": False,
    "init_pos_emb_time": 4,
    "linear_bias": False,
    "merge_kernel_size": [2, 2],
    "merge_type": "sd2_tpool",
    "mlp_type": "mlp2",
    "mm_projector_type": "patchmergerv2",
    "norm_type": "rmsnorm",
    "patch_embed_proj_bias": False,
    "patch_size": 14,
    "pos_emb_interpolation_mode": "bilinear",
    "pos_emb_type": "divided_fixed",
    "projector_hidden_act": "gelu",
}
# The quantization_config of an export whose routed experts are in MXFP4.
_MXFP4: dict[str, Any] = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "quantization_status": "compressed",
    "global_compression_ratio": None,
    "kv_cache_scheme": None,
    "ignore": [
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        "re:.*mlp\\.(gate|up|gate_up|down)_proj.*",
        "re:.*lm_head.*",
        "re:.*vision_tower.*",
        "re:.*mm_projector.*",
    ],
    "config_groups": {
        "group_0": {
            "format": "mxfp4-pack-quantized",
            "targets": ["Linear"],
            "input_activations": None,
            "output_activations": None,
            "weights": {
                "type": "float",
                "num_bits": 4,
                "strategy": "group",
                "group_size": 32,
                "scale_dtype": "torch.uint8",
                "symmetric": True,
                "dynamic": False,
                "observer": "minmax",
                "observer_kwargs": {},
                "actorder": None,
                "block_structure": None,
                "zp_dtype": None,
            },
        }
    },
}


def check_exportable(model: ModelConfig) -> None:
    """Refuses a model that ``config.json`` cannot describe."""
    if not model.attn_res:
        raise InputError(
            "a model with model.attn_res=false cannot be exported: Kimi K3's Hugging Face format always has AttnRes. "
            "k3 eval, k3 generate and model.pretrained read its run directory as it is."
        )


def weight_files(folder: StoragePath) -> dict[str, str]:
    """Returns the file of each tensor, from the index. It is empty for a model in a single file with no index."""
    index = folder / INDEX_FILE
    if not index.is_file():
        if not (folder / SINGLE_FILE).is_file():
            raise InputError(f"{folder} has neither {INDEX_FILE} nor {SINGLE_FILE}")
        return {}
    files = index.read_json().get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) and "/" not in file for file in files.values()):
        raise InputError(f"{index} needs a weight_map from tensor names to files in the same folder")
    return files


def read_config(folder: StoragePath) -> ModelConfig:
    """Reads the folder's ``config.json``, and refuses one that describes another architecture than Kimi K3."""
    file = folder / "config.json"
    if not file.is_file():
        raise InputError(f"{folder} has no config.json, so it is not a model in the released layout")
    top = file.read_json()

    def read_section(section: Any, where: str, names: dict[str, str], fixed: dict[str, Any]) -> dict[str, Any]:
        """Checks one section of the file, and returns its values under our names. `names` maps ours to the file's."""
        if not isinstance(section, dict):
            raise InputError(f"{file} has no {where}, so it does not describe a Kimi K3 model")
        for name, value in fixed.items():
            if section.get(name, value) != value:
                raise InputError(f"{file}: {where}.{name} is {section[name]!r}, but Kimi K3 has {value!r}")
        if missing := [name for name in names.values() if name not in section and name not in _OPTIONAL]:
            raise InputError(f"{file}: {where} lacks {', '.join(missing)}")
        return {ours: section[theirs] for ours, theirs in names.items() if theirs in section}

    text = top.get("text_config")
    fields = read_section(text, "text_config", {name: name for name in _TEXT_FIELDS}, _FIXED_TEXT)
    assert isinstance(text, dict)
    fields |= read_section(text.get("linear_attn_config"), "text_config.linear_attn_config", _KDA_FIELDS, _FIXED_KDA)
    fields |= {name: top.get(name, text.get(name)) for name in _TOKEN_IDS}
    if top.get("vision_config") is not None:
        fields["vision"] = read_section(top["vision_config"], "vision_config", _VISION_FIELDS, _FIXED_VISION)
    try:
        return ModelConfig.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{file}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None


def with_draft(folder: StoragePath, model: ModelConfig) -> tuple[ModelConfig, int]:
    """Returns `model` with the draft that is in the folder, and the number of tokens that the draft is tuned for.

    If the folder has no draft, it returns `model` as it is, and 0.
    """
    file = folder / DRAFT_FILE
    if not file.is_file():
        return model, 0
    record = file.read_json()
    if record.get("version") != _DRAFT_VERSION:
        raise InputError(
            f"{file} has format version {record.get('version')}, and this k3train reads {_DRAFT_VERSION}. Upgrade it."
        )
    if not (folder / DRAFT_WEIGHTS).is_file():
        raise InputError(f"{folder / DRAFT_WEIGHTS} is missing. Copy it there, or remove {file} to do without a draft.")
    try:
        draft = DraftConfig(tune=True, unroll=record["unroll"])
        return draft.fitted(ModelConfig(**model.model_dump() | {"draft_blocks": record["blocks"]})), draft.unroll
    except (KeyError, ValidationError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else error.errors()[0]["msg"]
        raise InputError(f"{file} is damaged, or is another model's: {fault}") from None


def draft_json(model: ModelConfig, unroll: int) -> dict[str, Any]:
    """Returns the contents of `DRAFT_FILE`."""
    return {"format": _DRAFT_FORMAT, "version": _DRAFT_VERSION, "blocks": model.draft_blocks, "unroll": unroll}


def config_json(model: ModelConfig, dtype: str, *, mxfp4: bool, origin: dict[str, Any]) -> dict[str, Any]:
    """Returns the contents of a model's ``config.json``.

    `origin` is the ``config.json`` that the run started from. Its pointers to code and its settings for serving engines
    are kept.
    """
    ids = {name: getattr(model, name) for name in _TOKEN_IDS}
    mla_layers = model.mla_layers
    kda = {theirs: getattr(model, ours) for ours, theirs in _KDA_FIELDS.items()} | _FIXED_KDA
    kda["full_attn_layers"] = [layer + 1 for layer in mla_layers]
    kda["kda_layers"] = [layer + 1 for layer in range(model.num_hidden_layers) if layer not in mla_layers]
    text = {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "dtype": dtype,
        **{name: getattr(model, name) for name in _TEXT_FIELDS},
        **{name: value for name, value in ids.items() if name != "media_placeholder_token_id"},
        **_FIXED_TEXT,
        "num_key_value_heads": model.num_attention_heads,
        "topk_method": "noaux_tc",
        "use_grouped_topk": True,
        "linear_attn_config": kda,
    }
    if mxfp4:
        text["quantization_config"] = _MXFP4
    top = {
        "architectures": ["KimiK3ForConditionalGeneration"],
        "model_type": "kimi_k3",
        "dtype": dtype,
        "ignore_index": -100,
        "tie_word_embeddings": False,
        **ids,
        "text_config": text,
    }
    if model.vision:
        top["vision_config"] = {
            **{theirs: getattr(model.vision, ours) for ours, theirs in _VISION_FIELDS.items()},
            **_FIXED_VISION,
            "mm_hidden_size": model.vision.hidden_size,
            "text_hidden_size": model.hidden_size,
        }
    for ours, theirs in ((top, origin), (text, origin.get("text_config", {}))):
        ours.update(
            {key: theirs[key] for key in ("auto_map", "image_placeholder", "language_model_only") if key in theirs}
        )
    return top
