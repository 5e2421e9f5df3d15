"""Sums the routers' statistics over the global batch, to update their biases and to report the experts' load.

The biases are set by Quantile Balancing, which needs no auxiliary loss. `k3train.model.balancing` has the rule.
"""

from __future__ import annotations

import torch
from torch import Tensor

from k3train.model.balancing import RouterStats, balanced_bias
from k3train.model.moe import LatentMoE
from k3train.parallel.expert.dispatch import ExpertParallel
from k3train.parallel.parallelize import ParallelModel

_BIAS = "gate.e_score_correction_bias"


class RouterBalancer:
    """Gives each of this rank's routers a `RouterStats`, and reads them at the end of each step."""

    def __init__(self, model: ParallelModel) -> None:
        self._group = model.mesh.stage
        self._device = model.mesh.device
        self._layers = [layer for _, layer in model.modules(LatentMoE)]
        balancing = model.config.train.balancing == "quantile"
        experts = model.config.model.num_experts
        self._stats = [
            RouterStats(experts, self._device, histogram=balancing and f"{name}.{_BIAS}" not in model.frozen)
            for name, _ in model.modules(LatentMoE)
        ]
        for layer, stats in zip(self._layers, self._stats, strict=True):
            layer.gate.stats = stats

    def loads(self) -> Tensor:
        """Returns three measures of imbalance, each for the worst of this rank's layers.

        They are the busiest expert's load over the mean, the fraction of experts that got no token, and this rank's
        token-expert pairs over the mean of the expert-parallel ranks.
        """
        if not self._layers:
            return torch.zeros(3, device=self._device)
        load = self._group.all_reduce(torch.stack([stats.load for stats in self._stats])).float()
        dispatches = [layer.dispatch for layer in self._layers if isinstance(layer.dispatch, ExpertParallel)]
        on_rank = max((dispatch.take_load() for dispatch in dispatches), default=1.0)
        used = load.any(1)  # Not every objective runs the MTP layer.
        busiest = torch.where(used, load.amax(1) / load.mean(1), 0).max()
        idle = ((load == 0).float().mean(1) * used).max()
        return torch.stack([busiest, idle, load.new_tensor(on_rank)])

    def update_biases(self) -> None:
        """Applies Quantile Balancing to each router whose bias is neither frozen nor switched off."""
        for layer, stats in zip(self._layers, self._stats, strict=True):
            if stats.histogram is not None:
                bias = layer.gate.e_score_correction_bias
                bias.copy_(balanced_bias(self._group.all_reduce(stats.histogram), bias, layer.gate.chosen))

    def clear_stats(self) -> None:
        for stats in self._stats:
            stats.clear()
