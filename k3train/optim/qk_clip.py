"""QK-Clip: after an update, shrinks the query and key weights of each MLA head whose scores passed a threshold."""

from __future__ import annotations

import torch
from torch import Tensor

from k3train.model.mla import MLA
from k3train.parallel.parallelize import ParallelModel


class QKClip:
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
        """[layers here, heads]: the largest scores in the global batch. The next step starts afresh."""
        peaks = self._model.mesh.stage.all_max(self._peaks.clone()) if self._names else self._peaks
        self._peaks.fill_(-torch.inf)
        return peaks

    @torch.no_grad()
    def apply(self, peaks: Tensor) -> None:
        """With γ = threshold / peak: a head's own query and key take √γ each; its query for the shared key takes γ."""
        config = self._model.config.model
        own = config.qk_nope_head_dim
        shared = config.qk_rope_head_dim
        value = config.v_head_dim
        for name, peak in zip(self._names, peaks, strict=True):
            gamma = (self._threshold / peak.clamp(min=self._threshold))[:, None]
            root = gamma.sqrt().expand(-1, own)
            scales = {"q_b_proj": gamma.expand(-1, shared), "kv_b_proj": torch.ones_like(gamma).expand(-1, value)}
            for matrix, rest in scales.items():
                if (key := f"{name}.{matrix}.weight") in self._model.frozen:
                    continue
                piece = self._model.weights[key]
                piece.data.mul_(torch.cat([root, rest], 1).view(-1, 1).narrow(0, piece.offset[0], len(piece.data)))
