"""Sums what the routers saw over the global batch, to balance them and to report their load."""

from __future__ import annotations

import torch
from torch import Tensor

from k3train.model.balancing import RouterStats, balanced_bias
from k3train.model.moe import LatentMoE
from k3train.parallel.expert.dispatch import ExpertParallel
from k3train.parallel.parallelize import ParallelModel

_BIAS = "gate.e_score_correction_bias"


class RouterBalancer:
    def __init__(self, model: ParallelModel) -> None:
        self._group = model.mesh.stage
        self._device = model.mesh.device
        self._layers = [layer for _, layer in model.modules(LatentMoE)]
        balancing = model.config.train.balancing == "quantile"
        experts = model.config.model.num_experts
        self._tallies = [
            RouterStats(experts, self._device, histogram=balancing and f"{name}.{_BIAS}" not in model.frozen)
            for name, _ in model.modules(LatentMoE)
        ]
        for layer, tally in zip(self._layers, self._tallies, strict=True):
            layer.gate.tally = tally

    def loads(self) -> Tensor:
        """Over the layers here, the worst of: the busiest expert's load over the mean; the share of experts that got
        no token; and this rank's token-expert pairs over the mean of the expert ranks."""
        if not self._layers:
            return torch.zeros(3, device=self._device)
        load = self._group.all_reduce(torch.stack([tally.load for tally in self._tallies])).float()
        dispatches = [layer.dispatch for layer in self._layers if isinstance(layer.dispatch, ExpertParallel)]
        on_rank = max((dispatch.take_load() for dispatch in dispatches), default=1.0)
        used = load.any(1)  # Not every objective runs the MTP layer.
        busiest = torch.where(used, load.amax(1) / load.mean(1), 0).max()
        idle = ((load == 0).float().mean(1) * used).max()
        return torch.stack([busiest, idle, load.new_tensor(on_rank)])

    def finish_step(self, *, update: bool) -> None:
        for layer, tally in zip(self._layers, self._tallies, strict=True):
            if update and tally.histogram is not None:
                bias = layer.gate.e_score_correction_bias
                bias.copy_(balanced_bias(self._group.all_reduce(tally.histogram), bias, layer.gate.chosen))
            tally.clear()
