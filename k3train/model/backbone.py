"""The decoder layer under Block Attention Residuals (AttnRes), and the layers after the last one.

There is no residual stream. The layers are grouped in blocks, and a token carries the summed outputs of each finished
block (the embedding is the first) and the running sum of the current block. Each sublayer reads a learned softmax mix
of those. They are passed as one tuple, `residual_blocks`, with the running sum last.

With ``model.attn_res=false``, the running sum is a plain residual stream, and nothing else is read.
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
from k3train.model.injection import HasActivationPolicy, HasTensorParallel, sublayer
from k3train.model.kda import KDA
from k3train.model.layers import FeedForward, Linear, RMSNorm, Weight
from k3train.model.mla import MLA
from k3train.model.moe import ExpertOverride, LatentMoE

# The finished AttnRes blocks and the running sum, each [B, T, d].
ResidualBlocks = tuple[Tensor, ...]
# A custom loss. It takes the hidden states, this rank's rows of the head's weight, and their place in the vocabulary.
HeadLoss = Callable[[Tensor, Tensor, VocabShard], tuple[Tensor, Tensor]]


def _mix_query(norm: RMSNorm, query: Weight) -> Tensor:
    """Returns the query [d] of an AttnRes mix, with the gain of the keys' norm folded into it.

    A mix is attention over depth: a token's keys are its RMS-normalized blocks, and the query is a learned vector.
    """
    return widen(norm.weight) * widen(query.weight[0])


class DecoderLayer(nn.Module, HasActivationPolicy):
    """A KDA or MLA sublayer, then a dense MLP or an MoE. With `opens_block`, it begins a new AttnRes block."""

    def __init__(self, config: ModelConfig, *, mla: bool, dense: bool, opens_block: bool) -> None:
        super().__init__()
        width = config.hidden_size
        eps = config.rms_norm_eps
        self.dense = dense
        self.opens_block = opens_block
        self.attn_res = config.attn_res
        if self.attn_res:
            self.self_attention_res_norm = RMSNorm(width, eps)
            self.self_attention_res_proj = Weight(1, width)
        self.input_layernorm = RMSNorm(width, eps)
        self.self_attn = MLA(config) if mla else KDA(config)
        if self.attn_res:
            self.mlp_res_norm = RMSNorm(width, eps)
            self.mlp_res_proj = Weight(1, width)
        self.post_attention_layernorm = RMSNorm(width, eps)
        if dense:
            self.mlp = FeedForward(config, config.intermediate_size)
        else:
            self.block_sparse_moe = LatentMoE(config)

    def blocks(self, residual_blocks: ResidualBlocks) -> ResidualBlocks:
        """Returns the blocks that are finished once this layer has begun."""
        return residual_blocks if self.opens_block else residual_blocks[:-1]

    @sublayer("residuals")
    def forward(
        self, residual_blocks: ResidualBlocks, documents: Documents, override: ExpertOverride | None = None
    ) -> Tensor:
        """Returns the running sum [B, T, d], with this layer's two outputs added. `override` is for its router."""
        if not self.attn_res:
            running = residual_blocks[-1]
            running = running + self.self_attn(self.input_layernorm(running), documents)
            return running + self._feed_forward(self.post_attention_layernorm(running), override)
        x = self._mix(residual_blocks, self.self_attention_res_norm, self.self_attention_res_proj, self.input_layernorm)
        running = self.self_attn(x, documents)
        if not self.opens_block:
            running = residual_blocks[-1] + running
        with_running = (*self.blocks(residual_blocks), running)
        x = self._mix(with_running, self.mlp_res_norm, self.mlp_res_proj, self.post_attention_layernorm)
        return running + self._feed_forward(x, override)

    def _feed_forward(self, x: Tensor, override: ExpertOverride | None) -> Tensor:
        return self.mlp(x) if self.dense else self.block_sparse_moe(x, override)

    def _mix(self, residual_blocks: ResidualBlocks, key_norm: RMSNorm, query: Weight, input_norm: RMSNorm) -> Tensor:
        """Returns a sublayer's input: the softmax mix of the blocks, normalized by `input_norm`."""
        if len(residual_blocks) == 1:  # One block is its own mix, and the query gets no gradient from it.
            return input_norm(residual_blocks[0])
        return self.activations.elementwise(
            ops.mix_and_norm, residual_blocks, _mix_query(key_norm, query), input_norm.weight, key_norm.eps
        )


