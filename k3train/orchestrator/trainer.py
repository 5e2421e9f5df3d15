"""Learning to predict the tokens of datasets: pre-training and supervised tuning."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from k3train.checkpoint.reader import CheckpointReader
from k3train.config import Config
from k3train.config.stages import stage_at
from k3train.data.batch import Batch, batch_hash
from k3train.data.history import History
from k3train.data.loader import Loader
from k3train.data.manifest import TOKENIZER_FOLDER, TokenizerInfo
from k3train.orchestrator.learner import Learner
from k3train.orchestrator.validation import validation_loss
from k3train.parallel.next_token import NextToken
from k3train.planner.counts import item_flops, token_flops
from k3train.rundir.branches import Gap


class Trainer(Learner):
    loader: Loader

    def _open(self, reader: CheckpointReader | None) -> None:
        if reader is None:
            return self._open_data(History())
        gaps = [(step, count) for step, count in reader.state.get("gaps", ())]
        self._open_data(History.from_json(reader.state["data"], gaps))

    def _position(self) -> dict[str, Any]:
        history = self.loader.history
        return {"data": history.to_json(self.step), "gaps": [gap for gap in history.gaps if gap[0] <= self.step]}

    def pass_over(self, gaps: Sequence[Gap]) -> None:
        if coming := [gap for gap in gaps if gap[0] > self.step]:
            past = self.loader.history
            self._open_data(History.from_json(past.to_json(self.step), past.gaps + coming))

    def _open_data(self, history: History) -> None:
        self.close()
        self.loader = Loader(self.config, history, self.step, self.mesh.dp.rank, self.mesh.dp.size)

    def close(self) -> None:
        if hasattr(self, "loader"):
            self.loader.close()

    def tokenizer_info(self) -> TokenizerInfo:
        return self.loader.any_dataset().manifest.tokenizer

    def tokenizer_files(self) -> dict[str, bytes]:
        folder = self.loader.any_dataset().folder / TOKENIZER_FOLDER
        return {name: (folder / name).read_bytes() for name in folder.names()}

    def loss_regime(self) -> list[int]:
        """Other data, or quantised experts, have a loss of their own."""
        return [self.loader.history.period(self.step).first_step, stage_at(self.config, self.step).qat]

    def compute_gradients(self) -> dict[str, Any]:
        """Each target weighs one over the global batch's count, whichever rank has it."""
        config, step = self.config, self.step + 1
        began = time.perf_counter()
        batch = self.loader.batch(step)
        self.data_seconds = time.perf_counter() - began
        local = [*self._totals(batch), *batch.hash_terms(self.loader.rows(step).start)]
        self.own_megaflops = local[-3]
        *counts, megaflops, high, low = self.mesh.dp.all_reduce(torch.tensor(local, device=self.mesh.device)).tolist()
        stage = stage_at(config, step)
        with self.model.quantised(stage.qat):
            metrics = self._learn(batch, stage.micro_batch, counts)
        return metrics | {"batch_hash": batch_hash(high, low), "flops": megaflops * 1e6}

    def _totals(self, batch: Batch) -> list[int]:
        """This rank's terms of the counts that `_learn` takes, and then its MFLOPs."""
        return totals(batch, self.config)

    def _learn(self, batch: Batch, micro_batch: int, counts: list[int]) -> dict[str, Any]:
        targets, second_targets = (max(count, 1) for count in counts)
        objective = NextToken(1 / targets, self.config.train.mtp_loss_weight / second_targets)
        sums = self.model.forward_backward(batch, micro_batch, objective)
        loss_sum, second_sum = self.mesh.world.all_reduce(sums).tolist()
        second = {"mtp_loss": second_sum / second_targets} if self.config.model.num_nextn_predict_layers else {}
        return {"loss": loss_sum / targets, "tokens": counts[0]} | second

    def validate(self, on_batch: Callable[[], None] = lambda: None) -> float | None:
        stage = stage_at(self.config, self.step)
        return validation_loss(self.model, self.loader, stage, self.config.train.eval_sequences, on_batch)[0]

    def validation(self, on_batch: Callable[[], None]) -> dict[str, float]:
        return {} if (loss := self.validate(on_batch)) is None else {"val_loss": loss}


def mean_keys(batch: Batch) -> float:
    """The tokens to which a token attends, within its document."""
    starts = batch.starts.copy()
    starts[:, 0] = True
    lengths = np.diff(np.flatnonzero(starts), append=starts.size)
    return float((lengths * (lengths + 1) / 2).sum()) / starts.size


def totals(batch: Batch, config: Config) -> list[int]:
    """The targets, the MTP layer's targets, and the model's MFLOPs."""
    flops = batch.ids.size * token_flops(config.model, mean_keys(batch))
    flops += sum(item_flops(config.model, placed.item.grid) for placed in batch.media)
    second = (batch.second_targets() >= 0).sum() if config.model.num_nextn_predict_layers else 0
    return [int((batch.targets >= 0).sum()), int(second), round(flops / 1e6)]
