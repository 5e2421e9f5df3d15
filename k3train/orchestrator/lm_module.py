"""Learning to predict the tokens of datasets: pre-training and supervised tuning."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from k3train.checkpoint.coordination import from_first_rank, read_once, to_first_rank
from k3train.checkpoint.reader import CheckpointReader
from k3train.config import Config
from k3train.config.flops import item_flops, token_flops
from k3train.config.loader import from_dict
from k3train.config.phases import stage_at
from k3train.data.batch import Batch, batch_hash
from k3train.data.loader import Loader
from k3train.data.manifest import TOKENIZER_FOLDER, TokenizerInfo
from k3train.data.state import DataState, SourceWeight
from k3train.errors import InputError
from k3train.orchestrator.losses import CrossEntropyLoss
from k3train.orchestrator.pretrained_source import inherited_history
from k3train.orchestrator.train_module import TrainModule
from k3train.orchestrator.validation import validation_loss
from k3train.orchestrator.validation_set import ValidationSet, saved_held_out
from k3train.rundir.events import Event, ValidationChanged, ValidationSkipped
from k3train.rundir.fingerprints import check_same_data, saved_fingerprints
from k3train.rundir.rollbacks import Gap


class UnusableData(InputError):
    """Some rank's data has changed or is damaged. All ranks raise it together, with their state as it was."""