class FinalNorm(nn.Module):
    """The AttnRes mix after the last layer, and the norm before the LM head."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.attn_res = config.attn_res
        if self.attn_res:
            self.output_attn_res_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
            self.output_attn_res_proj = Weight(1, config.hidden_size)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.has_mtp = config.num_nextn_predict_layers > 0

    def forward(self, residual_blocks: ResidualBlocks) -> tuple[Tensor | None, Tensor]:
        """Returns the mix, or None if there is no MTP layer to read it, and the normalized mix, for the head."""
        if not self.attn_res:
            return residual_blocks[-1] if self.has_mtp else None, self.norm(residual_blocks[-1])
        query = _mix_query(self.output_attn_res_norm, self.output_attn_res_proj)
        if not self.has_mtp:
            return None, ops.mix_and_norm(residual_blocks, query, self.norm.weight, self.norm.eps)
        feature = mix(residual_blocks, query, self.norm.eps)
        return feature, self.norm(feature)


class MTPLayer(nn.Module):
    """The multi-token prediction (MTP) layer. K3's wiring is unpublished, so this is DeepSeek-V3's.

    The backbone's last mix at token t and the embedding of token t + 1 pass through one MLA and MoE layer, and predict
    token t + 2 through the shared head. As a draft for speculative decoding, it also reads earlier AttnRes blocks, and
    feeds its own last mix back in to predict further tokens.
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

    def fuse(self, residual_blocks: ResidualBlocks, last_mix: Tensor) -> Tensor:
        """Returns a draft's input feature: a projection of the chosen earlier blocks and the backbone's last mix."""
        if self.feature_proj is None:
            return last_mix
        return self.feature_proj(torch.cat([*(residual_blocks[block] for block in self.blocks[:-1]), last_mix], -1))

    def _join(self, feature: Tensor, next_embedding: Tensor) -> Tensor:
        return self.input_proj(torch.cat([self.feature_norm(feature), self.embedding_norm(next_embedding)], -1))

    def latent(self, feature: Tensor, next_embedding: Tensor) -> Tensor:
        """Returns the tokens' MLA latents, for the cache.

        Later tokens read nothing else from this layer, so the rest of it is not computed.
        """
        mixer = self.layer.self_attn
        assert isinstance(mixer, MLA)
        return mixer.latent(self.layer.input_layernorm(self._join(feature, next_embedding)))

    def forward(self, feature: Tensor, next_embedding: Tensor, documents: Documents) -> tuple[Tensor, Tensor]:
        """Returns the layer's last mix and the normalized mix, as `FinalNorm` does."""
        x = self._join(feature, next_embedding)
        return self.readout((x, self.layer((x,), documents)))


class LMHead(Weight, HasTensorParallel):
    """The output projection onto the vocabulary, fused with the loss in training."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.vocab_size, config.hidden_size)
        self.vocab_shard = VocabShard()

    def forward(
        self,
        hidden: Tensor | list[Tensor],
        targets: Tensor | HeadLoss | None = None,
        weights: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Returns the logits or a loss for `hidden` [B, T, d], or for a list of such, joined along the batch.

        Without `targets`, it returns the logits. With `targets` and `weights` [B, T], it returns the weighted sum of
        the cross-entropy and each token's own. If `targets` is a `HeadLoss`, it returns that one's result. A custom
        loss has to come through this call, because FSDP gathers the weight only for its duration.
        """
        waits = [self.tp.start_gather(x) for x in (hidden if isinstance(hidden, list) else [hidden])]
        hidden = torch.cat([wait() for wait in waits]) if len(waits) > 1 else waits[0]()
        if callable(targets):
            return targets(hidden, self.weight, self.vocab_shard)
        if targets is None or weights is None:
            return F.linear(hidden, self.weight)
        total, losses = ops.linear_cross_entropy(
            hidden.flatten(0, -2), self.weight, targets.flatten(), weights.flatten(), self.vocab_shard
        )
        return total, losses.view_as(targets)
