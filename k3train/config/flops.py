"""Counts a model's parameters and floating-point operations (FLOPs) from its sizes alone.

The formulas sum the shapes in `parameters.py`. MLA (multi-head latent attention) and KDA (Kimi Delta Attention) are the
two kinds of attention, AttnRes is the learned mix of residuals before each sublayer, and MTP is multi-token prediction.
"""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass

from k3train.config import ModelConfig, VisionConfig
from k3train.config.lora import LoraConfig
from k3train.config.lora_parameters import adapter_specs

_PATCH_VALUES = 3 * 14 * 14  # An RGB patch of 14 × 14 pixels.
# A config does not say how many images its data has. This share of the tokens is assumed, in images of this many
# patches (frames, rows, columns).
MEDIA_SHARE = 0.25
IMAGE_GRID = (1, 32, 32)
IMAGE_TOKENS = 256  # The projector merges 2 × 2 patches into one token.
# Dense bfloat16 TFLOP/s from NVIDIA's data sheets. The first pattern that matches the device's name counts.
_PEAK_TFLOPS = {
    r"\bH100 PCIe": 756.0,
    r"\bH[12]00 NVL": 835.0,
    r"\bG?H[128]00\b(?! PCIe)": 989.0,
    r"\bA100\b": 312.0,
    r"\bGB200\b": 2500.0,
    r"\bB200\b": 2250.0,
}


@dataclass(frozen=True)
class ParameterCounts:
    """A model's parameters by part, router biases included.

    `active` is what one text token uses, without the embedding table.
    """

    text: int
    vision: int
    mtp: int
    active: int

    @property
    def total(self) -> int:
        """The total as Moonshot counts it, without the MTP layer."""
        return self.text + self.vision


def _attention_parameters(model: ModelConfig, mla: bool) -> int:
    """Returns the parameters of one attention sublayer, MLA or KDA."""
    if mla:
        heads = model.num_attention_heads
        latent = model.kv_lora_rank + model.qk_rope_head_dim
        # Each of the two latents has a down projection, a norm (the 1) and an up projection.
        query = model.q_lora_rank * (model.hidden_size + 1 + heads * (model.qk_nope_head_dim + model.qk_rope_head_dim))
        key_value = latent * model.hidden_size + model.kv_lora_rank * (
            1 + heads * (model.qk_nope_head_dim + model.v_head_dim)
        )
        # The last term is the output gate and the output projection.
        return query + key_value + 2 * model.hidden_size * heads * model.v_head_dim
    channels = model.kda_num_heads * model.kda_head_dim
    # Five full projections (q, k, v, gate and output), the decay's low-rank pair, and the write strength's.
    projections = (
        model.hidden_size * (5 * channels + model.kda_head_dim + model.kda_num_heads) + model.kda_head_dim * channels
    )
    # The rest are three convolutions, dt_bias, A_log and the output norm.
    return projections + channels * (3 * model.short_conv_kernel_size + 1) + model.kda_num_heads + model.kda_head_dim


def _input_parameters(model: ModelConfig) -> int:
    """Returns the parameters before a sublayer or the head: its norm, and the norm and the query of its AttnRes mix."""
    return (3 if model.attn_res else 1) * model.hidden_size


def _layer_parameters(model: ModelConfig, experts: int, *, mla: bool, dense: bool) -> int:
    """Returns the parameters of one decoder layer, counting only `experts` of its routed experts."""
    width = model.hidden_size
    latent = model.routed_expert_hidden_size
    if dense:
        feed_forward = 3 * width * model.intermediate_size
    else:
        # The router with its bias, and the projections into and out of the experts' latent width, with one norm.
        routing = model.num_experts * (width + 1) + latent * (2 * width + 1)
        feed_forward = routing + 3 * model.moe_intermediate_size * (experts * latent + model.num_shared_experts * width)
    return 2 * _input_parameters(model) + _attention_parameters(model, mla) + feed_forward


def _parameters_by_layer(model: ModelConfig, experts: int) -> list[int]:
    mla = model.mla_layers
    return [
        _layer_parameters(model, experts, mla=n in mla, dense=n < model.first_k_dense_replace)
        for n in range(model.num_hidden_layers)
    ]


def _mtp_parameters(model: ModelConfig, experts: int) -> int:
    layer = _layer_parameters(model, experts, mla=True, dense=False)
    # Beside its decoder layer it has an input projection, a projection of the blocks that a draft reads, two input
    # norms and a final norm.
    return model.num_nextn_predict_layers * (
        layer + model.hidden_size * ((2 + len(model.draft_blocks)) * model.hidden_size + 2) + _input_parameters(model)
    )


def _vision_parameters(vision: VisionConfig, text_width: int) -> tuple[int, int]:
    """Returns the vision parameters that every patch passes, and those that every merged image token passes."""
    block = vision.hidden_size * (4 * vision.qkv_hidden_size + 2 * vision.intermediate_size + 2)
    merged = 4 * vision.hidden_size
    by_patch = vision.num_hidden_layers * block + vision.hidden_size * (_PATCH_VALUES + 1)
    by_token = merged * (merged + text_width) + text_width
    return by_patch, by_token


