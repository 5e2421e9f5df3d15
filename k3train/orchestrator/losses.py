"""The objective of pre-training and of supervised tuning."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from k3train.model.backbone import Sources
from k3train.model.k3 import K3
from k3train.parallel.stage import MicroBatch


@dataclass(frozen=True)
class CrossEntropyLoss:
    """What one target adds to the objective: for the next token, and for the MTP layer's. Its sums are their losses."""

    weight: float = 0.0
    second_weight: float = 0.0
    terms: ClassVar[int] = 2

    def __call__(self, model: K3, micro: MicroBatch, sources: Sources) -> Tensor:
        feature, hidden = model.readout(sources)
        targets = micro.on_device(micro.batch.targets)
        weights = (targets >= 0) * self.weight
        if model.mtp is not None:
            # The embeddings are AttnRes block 0, so the last stage has them without a copy of the table.
            further = model.mtp(feature, micro.layout.shifted(sources[0], 1), micro.documents)[1]
            second = micro.on_device(micro.batch.second_targets())
            hidden = torch.cat([hidden, further])
            targets = torch.cat([targets, second])
            weights = torch.cat([weights, (second >= 0) * self.second_weight])
        objective, losses = model.lm_head(hidden, targets, weights)
        sums = losses.view(-1, *micro.batch.ids.shape[:1], losses.shape[1]).sum((1, 2), dtype=torch.float64)
        micro.sums[: len(sums)] = sums
        return objective
