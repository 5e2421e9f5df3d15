"""AdamW on a rank's pieces. It is elementwise, so it needs no other rank."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from k3train.config.schema import OptimConfig
from k3train.model.shard import TensorShard
from k3train.optim.param_groups import decays
from k3train.optim.state_offload import Homes
from k3train.parallel.state_offload import chunks


class AdamW:
    def __init__(self, weights: Mapping[str, TensorShard], settings: OptimConfig, homes: Homes) -> None:
        self._weights = weights
        self._settings = settings
        self._homes = homes
        self.mean = homes.new_state(weights)
        self.square = homes.new_state(weights)

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor], lr: float, updates_so_far: Tensor, scale: float = 1.0) -> None:
        """For `scale` times the gradients, which it may overwrite."""
        for decayed in (True, False):
            active = {
                name: gradients[name]
                for name, piece in self._weights.items()
                if name in gradients and decays(name, piece.shape) == decayed
            }
            for batch in chunks(active):
                self._update(batch, active, scale, lr, self._settings.weight_decay * decayed, updates_so_far)

    def _update(
        self,
        batch: list[tuple[str, slice]],
        gradients: Mapping[str, Tensor],
        scale: float,
        lr: float,
        weight_decay: float,
        updates_so_far: Tensor,
    ) -> None:
        settings = self._settings
        home = self._homes.state
        kept = [moment[name].data[rows] for moment in (self.mean, self.square) for name, rows in batch]
        moments = [home.fetch(part) for part in kept]
        adamw(
            [self._weights[name].data[rows] for name, rows in batch],
            [self._homes.gradient(gradients[name][rows], scale) for name, rows in batch],
            moments[: len(batch)],
            moments[len(batch) :],
            [],
            list(updates_so_far.float().repeat(len(batch)).unbind()),
            fused=True,
            amsgrad=False,
            beta1=settings.adam_betas[0],
            beta2=settings.adam_betas[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=settings.adam_eps,
            maximize=False,
        )
        for part, moment in zip(kept, moments, strict=True):
            home.put_back(part, moment)
