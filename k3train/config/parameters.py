"""The table of the model's parameters: each one's shape, sharding, optimizer, initial value and Hugging Face name.

This is the one description of the parameters besides the modules themselves. Sharding, the optimizers, initialization,
Hugging Face import and export, `train.freeze` and the planner all read it. It imports no torch, so it is quick on a
login node.

To add a parameter, add it to its module in `k3train.model` and to the function below that has the module's name. `K3`
compares itself with the table when it is built, and raises an error that names any difference. Entries are in the
order of `K3.state_dict()`, which is also their order in exported files. `lora_parameters.py` adds LoRA's entries.

K3's own division of the parameters between Muon and AdamW is unpublished. docs/model.md summarizes this one.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

from k3train.config.architecture import ModelConfig, VisionConfig

PATCH = 14  # The side of an image patch, in pixels.
MERGE = 2  # The projector joins MERGE × MERGE patches into one token.


class Split(Enum):
    """How tensor or expert parallelism divides a parameter. FSDP then shards what is left."""

    NONE = auto()  # Every tensor-parallel rank has all of it.
    OUTPUTS = auto()  # Dimension 0 (heads, channels or vocabulary) over tp, as in Megatron's ColumnParallelLinear.
    INPUTS = auto()  # Dimension 1 over tp, as in Megatron's RowParallelLinear.
    EXPERTS = auto()  # Dimension 0 of a stack [experts, out, in] over ep.


class Init(Enum):
    """A parameter's initial value. `k3train.model.init` draws them."""

    NORMAL = auto()  # N(0, initializer_range²).
    ZEROS = auto()
    ONES = auto()
    UNIFORM = auto()  # Uniform in ±1/√(the last dimension).
    STEP_BIAS = auto()  # The bias of KDA's decay gate, drawn as Mamba-2 draws its dt_bias.
    PASS_LAST_INPUT = auto()  # [0 … 0 I]: the output is the last part of the input.


@dataclass(frozen=True)
class ParameterSpec:
    """All that training needs to know of one tensor of the model.

    Attributes:
        shape: The shape of the whole, unsharded tensor.
        split: How tensor or expert parallelism divides it.
        muon_blocks: None if AdamW updates it. Otherwise Muon does, and this has the numbers of rows in the blocks that
            it orthogonalizes separately. The pattern repeats down the matrix, or for each expert of a stack. So
            ``(128, 64)`` is two blocks for each head of 192 rows.
        weight_decay: Whether it decays. Muon's parameters all do.
        init: Its initial value.
        is_buffer: Whether it is saved with the weights but has no gradient, as the routers' biases are.
        float32: Whether it stays in float32 in a model of lower precision, both in memory and in files.
        hf_name: Its name in the Hugging Face format. A stack is stored there as one matrix for each expert.
        hf_padded_length: The length to which the release pads this vector with zeros, or 0.
        adapts: For A or B of a LoRA adapter, the name of the matrix that it adapts.
        packed: Whether it is a stack in MXFP4, as bytes. A row has its 4-bit values and then their scales, and `shape`
            counts those bytes.
    """

    shape: tuple[int, ...]
    split: Split = Split.NONE
    muon_blocks: tuple[int, ...] | None = None
    weight_decay: bool = False
    init: Init = Init.NORMAL
    is_buffer: bool = False
    float32: bool = False
    hf_name: str = ""
    hf_padded_length: int = 0
    adapts: str = ""
    packed: bool = False

    @property
    def is_expert_stack(self) -> bool:
        return self.split is Split.EXPERTS


Specs = dict[str, ParameterSpec]


def _muon(*shape: int, split: Split = Split.NONE, blocks: tuple[int, ...] | None = None) -> ParameterSpec:
    """A matrix that Muon updates: as a whole, unless `blocks` divides its rows."""
    return ParameterSpec(shape, split, muon_blocks=blocks or (shape[-2],), weight_decay=True)


def _adamw(*shape: int, split: Split = Split.NONE, hf_name: str = "") -> ParameterSpec:
    """A matrix that AdamW updates, with weight decay."""
    return ParameterSpec(shape, split, weight_decay=True, hf_name=hf_name)


def _gain(width: int, hf_name: str = "") -> ParameterSpec:
    """An RMSNorm's gain: AdamW, without weight decay."""
    return ParameterSpec((width,), init=Init.ONES, hf_name=hf_name)


def _attn_res_query(width: int) -> ParameterSpec:
    """The query that weighs the AttnRes blocks: AdamW, without weight decay. Zero gives all blocks the same weight."""
    return ParameterSpec((1, width), init=Init.ZEROS)


def _nested(prefix: str, specs: Specs, hf_prefix: str | None = None) -> Specs:
    """Puts a submodule's entries under `prefix`, and their Hugging Face names under `hf_prefix` if that differs."""
    hf_prefix = prefix if hf_prefix is None else hf_prefix
    return {prefix + name: replace(spec, hf_name=hf_prefix + (spec.hf_name or name)) for name, spec in specs.items()}


