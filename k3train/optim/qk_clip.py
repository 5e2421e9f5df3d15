"""QK-Clip: after an update, shrinks the query and key weights of each MLA head whose scores passed a threshold.

A *score* is an attention logit, and a head's *peak* is its maximum logit over the step. An MLA key has two parts: one
that is the head's own (``nope``), and one that all heads share (``rope``).
"""

from __future__ import annotations

import torch
from torch import Tensor

from k3train.model.mla import MLA
from k3train.parallel.parallelize import ParallelModel


class QKClip:
    """Gives each of this rank's MLA layers a tensor in which to record its heads' largest scores, and acts on them."""

    def __init__(self, model: ParallelModel, threshold: float) -> None:
        self._model = model
        self._threshold = threshold
        layers = dict(model.modules(MLA))
        tp = model.mesh.tp
        self._names = list(layers)
        self._peaks = torch.full(
            (len(layers), model.config.model.num_attention_heads), -torch.inf, device=model.mesh.device
        )
        for layer, peaks in zip(layers.values(), self._peaks, strict=True):
            layer.peak_scores = peaks.chunk(tp.size)[tp.rank]

    def collect(self) -> Tensor:
        """Returns the global batch's largest scores [this rank's MLA layers, heads], and resets the records."""
        peaks = self._model.mesh.stage.all_max(self._peaks.clone()) if self._names else self._peaks
        self._peaks.fill_(-torch.inf)
        return peaks

    @torch.no_grad()
    def apply(self, peaks: Tensor) -> None:
        """Scales each head's scores by γ = min(1, threshold / peak).

        A head's own query and key weights are each scaled by √γ. The shared key belongs to all heads and is left alone,
        so the head's query for it is scaled by γ.
        """
        config = self._model.config.model
        own_key_width = config.qk_nope_head_dim
        shared_key_width = config.qk_rope_head_dim
        value_width = config.v_head_dim
        for name, peak in zip(self._names, peaks, strict=True):
            gamma = (self._threshold / peak.clamp(min=self._threshold))[:, None]
            root = gamma.sqrt().expand(-1, own_key_width)
            # In both matrices a head's rows begin with those for its own key, which get `root`. These scale the rest:
            # the query for the shared key, and the values.
            scales = {
                "q_b_proj": gamma.expand(-1, shared_key_width),
                "kv_b_proj": torch.ones_like(gamma).expand(-1, value_width),
            }
            for matrix, rest in scales.items():
                key = f"{name}.{matrix}.weight"
                if key in self._model.frozen:
                    continue
                shard = self._model.weights[key]
                shard.data.mul_(torch.cat([root, rest], 1).view(-1, 1).narrow(0, shard.offset[0], len(shard.data)))
