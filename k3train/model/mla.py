"""Gated multi-head latent attention (MLA), with no position encoding.

Keys and values are expanded from one small latent per token. It has two parts: a compressed vector of `kv_lora_rank`
values, and a key of `qk_rope_head_dim` values that all heads share. K3 does not rotate that key, despite the name.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from k3train.config import ModelConfig
from k3train.kernels.documents import Documents
from k3train.kernels.registry import ops
from k3train.model.injection import HasActivationPolicy, HasTensorParallel, sublayer
from k3train.model.layers import Linear, RMSNorm, Weight, project

# The released code gives these two norms their own ε, whatever the config says.
_LATENT_EPS = 1e-6


class InnerAttention(HasActivationPolicy):
    """The step of MLA that reads earlier tokens. Context parallelism and generation replace it.

    In its methods, `expansion` is the weight of `kv_b_proj`: [H·(own key + value), rank]. A head's *own* key is the
    part of its key that is not shared, of `qk_nope_head_dim` values, and *rank* is `kv_lora_rank`.
    """

    def __init__(self, config: ModelConfig) -> None:
        self.latent_widths = config.kv_lora_rank, config.qk_rope_head_dim
        self.head_widths = config.qk_nope_head_dim, config.v_head_dim

    def expand(self, latent: Tensor, expansion: Tensor) -> tuple[Tensor, Tensor]:
        """Expands `latent` [..., rank + shared key] to keys and values [..., H, D]."""
        return self.activations.elementwise(self._expand, latent, expansion, allow_fp8=False)

    def _expand(self, latent: Tensor, expansion: Tensor) -> tuple[Tensor, Tensor]:
        compressed, shared_key = latent.split(self.latent_widths, -1)
        by_head = F.linear(compressed, expansion).unflatten(-1, (-1, sum(self.head_widths)))
        own_key, value = by_head.split(self.head_widths, -1)
        return torch.cat([own_key, shared_key[..., None, :].expand(*own_key.shape[:-1], -1)], -1), value

    def fold(self, q: Tensor, expansion: Tensor) -> tuple[Tensor, Tensor]:
        """Absorbs the key expansion into the queries, so that they can attend to the latent itself.

        Returns those queries [B, T, H, rank + shared key], and the weight [H, Dv, rank] that expands an attended latent
        to values.
        """
        to_keys, to_values = expansion.unflatten(0, (q.shape[2], -1)).split(self.head_widths, 1)
        own, shared = q.split([self.head_widths[0], self.latent_widths[1]], -1)
        return torch.cat([torch.einsum("bthk,hkr->bthr", own, to_keys), shared], -1), to_values

    def __call__(
        self, q: Tensor, latent: Tensor, expansion: Tensor, documents: Documents, peak: Tensor | None
    ) -> Tensor:
        """Returns the heads' outputs [B, T, H, Dv].

        `peak` [H], if given, is a running maximum of each head's attention logits for QK-Clip. It is updated in place.
        """
        return ops.causal_attention(q, *self.expand(latent, expansion), documents, peak)


class MLA(nn.Module, HasTensorParallel, HasActivationPolicy):
    """The MLA sublayer, with a sigmoid gate on the heads' outputs."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.hidden_size
        heads = config.num_attention_heads
        self.query_width = config.qk_nope_head_dim + config.qk_rope_head_dim
        self.q_a_proj = Linear(width, config.q_lora_rank)
        self.q_a_layernorm = RMSNorm(config.q_lora_rank, _LATENT_EPS)
        # The queries are never stored in FP8: attention's backward pass needs exactly those that gave its log-sum-exp.
        self.q_b_proj = Linear(config.q_lora_rank, heads * self.query_width, allow_fp8=False)
        self.kv_a_proj_with_mqa = Linear(width, config.kv_lora_rank + config.qk_rope_head_dim)
        self.kv_a_layernorm = RMSNorm(config.kv_lora_rank, _LATENT_EPS)
        self.kv_b_proj = Weight(heads * (config.qk_nope_head_dim + config.v_head_dim), config.kv_lora_rank)
        self.g_proj = Linear(width, heads * config.v_head_dim)
        self.o_proj = Linear(heads * config.v_head_dim, width)
        self.attend = InnerAttention(config)
        # QK-Clip puts a tensor [H] here, to learn each head's maximum attention logit in training.
        self.peak_scores: Tensor | None = None

    def latent(self, x: Tensor) -> Tensor:
        """Returns the tokens' latents [B, T, rank + shared key]."""
        return self._normalize_latent(self.kv_a_proj_with_mqa(x))

    def _normalize_latent(self, projected: Tensor) -> Tensor:
        compressed, shared_key = projected.split(self.attend.latent_widths, -1)
        return torch.cat([self.kv_a_layernorm(compressed), shared_key], -1)

    @sublayer("mla")
    def forward(self, x: Tensor, documents: Documents) -> Tensor:
        wait_for_x = self.tp.start_gather(x)
        # Every tensor-parallel rank has the two down-projections whole, so each applies them only to its own tokens.
        low_rank_query, latent = project(x, self.q_a_proj, self.kv_a_proj_with_mqa)
        # The queries may be computed again from this copy. Unlike the norm's own result, it is never stored in FP8.
        wait_for_query = self.tp.start_gather(self.q_a_layernorm(low_rank_query).clone())
        wait_for_latent = self.tp.start_gather(self._normalize_latent(latent))
        gate = self.g_proj(wait_for_x())
        q = self.activations.elementwise(self.q_b_proj, wait_for_query(), allow_fp8=False)
        q = q.unflatten(-1, (-1, self.query_width))
        peak = self.peak_scores if self.training and not self.activations.is_recomputing() else None
        heads = self.attend(q, wait_for_latent(), self.kv_b_proj.weight, documents, peak)
        # Attention's backward pass needs exactly the `heads` that it gave, so they are not stored in FP8.
        gated = self.activations.elementwise(_apply_gate, heads.flatten(-2), gate, allow_fp8=False)
        return self.tp.reduce_scatter(self.o_proj(gated))


def _apply_gate(heads: Tensor, gate: Tensor) -> Tensor:
    return heads * gate.sigmoid()
