"""AdamW on a rank's shards. It is elementwise, so it needs no communication."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from k3train.config.optim import OptimConfig
from k3train.model.shard import TensorShard
from k3train.parallel.state_offload import StateOffload, row_chunks


class AdamW:
    """torch's fused AdamW, applied in chunks so that its state and the gradients may be kept on the host.

    It updates the `weights` that are named in `decays`, which says whether each has weight decay. `mean` and `square`
    are the first and second moments.
    """

    def __init__(
        self,
        weights: Mapping[str, TensorShard],
        decays: Mapping[str, bool],
        settings: OptimConfig,
        state_offload: StateOffload,
        gradient_offload: StateOffload,
    ) -> None:
        self._weights = {name: weights[name] for name in decays}
        self._decays = decays
        self._settings = settings
        self._state_offload = state_offload
        self._gradient_offload = gradient_offload
        self.mean = state_offload.zero_shards(self._weights)
        self.square = state_offload.zero_shards(self._weights)

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor], lr: float, updates_so_far: Tensor, scale: float = 1.0) -> None:
        """Updates the weights by `scale` times the gradients, which it may overwrite."""
        for decays in (True, False):
            weight_decay = self._settings.weight_decay if decays else 0.0
            names = [name for name in self._weights if name in gradients and self._decays[name] == decays]
            for batch in row_chunks({name: gradients[name] for name in names}):
                self._update(batch, gradients, scale, lr, weight_decay, updates_so_far)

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
        stored = [moment[name].data[rows] for moment in (self.mean, self.square) for name, rows in batch]
        moments = [self._state_offload.fetch(part) for part in stored]
        adamw(
            [self._weights[name].data[rows] for name, rows in batch],
            [self._gradient_offload.fetch_scaled(gradients[name][rows], scale) for name, rows in batch],
            moments[: len(batch)],
            moments[len(batch) :],
            # `max_exp_avg_sqs`, which only AMSGrad uses.
            [],
            # `state_steps`. torch increments each in place, so each chunk gets its own copy of the count.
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
        for part, moment in zip(stored, moments, strict=True):
            self._state_offload.put_back(part, moment)