class LMTrainModule(TrainModule):
    loader: Loader
    _held_out: tuple[SourceWeight, ...] = ()
    _validation_set: ValidationSet

    def _open(self, reader: CheckpointReader | None) -> None:
        if reader is None:
            pretrained = self.config.model.pretrained
            self._open_data(read_once(lambda: inherited_history(self.config)) if pretrained else DataState(), ())
            self._validation_set = self._next_validation_set()
            return
        state = reader.state
        gaps = [(step, count) for step, count in state.get("gaps", ())]
        held_out = saved_held_out(state)
        self._open_data(DataState.from_json(state["data"], gaps), held_out)
        check_same_data(self.config, state, self.fingerprints)
        fingerprints = self.fingerprints | saved_fingerprints(state)
        self._validation_set = ValidationSet.at(from_dict(state["config"]), self.step, held_out, fingerprints)

    def _position(self) -> dict[str, Any]:
        history = self.loader.history
        return {
            "data": history.to_json(self.step),
            "gaps": [gap for gap in history.gaps if gap[0] <= self.step],
            "held_out": [asdict(share) for share in self._held_out],
        }

    def pass_over(self, gaps: Sequence[Gap]) -> None:
        if coming := [gap for gap in gaps if gap[0] > self.step]:
            past = self.loader.history
            self.loader.follow(DataState.from_json(past.to_json(self.step), past.gaps + coming), self.step)

    def _open_data(self, history: DataState, held_out: Sequence[SourceWeight]) -> None:
        self.close()
        self.loader = Loader(self.config, history, self.step, self.mesh.dp.rank, self.mesh.dp.size)
        self.fingerprints = self.loader.fingerprints()
        if held_out:
            self.loader.keep_held_out(held_out)
        self._held_out = self.loader.held_out

    def _next_validation_set(self) -> ValidationSet:
        return ValidationSet.at(self.config, self.step + 1, self._held_out, self.fingerprints)

    def take_events(self) -> list[Event]:
        earlier = self._validation_set
        self._validation_set = self._next_validation_set()
        if self.step < self.config.train.steps and (change := self._validation_set.change_from(earlier)):
            self._events.append(ValidationChanged(step=self.step + 1, reason=change))
        return super().take_events()

    def data_in_use(self) -> object:
        return self.fingerprints, [share.dataset for share in self._held_out]

    def close(self) -> None:
        if hasattr(self, "loader"):
            self.loader.close()

    def tokenizer_info(self) -> TokenizerInfo:
        tokenizer = self.loader.any_dataset().manifest.tokenizer
        if tokenizer.chat is None:
            return tokenizer
        can_think = any(dataset.manifest.has_thinking for dataset in self.loader.shelf.by_fingerprint.values())
        return replace(tokenizer, chat=replace(tokenizer.chat, can_think=can_think))

    def tokenizer_files(self) -> dict[str, bytes]:
        folder = self.loader.any_dataset().folder / TOKENIZER_FOLDER
        return {name: (folder / name).read_bytes() for name in folder.names()}

    def loss_regime(self) -> list[int]:
        """Other data, or quantised experts, have a loss of their own."""
        return [self.loader.history.period(self.step).first_step, stage_at(self.config, self.step).qat]

    def compute_gradients(self) -> dict[str, Any]:
        """Each target weighs one over the global batch's count, whichever rank has it."""
        config = self.config
        step = self.step + 1
        began = time.perf_counter()
        fault = None
        try:
            batch = self.loader.batch(step)
        except InputError as error:
            fault = error
            batch = Batch.empty(1, stage_at(config, step).seq_len)
        self.data_seconds = time.perf_counter() - began
        local = [*self._totals(batch), *batch.hash_terms(self.loader.rows(step).start)]
        self.own_megaflops = local[-3]
        *counts, megaflops, high, low = self._sum_unless_fault(local, fault)
        stage = stage_at(config, step)
        with self.model.quantised(stage.qat):
            metrics = self._learn(batch, stage.micro_batch, counts)
        return metrics | {"batch_hash": batch_hash(high, low), "flops": megaflops * 1e6}

    def _sum_unless_fault(self, terms: list[int], fault: InputError | None) -> list[int]:
        """Sums `terms` over the data-parallel ranks. Raises `UnusableData` on all ranks if any has a `fault`.

        One collective serves both. Ranks with the same rows read them separately, so it spans the world.
        """
        world = self.mesh.world
        own = torch.tensor([*terms, 1 if fault else 0], device=self.mesh.device)
        *sums, faults = world.all_reduce(own).tolist()
        if faults:
            reports = to_first_rank(fault and [str(fault), fault.missing])
            message, missing = from_first_rank(lambda: next(filter(None, reports)))
            raise UnusableData(message, missing=missing)
        return [total // (world.size // self.mesh.dp.size) for total in sums]

    def _totals(self, batch: Batch) -> list[int]:
        """This rank's terms of the counts that `_learn` takes, and then its MFLOPs."""
        return totals(batch, self.config)

    def _learn(self, batch: Batch, micro_batch: int, counts: list[int]) -> dict[str, Any]:
        targets, second_targets = (max(count, 1) for count in counts)
        objective = CrossEntropyLoss(1 / targets, self.config.train.mtp_loss_weight / second_targets)
        sums = self.model.forward_backward(batch, micro_batch, objective)
        loss_sum, second_sum = self.mesh.world.all_reduce(sums).tolist()
        second = {"mtp_loss": second_sum / second_targets} if self.config.model.num_nextn_predict_layers else {}
        return {"loss": loss_sum / targets, "tokens": counts[0]} | second

    def _validation_batches(self, on_batch: Callable[[], None]) -> list[Batch]:
        """This rank's batches. There are none on any rank if one cannot read its own, which stops no training."""
        stage = stage_at(self.config, self.step)
        batches = []
        fault = None
        try:
            for batch in self.loader.validation(stage, self.config.train.eval_sequences, stage.micro_batch):
                on_batch()
                batches.append(batch)
        except InputError as error:
            fault = error
        try:
            self._sum_unless_fault([], fault)
        except UnusableData as error:
            self._events.append(ValidationSkipped(step=self.step, reason=str(error)))
            return []
        return batches

    def validate(self, on_batch: Callable[[], None] = lambda: None) -> float | None:
        batches = self._validation_batches(on_batch)
        qat = stage_at(self.config, self.step).qat
        return validation_loss(self.model, batches, on_batch, qat=qat)[0] if batches else None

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
