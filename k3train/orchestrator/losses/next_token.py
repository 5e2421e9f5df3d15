"""The objective of pre-training and of supervised fine-tuning."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from k3train.kernels.reference.loss import VocabShard
from k3train.model.backbone import ResidualBlocks
from k3train.model.k3 import K3
from k3train.orchestrator.losses.custom import CustomLoss
from k3train.parallel.stage import MicroBatch

_CROSS_ENTROPY_TERMS = 2


@dataclass(frozen=True)
class NextTokenObjective:
    """The loss of predicting the next token and, with the multi-token prediction (MTP) layer, the one after it.

    Calling it on a micro-batch returns the weighted loss to differentiate. It also fills `micro.sums` with `terms`
    numbers for the metrics: the summed cross-entropy of each of the two predictions, followed by the sums of any custom
    loss's metrics for the next token.
    """

    weight: float = 0.0
    """The weight of one next-token target."""
    mtp_weight: float = 0.0
    """The weight of one target of the MTP layer."""
    custom_loss: CustomLoss | None = None
    """What is minimized in place of cross-entropy."""

    @property
    def terms(self) -> int:
        return _CROSS_ENTROPY_TERMS + (len(self.custom_loss.metric_names) if self.custom_loss else 0)

    def __call__(self, model: K3, micro: MicroBatch, sources: ResidualBlocks) -> Tensor:
        feature, normalized = model.readout(sources)
        hidden = [normalized]
        targets = [micro.batch.targets]
        if model.mtp is not None:
            # The MTP layer needs the next token's embedding. `sources`, the inputs of the final Attention Residuals
            # mix, begin with the embeddings, so the last pipeline stage needs no copy of the embedding table.
            mtp_hidden = model.mtp(feature, micro.layout.shifted(sources[0], 1), micro.documents)[1]
            # The MTP layer's rows are appended to the batch, so that the LM head is applied only once.
            hidden.append(mtp_hidden)
            targets.append(micro.batch.second_targets())
        if self.custom_loss:
            return self._custom(model, micro, hidden, targets, self.custom_loss)
        return self._cross_entropy(model, micro, hidden, targets)

    def _cross_entropy(
        self, model: K3, micro: MicroBatch, hidden: list[Tensor], host_targets: list[np.ndarray]
    ) -> Tensor:
        targets = micro.on_device(host_targets[0])
        weights = (targets >= 0) * self.weight
        if model.mtp is not None:
            mtp_targets = micro.on_device(host_targets[1])
            targets = torch.cat([targets, mtp_targets])
            weights = torch.cat([weights, (mtp_targets >= 0) * self.mtp_weight])
        objective, losses = model.lm_head(hidden, targets, weights)
        sums = losses.view(-1, len(micro.batch.ids), losses.shape[1]).sum((1, 2), dtype=torch.float64)
        micro.sums[: len(sums)] = sums
        return objective

    def _custom(
        self, model: K3, micro: MicroBatch, hidden: list[Tensor], host_targets: list[np.ndarray], loss: CustomLoss
    ) -> Tensor:
        """Applies `loss` to the tokens that have a target. They are found on the host, so nothing waits for the GPU."""
        targets = np.concatenate(host_targets)[:, micro.layout.context].ravel()
        positions = np.flatnonzero(targets >= 0)
        # The next-token targets come first, and those of the MTP layer after them.
        next_count = int((positions < len(targets) // len(host_targets)).sum())
        weights = np.full(len(positions), self.mtp_weight, np.float32)
        weights[:next_count] = self.weight
        arrays = (positions, targets[positions].astype(np.int64), weights)
        on_device = [torch.from_numpy(array).to(hidden[0].device, non_blocking=True) for array in arrays]

        def apply_loss(hidden: Tensor, head: Tensor, share: VocabShard) -> tuple[Tensor, Tensor]:
            return loss.through_head(hidden.flatten(0, -2), head, share, *on_device)

        objective, values = model.lm_head(hidden, apply_loss)
        next_sums = values[:, :next_count].sum(1, dtype=torch.float64)
        micro.sums[0] = next_sums[0]
        micro.sums[1] = values[0, next_count:].sum(dtype=torch.float64)
        micro.sums[_CROSS_ENTROPY_TERMS:] = next_sums[1:]
        return objective
