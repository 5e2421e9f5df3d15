"""The train module that tunes the MTP layer into a draft for speculative decoding."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from k3train.config import Config
from k3train.config.flops import draft_flops, image_flops
from k3train.config.param_names import DRAFT_INPUT, frozen_backbone
from k3train.config.phases import phase_at
from k3train.data.batch import Batch
from k3train.model.backbone import MTPLayer
from k3train.orchestrator.lm_module import BatchTotals, LMTrainModule, mean_keys
from k3train.parallel.mesh import Mesh
from k3train.posttrain.draft.attention import UnrolledAttention
from k3train.posttrain.draft.objective import AcceptanceObjective, draft_masks


def accepted_length(sums: Sequence[float], counts: Sequence[float]) -> float:
    """Returns the tokens that one pass of the model is expected to yield under speculative decoding.

    That is 1 + a₁ + a₁a₂ + …: the model's own token, and each drafted token if all before it are accepted too. The mean
    acceptance probability aᵢ of the i-th drafted token is ``sums[i] / counts[i]``.
    """
    return 1 + float(np.cumprod(np.divide(sums, np.maximum(counts, 1))).sum())


class DraftTrainModule(LMTrainModule):
    """Trains the draft against the frozen model. Without a pretrained model, the run's first steps train one."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        self._unroll = config.draft.unroll
        self._pretrain_steps = config.steps_before_draft
        self._always_frozen = self.model.frozen
        for _, layer in self.model.modules(MTPLayer):
            attention: Any = layer.layer.self_attn
            attention.attend = UnrolledAttention(config.model, mesh.cp, attention.attend)

    def forward_backward(self) -> dict[str, Any]:
        tuning = self.step >= self._pretrain_steps
        # Tuning freezes the model. Pre-training freezes the draft's input projection instead, as it does not use it.
        frozen = self._always_frozen | (frozen_backbone(self.config.model) if tuning else {DRAFT_INPUT})
        if frozen != self.model.frozen:
            self.model.frozen = frozen
            self.optimizer.follow_frozen()
        self.model.skip_layers_backward(tuning)
        return super().forward_backward()

    def _batch_totals(self, batch: Batch) -> BatchTotals:
        if self.step < self._pretrain_steps:
            return super()._batch_totals(batch)
        model = self.config.model
        flops = batch.ids.size * draft_flops(model, mean_keys(batch), self._unroll)
        # The frozen vision tower runs only forward, which is a third of a training pass.
        flops += sum(image_flops(model, span.item.grid) for span in batch.media) / 3
        return BatchTotals(draft_masks(batch, self._unroll).sum((1, 2)).tolist(), round(flops / 1e6))

    def _backpropagate(self, batch: Batch, micro_batch: int, targets: list[int]) -> dict[str, Any]:
        if self.step < self._pretrain_steps:
            return super()._backpropagate(batch, micro_batch, targets)
        weight = 1 / max(sum(targets), 1)
        sums = self.model.forward_backward(batch, micro_batch, AcceptanceObjective(self._unroll, weight))
        loss, *accepted = self.mesh.world.all_reduce(sums).tolist()
        return {"loss": loss * weight, "tokens": targets[0], "accepted_length": accepted_length(accepted, targets)}

    def loss_regime(self) -> list[int]:
        """Returns the key by which the spike detector groups losses. It also changes when the draft's tuning begins."""
        return [*super().loss_regime(), self._unroll if self.step > self._pretrain_steps else 0]

    def validation_is_due(self) -> bool:
        """Returns whether to validate now. It also does at the last step of pre-training."""
        return super().validation_is_due() or bool(
            self.config.train.eval_sequences and self.step == self._pretrain_steps
        )

    def validation(self, on_batch: Callable[[], None]) -> dict[str, float]:
        """Returns the draft's loss and accepted length. At the end of pre-training, the loss is still the model's."""
        if self.step < self._pretrain_steps:
            return super().validation(on_batch)
        phase = phase_at(self.config, self.step)
        counts = np.zeros(self._unroll, np.int64)
        plan, own_batches = self._read_validation(on_batch, by_name=False)
        if not own_batches:
            return {}

        def batches() -> Iterator[Batch]:
            for batch, _, done in own_batches:
                on_batch()
                counts[:] += draft_masks(batch, self._unroll).sum((1, 2))
                yield batch
                self.on_validation_progress(done, plan.rows, "sequences")

        with self.model.quantized(phase.qat):
            sums = self.model.evaluate(batches(), AcceptanceObjective(self._unroll))
        loss, *accepted = self.mesh.world.all_reduce(sums).tolist()
        totals = self.mesh.dp.all_reduce(torch.from_numpy(counts).to(self.mesh.device)).tolist()
        if not totals[0]:
            return {}
        metrics = {"val_loss": loss / sum(totals), "val_accepted_length": accepted_length(accepted, totals)}
        return metrics | (super().validation(on_batch) if self.step == self._pretrain_steps else {})
