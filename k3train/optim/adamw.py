"""AdamW on a rank's pieces. It is elementwise, so it needs no other rank."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from k3train.config.schema import OptimConfig
from k3train.model.pieces import Piece
from k3train.optim.rules import decays


class AdamW:
    def __init__(self, weights: Mapping[str, Piece], settings: OptimConfig) -> None:
        self._weights, self._settings = weights, settings
        self.mean = {name: piece.holding(torch.zeros_like(piece.data)) for name, piece in weights.items()}
        self.square = {name: piece.holding(torch.zeros_like(piece.data)) for name, piece in weights.items()}

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor], lr: float, updates_so_far: Tensor) -> None:
        settings = self._settings
        active = [name for name, piece in self._weights.items() if name in gradients and piece.data.numel()]
        for decayed in (True, False):
            if names := [name for name in active if decays(name, self._weights[name].shape) == decayed]:
                adamw(
                    [self._weights[name].data for name in names],
                    [gradients[name] for name in names],
                    [self.mean[name].data for name in names],
                    [self.square[name].data for name in names],
                    [],
                    list(updates_so_far.float().repeat(len(names)).unbind()),
                    fused=True,
                    amsgrad=False,
                    beta1=settings.adam_betas[0],
                    beta2=settings.adam_betas[1],
                    lr=lr,
                    weight_decay=settings.weight_decay * decayed,
                    eps=settings.adam_eps,
                    maximize=False,
                )
