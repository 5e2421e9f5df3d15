"""The model's sizes. Their names and defaults are those of Kimi K3's ``config.json``."""

from __future__ import annotations

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from k3train.config.fields import AnyPath, Count, Line, Positive, PositiveReal, Section, listed

MX_BLOCK_SIZE = 32  # The number of consecutive values that share one scale in MXFP4.


def _usual_mla_layers(layers: int) -> tuple[int, ...]:
    """Returns K3's pattern of MLA layers, counted from 1: every fourth layer, and the last."""
    return tuple(number for number in range(1, layers + 1) if number % 4 == 0 or number == layers)


class VisionConfig(Section):
    """The sizes of the vision tower, MoonViT-V2, and of its projector."""

    num_hidden_layers: Positive = 27
    """Transformer blocks."""
    hidden_size: Positive = 1024
    """The width of a patch's features."""
    intermediate_size: Positive = 4096
    """The inner width of a block's MLP."""
    num_attention_heads: Positive = 12
    """Attention heads."""
    qkv_hidden_size: Positive = 1536
    """The width of all heads together."""
    pos_emb_height: Positive = 64
    """Rows of the position embedding."""
    pos_emb_width: Positive = 64
    """Its columns."""
    projector_ln_eps: PositiveReal = 1e-5
    """The epsilon of the projector's norm."""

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
    """The ``model`` section: the architecture, and the weights to start from."""

    preset: Line | None = None
    """A named set of sizes: `tiny`, `tiny-vision`, `demo`, `small`, `k3-2b`, `k3-16b`, `k3-130b`, `k3` (text only) or
    `k3-vision`.
    """
    pretrained: AnyPath | None = None
    """Weights to start from: a [folder in Hugging Face format](model.md#starting-from-the-release), or [a run or one of
    its checkpoints](model.md#starting-from-another-run). Its sizes replace the preset's.
    """

    vocab_size: Positive = 163840
    """Token ids."""
    hidden_size: Positive = 7168
    """The width of the residual stream."""
    num_hidden_layers: Positive = 93
    """Decoder layers."""
    full_attn_layers: Annotated[tuple[Positive, ...], BeforeValidator(listed)] | None = None
    """The layers with multi-head latent attention (MLA), counted from 1. By default, every fourth and the last. The
    others have Kimi Delta Attention (KDA).
    """
    attn_res: bool = True
    """`false` gives a [plain residual stream](sweeps.md#without-attnres) in place of attention residuals. Such a model
    cannot be exported.
    """
    attn_res_block_size: Positive = 12
    """Layers in one block of attention residuals (AttnRes)."""
    rms_norm_eps: PositiveReal = 1e-5
    """The epsilon of the RMSNorms."""
    initializer_range: PositiveReal = 0.02
    """The standard deviation of the initial weights."""
    max_position_embeddings: Positive = 1048576
    """The longest sequence allowed."""

    kda_num_heads: Positive = 96
    """KDA's heads."""
    kda_head_dim: Positive = 128
    """The width of a KDA head."""
    short_conv_kernel_size: Positive = 4
    """The length of KDA's convolution."""
    # Sixteen steps of the strongest decay must stay above e^-80, which float32 and bfloat16 can hold.
    gate_lower_bound: Annotated[float, Field(ge=-5, lt=0)] = -5.0
    """The lower bound of KDA's log decay, from −5 up to 0."""

    num_attention_heads: Positive = 96
    """MLA's heads."""
    q_lora_rank: Positive = 1536
    """The width of MLA's query latent."""
    kv_lora_rank: Positive = 512
    """The width of its key-value latent."""
    qk_nope_head_dim: Positive = 128
    """The width of a head's own part of a key."""
    qk_rope_head_dim: Positive = 64
    """The width of the part that all heads share."""
    v_head_dim: Positive = 128
    """The width of a head's values."""

    first_k_dense_replace: Count = 1
    """The number of first layers that are dense, and have no experts."""
    intermediate_size: Positive = 33792
    """The inner width of a dense layer's MLP."""
    num_experts: Positive = 896
    """Routed experts in a layer."""
    num_experts_per_token: Positive = 16
    """The experts that each token is routed to."""
    num_shared_experts: Positive = 2
    """The experts that every token passes."""
    routed_expert_hidden_size: Positive = 3584
    """The latent width in which routed experts work."""
    moe_intermediate_size: Positive = 3072
    """The inner width of an expert."""
    routed_scaling_factor: PositiveReal = 1.0
    """Multiplies the routing weights."""
    activation_situ_beta: PositiveReal = 4.0
    """SiTU-GLU's soft cap on its gate."""
    activation_situ_linear_beta: PositiveReal = 25.0
    """Its soft cap on the linear branch."""

    num_nextn_predict_layers: Annotated[Count, Field(le=1)] = 0
    """Multi-token prediction (MTP) layers: 0 or 1."""
    draft_blocks: Annotated[tuple[Positive, ...], BeforeValidator(listed)] = ()
    """The AttnRes blocks that a [draft](posttraining.md#the-draft) reads, counted from 1 and ending with the last.
    By default, the first, the middle and the last.
    """
    vision: VisionConfig | None = None
    """The vision tower's sizes, or `null` for none."""

    bos_token_id: Count | None = None
    """The id that begins a text, for an export."""
    eos_token_id: Count | None = None
    """The id that ends a text, for an export."""
    pad_token_id: Count | None = None
    """The id of padding, for an export."""
    media_placeholder_token_id: Count | None = None
    """The id that stands for an image's tokens."""

    @field_validator("full_attn_layers")
    @classmethod
    def _normalise_layers(cls, value: tuple[int, ...] | None, info: ValidationInfo) -> tuple[int, ...] | None:
        """Sorts the layers. The usual pattern is stored as None, so that it follows a change of depth."""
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
            raise ValueError("model.vision needs model.media_placeholder_token_id, the id that stands for an image")
        blocks = list(self.draft_blocks)
        if blocks and (blocks != sorted(set(blocks)) or blocks[-1] != self.blocks):
            raise ValueError(
                f"model.draft_blocks={blocks} must rise, and end with the last of the model's {self.blocks} "
                "AttnRes blocks, which is what the MTP layer has learned to read"
            )
        return self

    @property
    def blocks(self) -> int:
        """The number of AttnRes blocks, not counting the embeddings."""
        return -(-self.num_hidden_layers // self.attn_res_block_size)

    def opens_block(self, layer: int) -> bool:
        """Whether the running sum that enters a layer, counted from 0, is kept from then on as a finished block."""
        return self.finished_blocks(layer) > self.finished_blocks(layer - 1)

    def finished_blocks(self, layer: int) -> int:
        """Returns the number of blocks that are finished once a layer has begun. The embeddings are the first.

        A plain residual stream has none, unless the MTP layer needs the embeddings.
        """
        if self.attn_res:
            return layer // self.attn_res_block_size + 1
        return self.num_nextn_predict_layers if layer >= 0 else 0

    def residuals_before(self, layer: int) -> int:
        """Returns the number of residual tensors that enter a layer: the finished blocks and the running sum."""
        return self.finished_blocks(layer - 1) + 1

    @property
    def mla_layers(self) -> tuple[int, ...]:
        """The MLA layers, counted from 0. The others are KDA."""
        numbers = self.full_attn_layers
        if numbers is None:
            numbers = _usual_mla_layers(self.num_hidden_layers)
        return tuple(number - 1 for number in numbers)

    @property
    def without_mtp(self) -> Self:
        """The same model without its MTP layer and draft."""
        return self.model_copy(update={"num_nextn_predict_layers": 0, "draft_blocks": ()})

    @property
    def width_unfit_for_mxfp4(self) -> str | None:
        """The first expert width that MXFP4's block size does not divide, as ``model.KEY=VALUE``, or None."""
        widths = {key: getattr(self, key) for key in ("routed_expert_hidden_size", "moe_intermediate_size")}
        return next((f"model.{key}={width}" for key, width in widths.items() if width % MX_BLOCK_SIZE), None)

    @property
    def architecture(self) -> dict[str, Any]:
        """The fields that decide what the weights are and compute: those that a resume must keep."""
        free = {"preset", "pretrained", "max_position_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"}
        return self.model_dump(mode="json", exclude=free)
