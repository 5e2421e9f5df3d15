"""Parameters and floating-point operations, from the sizes alone."""

from __future__ import annotations

import re
from dataclasses import dataclass

from k3train.config import ModelConfig, VisionConfig

_PATCH_VALUES = 3 * 14 * 14
# A config does not say how many pictures its data has. This share of tokens, in pictures of this grid, is assumed.
MEDIA_SHARE = 0.25
PICTURE = (1, 32, 32)
PICTURE_TOKENS = 256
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
    """Router biases are included. `active` is what one text token uses, without the embedding table."""

    text: int
    vision: int
    mtp: int
    active: int

    @property
    def total(self) -> int:
        """As the release counts it, without the MTP layer."""
        return self.text + self.vision


def _mixer(m: ModelConfig, mla: bool) -> int:
    if mla:
        heads = m.num_attention_heads
        latent = m.kv_lora_rank + m.qk_rope_head_dim
        query = m.q_lora_rank * (m.hidden_size + 1 + heads * (m.qk_nope_head_dim + m.qk_rope_head_dim))
        key_value = latent * m.hidden_size + m.kv_lora_rank * (1 + heads * (m.qk_nope_head_dim + m.v_head_dim))
        return query + key_value + 2 * m.hidden_size * heads * m.v_head_dim
    channels = m.kda_num_heads * m.kda_head_dim
    projections = m.hidden_size * (5 * channels + m.kda_head_dim + m.kda_num_heads) + m.kda_head_dim * channels
    return projections + channels * (3 * m.short_conv_kernel_size + 1) + m.kda_num_heads + m.kda_head_dim


def _layer(m: ModelConfig, experts: int, *, mla: bool, dense: bool) -> int:
    """With `experts` routed experts counted."""
    width = m.hidden_size
    latent = m.routed_expert_hidden_size
    if dense:
        feed_forward = 3 * width * m.intermediate_size
    else:
        routing = m.num_experts * (width + 1) + latent * (2 * width + 1)
        feed_forward = routing + 3 * m.moe_intermediate_size * (experts * latent + m.num_shared_experts * width)
    return 6 * width + _mixer(m, mla) + feed_forward


def _layers(m: ModelConfig, experts: int) -> list[int]:
    mla = m.mla_layers
    return [_layer(m, experts, mla=n in mla, dense=n < m.first_k_dense_replace) for n in range(m.num_hidden_layers)]


def _mtp(m: ModelConfig, experts: int) -> int:
    layer = _layer(m, experts, mla=True, dense=False)
    return m.num_nextn_predict_layers * (layer + m.hidden_size * ((2 + len(m.draft_blocks)) * m.hidden_size + 5))


def _vision(v: VisionConfig, text_width: int) -> tuple[int, int]:
    """The parameters that every patch passes, and those that every media token passes."""
    block = v.hidden_size * (4 * v.qkv_hidden_size + 2 * v.intermediate_size + 2)
    merged = 4 * v.hidden_size
    return v.num_hidden_layers * block + v.hidden_size * (_PATCH_VALUES + 1), merged * (
        merged + text_width
    ) + text_width


def parameters(m: ModelConfig) -> ParameterCounts:
    table = m.vocab_size * m.hidden_size
    readout = 3 * m.hidden_size
    vision = 0
    if v := m.vision:
        vision = sum(_vision(v, m.hidden_size)) + v.pos_emb_height * v.pos_emb_width * v.hidden_size
    return ParameterCounts(
        text=sum(_layers(m, m.num_experts)) + 2 * table + readout,
        vision=vision,
        mtp=_mtp(m, m.num_experts),
        active=sum(_layers(m, m.num_experts_per_token)) + table + readout,
    )


def _attention_flops(m: ModelConfig, keys: float) -> float:
    return 6 * m.num_attention_heads * (m.qk_nope_head_dim + m.qk_rope_head_dim + m.v_head_dim) * keys


def layer_flops(m: ModelConfig, keys: float) -> list[float]:
    """For each layer, forward and backward, for a token that attends to `keys` tokens.

    A parameter that a token uses costs 6. KDA's recurrence costs 18·D² a head: three products with the state.
    """
    recurrence = 18 * m.kda_num_heads * m.kda_head_dim**2
    mla = m.mla_layers
    active = _layers(m, m.num_experts_per_token)
    return [6 * used + (_attention_flops(m, keys) if n in mla else recurrence) for n, used in enumerate(active)]


def head_flops(m: ModelConfig, keys: float) -> float:
    """What follows the layers: the head, and the MTP layer with its own pass through the head."""
    head = 6 * m.vocab_size * m.hidden_size
    return head + 6 * _mtp(m, m.num_experts_per_token) + m.num_nextn_predict_layers * (head + _attention_flops(m, keys))


def token_flops(m: ModelConfig, keys: float) -> float:
    return sum(layer_flops(m, keys)) + head_flops(m, keys)


def draft_flops(m: ModelConfig, keys: float, unroll: int) -> float:
    """For a token, in the tuning of a draft. The layers only go forward, and the head gets no gradient."""
    head = 2 * m.vocab_size * m.hidden_size
    fusing = len(m.draft_blocks) * m.hidden_size**2
    step = 6 * (_mtp(m, m.num_experts_per_token) - fusing) + _attention_flops(m, keys) + 2 * head
    return sum(layer_flops(m, keys)) / 3 + head + 4 * fusing + unroll * step


def item_flops(m: ModelConfig, grid: tuple[int, int, int]) -> float:
    """Forward and backward of the tower and projector for one picture or clip."""
    assert m.vision is not None
    patches = grid[0] * grid[1] * grid[2]
    (by_patch, by_token) = _vision(m.vision, m.hidden_size)
    attention = 12 * m.vision.num_hidden_layers * m.vision.qkv_hidden_size * patches
    return patches * (6 * by_patch + attention) + 6 * by_token * grid[1] * grid[2] / 4


def pictures(length: int, media_share: float) -> int:
    """The whole ones in a row."""
    return int(length * media_share) // PICTURE_TOKENS


def tower_flops(m: ModelConfig, length: int, media_share: float = MEDIA_SHARE) -> float:
    """The vision tower's, for each token of a row."""
    return pictures(length, media_share) * item_flops(m, PICTURE) / length if m.vision else 0.0


def peak_tflops(device_name: str, dtype: str) -> float | None:
    """Nothing for a device or a precision whose peak is not known: a guess would give a false MFU."""
    if dtype != "bfloat16" or "MIG" in device_name:
        return None
    return next((peak for pattern, peak in _PEAK_TFLOPS.items() if re.search(pattern, device_name)), None)