def _kda_core(config: ModelConfig) -> Specs:
    channels = config.kda_num_heads * config.kda_head_dim
    convolution = ParameterSpec((channels, 1, config.short_conv_kernel_size), Split.OUTPUTS, init=Init.UNIFORM)
    specs = {
        "A_log": ParameterSpec(
            (config.kda_num_heads,), Split.OUTPUTS, init=Init.ZEROS, hf_padded_length=config.kda_head_dim
        ),
        "dt_bias": ParameterSpec((channels,), Split.OUTPUTS, init=Init.STEP_BIAS),
        "q_conv1d.weight": convolution,
        "k_conv1d.weight": convolution,
        "v_conv1d.weight": convolution,
        "o_norm.weight": _gain(config.kda_head_dim),
    }
    return {name: replace(spec, float32=True) for name, spec in specs.items()}


def _kda(config: ModelConfig) -> Specs:
    width = config.hidden_size
    head_dim = config.kda_head_dim
    channels = config.kda_num_heads * head_dim
    per_head = (head_dim,)
    return {
        "q_proj.weight": _muon(channels, width, split=Split.OUTPUTS, blocks=per_head),
        "k_proj.weight": _muon(channels, width, split=Split.OUTPUTS, blocks=per_head),
        "v_proj.weight": _muon(channels, width, split=Split.OUTPUTS, blocks=per_head),
        "f_a_proj.weight": _muon(head_dim, width),
        "f_b_proj.weight": _muon(channels, head_dim, split=Split.OUTPUTS, blocks=per_head),
        "b_proj.weight": _adamw(config.kda_num_heads, width, split=Split.OUTPUTS),
        "g_proj.weight": _muon(channels, width, split=Split.OUTPUTS, blocks=per_head),
        **_nested("core.", _kda_core(config), hf_prefix=""),
        "o_proj.weight": _muon(width, channels, split=Split.INPUTS),
    }


def _mla(config: ModelConfig) -> Specs:
    width = config.hidden_size
    heads = config.num_attention_heads
    query = (config.qk_nope_head_dim, config.qk_rope_head_dim)
    latent = (config.kv_lora_rank, config.qk_rope_head_dim)
    key_value = (config.qk_nope_head_dim, config.v_head_dim)
    return {
        "q_a_proj.weight": _muon(config.q_lora_rank, width),
        "q_a_layernorm.weight": _gain(config.q_lora_rank),
        "q_b_proj.weight": _muon(heads * sum(query), config.q_lora_rank, split=Split.OUTPUTS, blocks=query),
        "kv_a_proj_with_mqa.weight": _muon(sum(latent), width, blocks=latent),
        "kv_a_layernorm.weight": _gain(config.kv_lora_rank),
        "kv_b_proj.weight": _muon(heads * sum(key_value), config.kv_lora_rank, split=Split.OUTPUTS, blocks=key_value),
        "g_proj.weight": _muon(heads * config.v_head_dim, width, split=Split.OUTPUTS, blocks=(config.v_head_dim,)),
        "o_proj.weight": _muon(width, heads * config.v_head_dim, split=Split.INPUTS),
    }


def _feed_forward(width: int, inner_width: int) -> Specs:
    return {
        "gate_proj.weight": _muon(inner_width, width, split=Split.OUTPUTS),
        "up_proj.weight": _muon(inner_width, width, split=Split.OUTPUTS),
        "down_proj.weight": _muon(width, inner_width, split=Split.INPUTS),
    }


def _latent_moe(config: ModelConfig) -> Specs:
    width = config.hidden_size
    experts = config.num_experts
    latent = config.routed_expert_hidden_size
    inner_width = config.moe_intermediate_size
    return {
        "gate.weight": _muon(experts, width),
        "gate.e_score_correction_bias": ParameterSpec((experts,), init=Init.ZEROS, is_buffer=True, float32=True),
        "routed_expert_down_proj.weight": _muon(latent, width),
        "experts.w1": _muon(experts, inner_width, latent, split=Split.EXPERTS),
        "experts.w2": _muon(experts, latent, inner_width, split=Split.EXPERTS),
        "experts.w3": _muon(experts, inner_width, latent, split=Split.EXPERTS),
        "routed_expert_norm.weight": _gain(latent),
        "routed_expert_up_proj.weight": _muon(width, latent),
        **_nested("shared_experts.", _feed_forward(width, config.num_shared_experts * inner_width)),
    }


@functools.lru_cache(maxsize=16)
def _decoder_layer(config: ModelConfig, *, mla: bool, dense: bool) -> Specs:
    width = config.hidden_size
    if dense:
        mlp = _nested("mlp.", _feed_forward(width, config.intermediate_size))
    else:
        mlp = _nested("block_sparse_moe.", _latent_moe(config))
    return {
        **_attn_res_mix(config, "self_attention_res"),
        "input_layernorm.weight": _gain(width),
        **_nested("self_attn.", _mla(config) if mla else _kda(config)),
        **_attn_res_mix(config, "mlp_res"),
        "post_attention_layernorm.weight": _gain(width),
        **mlp,
    }


