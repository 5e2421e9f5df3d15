"""The model's sizes. Names follow the released ``config.json``; defaults are the released values."""

from __future__ import annotations

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from k3train.config.fields import AnyPath, Count, Line, Positive, PositiveReal, Section, listed

MX_RUN = 32


def _usual_mla_layers(layers: int) -> tuple[int, ...]:
    return tuple(number for number in range(1, layers + 1) if number % 4 == 0 or number == layers)


class VisionConfig(Section):
    """MoonViT-V2 and its projector."""

    num_hidden_layers: Positive = 27
    hidden_size: Positive = 1024
    intermediate_size: Positive = 4096
    num_attention_heads: Positive = 12
    qkv_hidden_size: Positive = 1536
    pos_emb_height: Positive = 64
    pos_emb_width: Positive = 64
    projector_ln_eps: PositiveReal = 1e-5

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.qkv_hidden_size % (4 * self.num_attention_heads):
            raise ValueError(
                f"model.vision.qkv_hidden_size={self.qkv_hidden_size} must be a multiple of "
                f"4 * model.vision.num_attention_heads = {4 * self.num_attention_heads}: "
                "each head rotates pairs of channels by row and by column"
            )
        if self.hidden_size % 2:
            raise ValueError(f"model.vision.hidden_size={self.hidden_size} must be even")
        return self


class ModelConfig(Section):
    preset: Line | None = None
    pretrained: AnyPath | None = None

    vocab_size: Positive = 163840
    hidden_size: Positive = 7168
    num_hidden_layers: Positive = 93
    full_attn_layers: Annotated[tuple[Positive, ...], BeforeValidator(listed)] | None = None
    attn_res_block_size: Positive = 12
    rms_norm_eps: PositiveReal = 1e-5
    initializer_range: PositiveReal = 0.02
    max_position_embeddings: Positive = 1048576

    kda_num_heads: Positive = 96
    kda_head_dim: Positive = 128
    short_conv_kernel_size: Positive = 4
    # Sixteen steps of the strongest decay must stay above e^-80, which float32 and bfloat16 can hold.
    gate_lower_bound: Annotated[float, Field(ge=-5, lt=0)] = -5.0

    num_attention_heads: Positive = 96
    q_lora_rank: Positive = 1536
    kv_lora_rank: Positive = 512
    qk_nope_head_dim: Positive = 128
    qk_rope_head_dim: Positive = 64
    v_head_dim: Positive = 128

    first_k_dense_replace: Count = 1
    intermediate_size: Positive = 33792
    num_experts: Positive = 896
    num_experts_per_token: Positive = 16
    num_shared_experts: Positive = 2
    routed_expert_hidden_size: Positive = 3584
    moe_intermediate_size: Positive = 3072
    routed_scaling_factor: PositiveReal = 1.0
    activation_situ_beta: PositiveReal = 4.0
    activation_situ_linear_beta: PositiveReal = 25.0

    num_nextn_predict_layers: Annotated[Count, Field(le=1)] = 0
    draft_blocks: Annotated[tuple[Positive, ...], BeforeValidator(listed)] = ()
    vision: VisionConfig | None = None

    bos_token_id: Count | None = None
    eos_token_id: Count | None = None
    pad_token_id: Count | None = None
    media_placeholder_token_id: Count | None = None

    @field_validator("full_attn_layers")
    @classmethod
    def _normalise_layers(cls, value: tuple[int, ...] | None, info: ValidationInfo) -> tuple[int, ...] | None:
        """The usual pattern is stored as nothing, so that it follows a change of depth."""
        layers = info.data.get("num_hidden_layers")
        if value is None or layers is None:
            return value
        if any(number > layers for number in value):
            raise ValueError(f"counts layers from 1 to model.num_hidden_layers={layers}")
        value = tuple(sorted(set(value)))
        return None if value == _usual_mla_layers(layers) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_experts_per_token >= self.num_experts:
            raise ValueError(
                f"model.num_experts_per_token={self.num_experts_per_token} must be less than "
                f"model.num_experts={self.num_experts}: balancing looks at the best expert that was not chosen"
            )
        if self.vision and self.media_placeholder_token_id is None:
            raise ValueError("model.vision needs model.media_placeholder_token_id, the id that stands for a picture")
        blocks = list(self.draft_blocks)
        if blocks and (blocks != sorted(set(blocks)) or blocks[-1] != self.blocks):
            raise ValueError(
                f"model.draft_blocks={blocks} must rise, and end with the last of the model's {self.blocks} "
                "AttnRes blocks, which is what the MTP layer has learned to read"
            )
        return self

    @property
    def blocks(self) -> int:
        """The AttnRes blocks, without the embeddings."""
        return -(-self.num_hidden_layers // self.attn_res_block_size)

    @property
    def mla_layers(self) -> tuple[int, ...]:
        """The MLA layers, counted from 0. The others are KDA."""
        numbers = self.full_attn_layers
        return tuple(n - 1 for n in (_usual_mla_layers(self.num_hidden_layers) if numbers is None else numbers))

    @property
    def without_mtp(self) -> Self:
        return self.model_copy(update={"num_nextn_predict_layers": 0, "draft_blocks": ()})

    @property
    def unpackable(self) -> str | None:
        """An expert's width, as a setting, that MXFP4's runs of values do not divide."""
        widths = {key: getattr(self, key) for key in ("routed_expert_hidden_size", "moe_intermediate_size")}
        return next((f"model.{key}={width}" for key, width in widths.items() if width % MX_RUN), None)

    @property
    def architecture(self) -> dict[str, Any]:
        """The fields that decide what the weights are and compute: those that a resume must keep."""
        free = {"preset", "pretrained", "max_position_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"}
        return self.model_dump(mode="json", exclude=free)
