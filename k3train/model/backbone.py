"""A layer under Block Attention Residuals, and the layers that read the result.

There is no residual stream. A token carries its finished blocks and the running sum of the open one, and each
sublayer reads a learned softmax mix of those. Here they are one tuple, `sources`, with the running sum last.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from k3train.config import ModelConfig
from k3train.kernels.documents import Documents
from k3train.kernels.precision import widen
from k3train.kernels.reference.attn_res import mix
from k3train.kernels.reference.loss import VocabShard
from k3train.kernels.registry import ops
from k3train.model.kda import KDA
from k3train.model.layers import FeedForward, Linear, RMSNorm, Weight
from k3train.model.mla import MLA
from k3train.model.moe import LatentMoE

Sources = tuple[Tensor, ...]
OtherLoss = Callable[[Tensor, Tensor, VocabShard], tuple[Tensor, Tensor]]


def _query(norm: RMSNorm, query: Weight) -> Tensor:
    return widen(norm.weight) * widen(query.weight[0])


def _read(sources: Sources, norm: RMSNorm, query: Weight, then: RMSNorm) -> Tensor:
    """A single source is its own mix, and the query gets no gradient from it."""
    return (
        ops.mix_and_norm(sources, _query(norm, query), then.weight, norm.eps) if len(sources) > 1 else then(sources[0])
    )


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, *, mla: bool, dense: bool, opens_block: bool) -> None:
        super().__init__()
        width = config.hidden_size
        eps = config.rms_norm_eps
        self.dense = dense
        self.opens_block = opens_block
        self.self_attention_res_norm = RMSNorm(width, eps)
        self.self_attention_res_proj = Weight(1, width)
        self.input_layernorm = RMSNorm(width, eps)
        self.self_attn = MLA(config) if mla else KDA(config)
        self.mlp_res_norm = RMSNorm(width, eps)
        self.mlp_res_proj = Weight(1, width)
        self.post_attention_layernorm = RMSNorm(width, eps)
        if dense:
            self.mlp = FeedForward(config, config.intermediate_size)
        else:
            self.block_sparse_moe = LatentMoE(config)

    def blocks(self, sources: Sources) -> Sources:
        """The blocks that are finished once this layer has begun."""
        return sources if self.opens_block else sources[:-1]

    def forward(self, sources: Sources, documents: Documents) -> Tensor:
        """The new running sum."""
        x = _read(sources, self.self_attention_res_norm, self.self_attention_res_proj, self.input_layernorm)
        running = self.self_attn(x, documents)
        if not self.opens_block:
            running = sources[-1] + running
        x = _read((*self.blocks(sources), running), self.mlp_res_norm, self.mlp_res_proj, self.post_attention_layernorm)
        return running + (self.mlp(x) if self.dense else self.block_sparse_moe(x))


class FinalNorm(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.output_attn_res_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.output_attn_res_proj = Weight(1, config.hidden_size)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, sources: Sources) -> tuple[Tensor, Tensor]:
        """The last mix, and the same normalised for the head."""
        feature = mix(sources, _query(self.output_attn_res_norm, self.output_attn_res_proj), self.norm.eps)
        return feature, self.norm(feature)


class MTPLayer(nn.Module):
    """Multi-token prediction. Its wiring is unpublished; this is DeepSeek-V3's, around one MLA and MoE layer.

    The backbone's last mix at token t and the embedding of token t + 1 predict token t + 2, through the same head.
    As a draft it also reads earlier blocks, and goes on from its own last mix.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.feature_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.embedding_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.input_proj = Linear(2 * config.hidden_size, config.hidden_size)
        self.layer = DecoderLayer(config, mla=True, dense=False, opens_block=True)
        self.readout = FinalNorm(config)
        self.blocks = config.draft_blocks
        width = config.hidden_size
        self.feature_proj = Linear(len(self.blocks) * width, width) if self.blocks else None

    def fuse(self, sources: Sources, last_mix: Tensor) -> Tensor:
        """A draft's feature. An earlier block gives its sum, and the last one the mix that the head reads."""
        if self.feature_proj is None:
            return last_mix
        return self.feature_proj(torch.cat([*(sources[block] for block in self.blocks[:-1]), last_mix], -1))

    def _join(self, feature: Tensor, next_embedding: Tensor) -> Tensor:
        return self.input_proj(torch.cat([self.feature_norm(feature), self.embedding_norm(next_embedding)], -1))

    def latent(self, feature: Tensor, next_embedding: Tensor) -> Tensor:
        """All that later tokens see of these, which takes neither attention nor experts."""
        mixer = self.layer.self_attn
        assert isinstance(mixer, MLA)
        return mixer.latent(self.layer.input_layernorm(self._join(feature, next_embedding)))

    def forward(self, feature: Tensor, next_embedding: Tensor, documents: Documents) -> tuple[Tensor, Tensor]:
        """As `FinalNorm` gives them."""
        x = self._join(feature, next_embedding)
        return self.readout((x, self.layer((x,), documents)))


class LMHead(Weight):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.vocab_size, config.hidden_size)
        self.share = VocabShard()

    def forward(
        self, hidden: Tensor, targets: Tensor | OtherLoss | None = None, weights: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The logits; or, given targets and their weights, the weighted loss and each token's own.

        Another loss comes through here too, since only within this call is the weight gathered.
        """
        if callable(targets):
            return targets(hidden, self.weight, self.share)
        if targets is None or weights is None:
            return F.linear(hidden, self.weight)
        total, losses = ops.linear_cross_entropy(
            hidden.flatten(0, -2), self.weight, targets.flatten(), weights.flatten(), self.share
        )
        return total, losses.view_as(targets)