def _attn_res_mix(config: ModelConfig, name: str) -> Specs:
    """The norm and the query of one AttnRes mix. A plain residual stream has neither."""
    if not config.attn_res:
        return {}
    width = config.hidden_size
    return {f"{name}_norm.weight": _gain(width), f"{name}_proj.weight": _attn_res_query(width)}


def _final_norm(config: ModelConfig) -> Specs:
    return {**_attn_res_mix(config, "output_attn_res"), "norm.weight": _gain(config.hidden_size)}


def _mtp_layer(config: ModelConfig) -> Specs:
    width = config.hidden_size
    specs = {
        "feature_norm.weight": _gain(width),
        "embedding_norm.weight": _gain(width),
        "input_proj.weight": _muon(width, 2 * width),
        **_nested("layer.", _decoder_layer(config, mla=True, dense=False)),
        **_nested("readout.", _final_norm(config)),
    }
    if config.draft_blocks:
        feature_proj = _muon(width, len(config.draft_blocks) * width)
        specs["feature_proj.weight"] = replace(feature_proj, init=Init.PASS_LAST_INPUT)
    return specs


def _vision_block(config: VisionConfig) -> Specs:
    width = config.hidden_size
    return {
        "norm0.weight": _gain(width),
        "wqkv.weight": _adamw(3 * config.qkv_hidden_size, width),
        "wo.weight": _adamw(width, config.qkv_hidden_size),
        "norm1.weight": _gain(width),
        "fc0.weight": _adamw(config.intermediate_size, width, hf_name="mlp.fc0.weight"),
        "fc1.weight": _adamw(width, config.intermediate_size, hf_name="mlp.fc1.weight"),
    }


def _vision(config: VisionConfig, text_width: int) -> Specs:
    width = config.hidden_size
    merged = MERGE * MERGE * width
    positions = (config.pos_emb_height, config.pos_emb_width, width)
    specs = {
        "patch_proj.weight": _adamw(width, 3, PATCH, PATCH, hf_name="vision_tower.patch_embed.proj.weight"),
        "pos_emb.weight": ParameterSpec(positions, hf_name="vision_tower.patch_embed.pos_emb.weight"),
    }
    for index in range(config.num_hidden_layers):
        specs |= _nested(f"blocks.{index}.", _vision_block(config), f"vision_tower.encoder.blocks.{index}.")
    return specs | {
        "final_layernorm.weight": _gain(width, hf_name="vision_tower.encoder.final_layernorm.weight"),
        "merge_proj.weight": _adamw(merged, merged, hf_name="mm_projector.proj.0.weight"),
        "text_proj.weight": _adamw(text_width, merged, hf_name="mm_projector.proj.2.weight"),
        "post_norm.weight": _gain(text_width, hf_name="mm_projector.post_norm.weight"),
    }


@functools.lru_cache(maxsize=32)
def parameter_specs(config: ModelConfig, layers: range | None = None) -> Mapping[str, ParameterSpec]:
    """Returns the spec of every tensor in ``K3(config, layers).state_dict()``, by name.

    With `layers`, it has those of one pipeline stage: the first has the embeddings too, and the last has the head.
    """
    layers = range(config.num_hidden_layers) if layers is None else layers
    text = "language_model.model."
    vocabulary = {"weight": _adamw(config.vocab_size, config.hidden_size, split=Split.OUTPUTS)}
    mla_layers = config.mla_layers
    specs: Specs = {}
    if layers.start == 0:
        specs |= _nested("embed_tokens.", vocabulary, f"{text}embed_tokens.")
        if config.vision:
            specs |= _nested("vision.", _vision(config.vision, config.hidden_size), hf_prefix="")
    for index in layers:
        layer = _decoder_layer(config, mla=index in mla_layers, dense=index < config.first_k_dense_replace)
        specs |= _nested(f"layers.{index}.", layer, f"{text}layers.{index}.")
    if layers.stop == config.num_hidden_layers:
        specs |= _nested("readout.", _final_norm(config), text)
        specs |= _nested("lm_head.", vocabulary, "language_model.lm_head.")
        if config.num_nextn_predict_layers:
            specs |= _nested("mtp.", _mtp_layer(config), f"{text}mtp.")
    return specs


def table_differences(specs: Mapping[str, ParameterSpec], shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Describes each way in which a built model's `shapes` differ from its `specs`."""
    differences = [f"{name} is in the table but not in the model" for name in specs if name not in shapes]
    for name, shape in shapes.items():
        if name not in specs:
            differences.append(f"{name} is in the model but not in the table")
        elif shape != specs[name].shape:
            differences.append(f"{name} is {list(shape)} in the model but {list(specs[name].shape)} in the table")
    return differences