def parameters(model: ModelConfig) -> ParameterCounts:
    """Counts the model's parameters."""
    table = model.vocab_size * model.hidden_size
    final_norm = _input_parameters(model)
    vision = 0
    if tower := model.vision:
        positions = tower.pos_emb_height * tower.pos_emb_width * tower.hidden_size
        vision = sum(_vision_parameters(tower, model.hidden_size)) + positions
    return ParameterCounts(
        text=sum(_parameters_by_layer(model, model.num_experts)) + 2 * table + final_norm,
        vision=vision,
        mtp=_mtp_parameters(model, model.num_experts),
        active=sum(_parameters_by_layer(model, model.num_experts_per_token)) + table + final_norm,
    )


def _attention_flops(model: ModelConfig, keys: float) -> float:
    """Returns the FLOPs of one token's MLA scores and values, forward and backward, over `keys` tokens."""
    return 6 * model.num_attention_heads * (model.qk_nope_head_dim + model.qk_rope_head_dim + model.v_head_dim) * keys


@functools.lru_cache(maxsize=8)
def _active_adapters(model: ModelConfig, lora: LoraConfig) -> tuple[int, ...]:
    """Returns, for each layer, the parameters of LoRA's adapters that one token uses."""
    counts = [0] * model.num_hidden_layers
    for name, spec in adapter_specs(model, lora).items():
        copies = model.num_experts_per_token if spec.is_expert_stack else 1
        counts[int(name.split(".")[1])] += copies * math.prod(spec.shape[-2:])
    return tuple(counts)


def layer_flops(model: ModelConfig, keys: float, lora: LoraConfig | None = None) -> list[float]:
    """Returns each layer's FLOPs, forward and backward, for one token that attends to `keys` tokens.

    A parameter that the token uses costs 6, or 4 in the base of `lora`, which has no gradient. KDA's recurrence costs
    18·D² for each head: three matmuls with the state.
    """
    recurrence = 18 * model.kda_num_heads * model.kda_head_dim**2
    mla = model.mla_layers
    active = _parameters_by_layer(model, model.num_experts_per_token)
    matmuls = [6 * used for used in active]
    if lora:
        matmuls = [4 * used + 6 * added for used, added in zip(active, _active_adapters(model, lora), strict=True)]
    return [flops + (_attention_flops(model, keys) if n in mla else recurrence) for n, flops in enumerate(matmuls)]


def head_flops(model: ModelConfig, keys: float, lora: LoraConfig | None = None) -> float:
    """Returns one token's FLOPs after the layers: the LM head, and the MTP layer with its own pass through the head."""
    each = 4 if lora else 6
    head = each * model.vocab_size * model.hidden_size
    return (
        head
        + each * _mtp_parameters(model, model.num_experts_per_token)
        + model.num_nextn_predict_layers * (head + _attention_flops(model, keys))
    )


def token_flops(model: ModelConfig, keys: float, lora: LoraConfig | None = None) -> float:
    """Returns the FLOPs of training on one text token that attends to `keys` tokens."""
    return sum(layer_flops(model, keys, lora)) + head_flops(model, keys, lora)


def draft_flops(model: ModelConfig, keys: float, unroll: int) -> float:
    """Returns one token's FLOPs when tuning a draft. The layers only run forward, and the head gets no gradient."""
    head = 2 * model.vocab_size * model.hidden_size
    # The projection of the AttnRes blocks that the draft reads. It runs once, and its input needs no gradient.
    fusing = len(model.draft_blocks) * model.hidden_size**2
    # One of the `unroll` draft tokens: the MTP layer, and the head forward and back to its input.
    step = 6 * (_mtp_parameters(model, model.num_experts_per_token) - fusing) + _attention_flops(model, keys) + 2 * head
    return sum(layer_flops(model, keys)) / 3 + head + 4 * fusing + unroll * step


def image_flops(model: ModelConfig, grid: tuple[int, int, int], lora: LoraConfig | None = None) -> float:
    """Returns the FLOPs of the vision tower and projector, forward and backward, for one image or video.

    `grid` is its size in patches: frames, rows and columns. Under `lora` they only run forward.
    """
    assert model.vision is not None
    patches = grid[0] * grid[1] * grid[2]
    by_patch, by_token = _vision_parameters(model.vision, model.hidden_size)
    attention = 12 * model.vision.num_hidden_layers * model.vision.qkv_hidden_size * patches
    flops = patches * (6 * by_patch + attention) + 6 * by_token * grid[1] * grid[2] / 4
    return flops / 3 if lora else flops


def images_per_sequence(length: int, media_share: float) -> int:
    """Returns the number of whole images that a sequence of `length` tokens is assumed to have."""
    return int(length * media_share) // IMAGE_TOKENS


def tower_flops(
    model: ModelConfig, length: int, media_share: float = MEDIA_SHARE, lora: LoraConfig | None = None
) -> float:
    """Returns the vision tower's FLOPs for each token of a sequence, at the assumed share of image tokens."""
    if not model.vision:
        return 0.0
    return images_per_sequence(length, media_share) * image_flops(model, IMAGE_GRID, lora) / length


def peak_tflops(device_name: str, dtype: str) -> float | None:
    """Returns a device's peak TFLOP/s, or None if it is not known: a guess would give a false MFU."""
    if dtype != "bfloat16" or "MIG" in device_name:
        return None
    return next((peak for pattern, peak in _PEAK_TFLOPS.items() if re.search(pattern, device_name)), None)
