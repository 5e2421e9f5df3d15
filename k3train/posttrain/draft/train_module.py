"""Tuning the draft on datasets. Without a pretrained model, the run's first steps make one."""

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
from k3train.posttrain.draft.objective import Acceptance, drafted


def accepted_length(sums: Sequence[float], counts: Sequence[float]) -> float:
    """The tokens that a pass of the model is expected to give: its own, and each drafted one while all are accepted."""
    return 1 + float(np.cumprod(np.divide(sums, np.maximum(counts, 1))).sum())


class DraftTrainModule(LMTrainModule):
    def __init__(self, config: Config, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        self._unroll = config.draft.unroll
        self._before = config.steps_before_draft
        self._always_frozen = self.model.frozen
        for _, layer in self.model.modules(MTPLayer):
            mixer: Any = layer.layer.self_attn
            mixer.attend = UnrolledAttention(config.model, mesh.cp, mixer.attend)

    def forward_backward(self) -> dict[str, Any]:
        tuning = self.step >= self._before
        frozen = self._always_frozen | (frozen_backbone(self.config.model) if tuning else {DRAFT_INPUT})
        if frozen != self.model.frozen:
            self.model.frozen = frozen
            self.optimizer.follow_frozen()
        self.model.skip_layers_backward(tuning)
        return super().forward_backward()

    def _batch_totals(self, batch: Batch) -> BatchTotals:
        if self.step < self._before:
            return super()._batch_totals(batch)
        model = self.config.model
        flops = batch.ids.size * draft_flops(model, mean_keys(batch), self._unroll)
        flops += sum(image_flops(model, placed.item.grid) for placed in batch.media) / 3
        return BatchTotals(drafted(batch, self._unroll).sum((1, 2)).tolist(), round(flops / 1e6))

    def _backpropagate(self, batch: Batch, micro_batch: int, targets: list[int]) -> dict[str, Any]:
        if self.step < self._before:
            return super()._backpropagate(batch, micro_batch, targets)
        weight = 1 / max(sum(targets), 1)
        sums = self.model.forward_backward(batch, micro_batch, Acceptance(self._unroll, weight))
        loss, *accepted = self.mesh.world.all_reduce(sums).tolist()
        return {"loss": loss * weight, "tokens": targets[0], "accepted_length": accepted_length(accepted, targets)}

    def loss_regime(self) -> list[int]:
        return [*super().loss_regime(), self._unroll * (self.step > self._before)]

    def validation_is_due(self) -> bool:
        return super().validation_is_due() or bool(self.config.train.eval_sequences and self.step == self._before)

    def validation(self, on_batch: Callable[[], None]) -> dict[str, float]:
        """The last step of pre-training also has the accepted length of the untuned MTP layer."""
        if self.step < self._before:
            return super().validation(on_batch)
        stage = phase_at(self.config, self.step)
        counts = np.zeros(self._unroll, np.int64)
        if not (read := self._validation_batches(on_batch)):
            return {}

        def batches() -> Iterator[Batch]:
            for batch in read:
                on_batch()
                counts[:] += drafted(batch, self._unroll).sum((1, 2))
                yield batch

        with self.model.quantized(stage.qat):
            sums = self.model.evaluate(batches(), Acceptance(self._unroll))
        loss, *accepted = self.mesh.world.all_reduce(sums).tolist()
        totals = self.mesh.dp.all_reduce(torch.from_numpy(counts).to(self.mesh.device)).tolist()
        if not totals[0]:
            return {}
        found = {"val_loss": loss / sum(totals), "val_accepted_length": accepted_length(accepted, totals)}
        return found | (super().validation(on_batch) if self.step == self._before else {})
