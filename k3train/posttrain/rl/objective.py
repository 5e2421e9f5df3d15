"""K3's policy objective: for each group, the mean over its tokens of clip(ρ, α, β)·A − τ·(log ρ)².

A group is all the answers to one prompt, and a step maximizes the mean over the groups. ρ is the importance ratio: a
token's probability now, over its probability under the policy that sampled it. A is the advantage, [α, β] is
``rl.ratio_bounds``, and τ is ``rl.log_ratio_penalty``. Unlike in PPO, the first term has no gradient outside [α, β],
whatever the sign of A. In distillation, A is the clipped log-ratio of the teacher to the current policy.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from k3train.config import Config
from k3train.model.backbone import ResidualBlocks
from k3train.model.k3 import K3
from k3train.model.moe import ExpertOverride
from k3train.parallel.stage import MicroBatch
from k3train.posttrain.rl.decoder import tempered
from k3train.posttrain.rl.packing import PackedRollouts


@torch.no_grad()
def log_probs_of(model: K3, hidden: Tensor, targets: Tensor) -> Tensor:
    """Returns the log-probability of each target, and 0 where there is no target."""
    # The fused head returns the weighted loss and each token's cross-entropy. Only the second is needed.
    return -model.lm_head(hidden, targets, torch.zeros_like(targets, dtype=torch.float32))[1]


class PolicyObjective:
    """The `Objective` of an RL or distillation step.

    It writes three metrics into ``micro.sums``: the loss, the number of clipped tokens, and the sum of the policy's
    log-probabilities minus the teachers'.

    `teacher_log_probs` is given in distillation, and is shaped like the arrays of `packed`.
    """

    terms = 3

    def __init__(
        self, config: Config, packed: PackedRollouts, teacher_log_probs: np.ndarray | None, device: torch.device
    ) -> None:
        self._config = config
        self._packed = packed
        self._teacher_log_probs = teacher_log_probs
        # The largest difference in log-probability between sampling and training, under the same weights.
        self.largest_gap = torch.zeros((), device=device)

    def expert_overrides(self, micro: MicroBatch) -> dict[int, ExpertOverride]:
        replay = self._packed.replay
        return replay.overrides(micro.rows.start) if replay else {}

    def __call__(self, model: K3, micro: MicroBatch, sources: ResidualBlocks) -> Tensor:
        settings = self._config.rl
        packed = self._packed
        low, high = settings.ratio_bounds
        # Each is [sequences, T].
        old_log_probs = micro.on_device(packed.log_probs[micro.rows])
        staleness = micro.on_device(packed.staleness[micro.rows])
        advantages = micro.on_device(packed.advantages[micro.rows])
        weights = micro.on_device(packed.weights[micro.rows])
        targets = micro.on_device(micro.batch.targets)
        # The loss uses the temperature of sampling, so that ρ compares like with like.
        hidden = tempered(model.readout(sources)[1], settings.temperature)

        log_probs = log_probs_of(model, hidden, targets)
        if self._teacher_log_probs is not None:
            teacher_lead = micro.on_device(self._teacher_log_probs[micro.rows]) - log_probs
            bound = self._config.distill.max_advantage
            advantages = teacher_lead.clamp(-bound, bound)
            micro.sums[2] = -teacher_lead.sum(dtype=torch.float64)
        log_ratio = log_probs - old_log_probs
        ratio = log_ratio.exp()
        clipped = ratio.clamp(low, high)
        gain = clipped * advantages - settings.log_ratio_penalty * log_ratio.square()
        micro.sums[0] = -(weights * gain).sum(dtype=torch.float64)
        micro.sums[1] = (clipped != ratio).sum()
        self.largest_gap = torch.maximum(self.largest_gap, (log_ratio.abs() * (staleness == 0)).max())

        # The derivative of the gain by log π. A cross-entropy with these weights has the same gradient as the loss,
        # and the fused head computes it without keeping the logits.
        slope = (clipped == ratio) * clipped * advantages - 2 * settings.log_ratio_penalty * log_ratio
        return model.lm_head(hidden, targets, weights * slope)[0]
