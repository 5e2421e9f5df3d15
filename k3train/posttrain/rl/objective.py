"""K3's objective: the mean over groups of Σ [clip(ρ, α, β)·A − τ·(log ρ)²] over the group's tokens, divided by them.

ρ is a token's probability now over that under the policy that made it. Outside [α, β] the first term has no gradient,
whatever the sign of A. In distillation, A is the clipped log-ratio of the teacher to the present policy.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from k3train.config import Config
from k3train.model.backbone import ResidualBlocks
from k3train.model.k3 import K3
from k3train.parallel.stage import MicroBatch
from k3train.posttrain.rl.decoder import tempered
from k3train.posttrain.rl.packing import Packed


@torch.no_grad()
def log_probs_of(model: K3, hidden: Tensor, targets: Tensor) -> Tensor:
    """0 where there is no target."""
    return -model.lm_head(hidden, targets, torch.zeros_like(targets, dtype=torch.float32))[1]


class PolicyObjective:
    """Its sums: the loss, the clipped tokens, and the policy's log-probabilities less the teachers'."""

    terms = 3

    def __init__(self, config: Config, packed: Packed, teachers: np.ndarray | None, device: torch.device) -> None:
        self._config = config
        self._packed = packed
        self._teachers = teachers
        self.largest_gap = torch.zeros((), device=device)  # Between sampling and training, under the same weights.

    def __call__(self, model: K3, micro: MicroBatch, sources: ResidualBlocks) -> Tensor:
        settings = self._config.rl
        packed = self._packed
        (low, high) = self._config.rl.ratio_bounds
        arrays = packed.log_probs, packed.staleness, packed.advantages, packed.weights
        old, staleness, advantages, weights = (micro.on_device(values[micro.rows]) for values in arrays)
        targets = micro.on_device(micro.batch.targets)
        hidden = tempered(model.readout(sources)[1], settings.temperature)

        log_probs = log_probs_of(model, hidden, targets)
        if self._teachers is not None:
            lead = micro.on_device(self._teachers[micro.rows]) - log_probs
            bound = self._config.distill.max_advantage
            advantages = lead.clamp(-bound, bound)
            micro.sums[2] = -lead.sum(dtype=torch.float64)
        log_ratio = log_probs - old
        ratio = log_ratio.exp()
        clipped = ratio.clamp(low, high)
        gain = clipped * advantages - settings.log_ratio_penalty * log_ratio.square()
        micro.sums[0] = -(weights * gain).sum(dtype=torch.float64)
        micro.sums[1] = (clipped != ratio).sum()
        self.largest_gap = torch.maximum(self.largest_gap, (log_ratio.abs() * (staleness == 0)).max())

        # The gain's slope in log π. A cross-entropy with these weights has the loss's gradient, and holds no logits.
        slope = (clipped == ratio) * clipped * advantages - 2 * settings.log_ratio_penalty * log_ratio
        return model.lm_head(hidden, targets, weights * slope)[0]
