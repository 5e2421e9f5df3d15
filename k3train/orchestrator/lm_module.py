"""Next-token training on prepared datasets: pre-training and supervised fine-tuning."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from k3train.checkpoint.coordination import broadcast_from_rank0, gather_to_rank0, read_once
from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.store.fingerprints import check_same_data
from k3train.config import Config
from k3train.config.flops import image_flops, token_flops
from k3train.config.phases import phase_at
from k3train.data.batch import Batch, batch_hash
from k3train.data.loader import Loader
from k3train.data.manifest import TOKENIZER_FOLDER, TokenizerInfo
from k3train.data.state import DataState, SourceWeight
from k3train.data.token_bytes import token_bytes
from k3train.data.validation import SampledBatch, UnreadableDataset, ValidationPlan
from k3train.errors import InputError
from k3train.orchestrator.losses.custom import build_custom_loss
from k3train.orchestrator.losses.next_token import NextTokenObjective
from k3train.orchestrator.pretrained_source import inherited_data_state
from k3train.orchestrator.train_module import TrainModule
from k3train.orchestrator.validation import Scores, score_batches
from k3train.orchestrator.validation_set import ValidationSet, saved_held_out, saved_validation_set
from k3train.parallel.mesh import Mesh
from k3train.rundir.events import Event, ValidationChanged, ValidationSkipped
from k3train.rundir.rollbacks import SkippedBatches


class UnusableData(InputError):
    """Some rank's data has changed or is damaged. All ranks raise it together, with their state as it was."""


class BatchTotals(NamedTuple):
    """What a rank's batch holds."""

    targets: list[int]
    """The number of targets of each prediction head."""
    megaflops: int
    """The model's operations on it, in millions."""


class LMTrainModule(TrainModule):
    """Trains on batches from a `Loader`, with cross-entropy or the loss in ``train.loss``."""

    loader: Loader
    _validation_set: ValidationSet

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self._custom_loss = build_custom_loss(config, mesh.device)  # First, so that a mistake in it shows at once.
        super().__init__(config, mesh)
        self._held_out: tuple[SourceWeight, ...] = ()  # The datasets whose last part is kept for validation.

    def _open_data(self, reader: CheckpointReader | None) -> None:
        if reader is None:
            data_state = DataState()
            if self.config.model.pretrained:
                data_state = read_once(lambda: inherited_data_state(self.config))
            self._open_loader(data_state, ())
            self._validation_set = self._next_validation_set({})
            return
        state = reader.state
        # Each gap is a step, and the number of batches that a rollback has skipped before that step.
        gaps = [(step, count) for step, count in state.get("gaps", ())]
        self._open_loader(DataState.from_json(state["data"], gaps), saved_held_out(state))
        check_same_data(self.config, state, self.fingerprints)
        self._validation_set = saved_validation_set(state, self.fingerprints)

    def _data_state(self) -> dict[str, Any]:
        history = self.loader.history
        names = self._next_validation_set(self._validation_set.names).names
        return {
            "data": history.to_json(self.step),
            "gaps": [(step, count) for step, count in history.gaps if step <= self.step],
            "held_out": [asdict(share) for share in self._held_out],
            "held_out_names": {each.dataset: names[each.dataset] for each in self._held_out if each.dataset in names},
        }

    def skip_batches(self, skips: Sequence[SkippedBatches]) -> None:
        if coming := [(step, count) for step, count in skips if step > self.step]:
            past = self.loader.history
            self.loader.follow(DataState.from_json(past.to_json(self.step), past.gaps + coming), self.step)

    def _open_loader(self, history: DataState, held_out: Sequence[SourceWeight]) -> None:
        self.close()
        self.loader = Loader(self.config, history, self.step, self.mesh.dp.rank, self.mesh.dp.size)
        self.fingerprints = self.loader.fingerprints()
        if held_out:
            self.loader.keep_held_out(held_out)
        self._held_out = self.loader.held_out

    def _next_validation_set(self, earlier_names: dict[str, str]) -> ValidationSet:
        return ValidationSet.at(self.config, self.step + 1, self._held_out, self.fingerprints, earlier_names)

    def take_events(self) -> list[Event]:
        earlier = self._validation_set
        self._validation_set = self._next_validation_set(earlier.names)
        if self.step < self.config.train.steps:
            for metric, change in self._validation_set.changes_from(earlier).items():
                self._events.append(ValidationChanged(step=self.step + 1, reason=change, metric=metric))
        return super().take_events()

    def data_in_use(self) -> object:
        return self.fingerprints, [share.dataset for share in self._held_out]

    def close(self) -> None:
        if hasattr(self, "loader"):
            self.loader.close()

    def tokenizer_info(self) -> TokenizerInfo:
        tokenizer = self.loader.tokenizer_dataset().manifest.tokenizer
        if tokenizer.chat is None:
            return tokenizer
        can_think = any(dataset.manifest.has_thinking for dataset in self.loader.open_datasets.by_fingerprint.values())
        return replace(tokenizer, chat=replace(tokenizer.chat, can_think=can_think))

    def tokenizer_files(self) -> dict[str, bytes]:
        folder = self.loader.tokenizer_dataset().folder / TOKENIZER_FOLDER
        return {name: (folder / name).read_bytes() for name in folder.names()}

    def loss_regime(self) -> list[int]:
        """The loss jumps with a new mixture of data, and when quantization starts or ends."""
        return [self.loader.history.comparable_since(self.step), phase_at(self.config, self.step).qat]

    def forward_backward(self) -> dict[str, Any]:
        step = self.step + 1
        phase = phase_at(self.config, step)
        start_time = time.perf_counter()
        fault = None
        try:
            batch = self.loader.batch(step)
        except InputError as error:
            fault = error
            batch = Batch.empty(1, phase.seq_len)
        self.data_seconds = time.perf_counter() - start_time

        own = self._batch_totals(batch)
        self.own_megaflops = own.megaflops
        # These two numbers, summed over the ranks, give a hash of the global batch that is the same in every layout.
        own_hash = batch.hash_terms(self.loader.rows(step).start)
        megaflops, hash_high, hash_low, *targets = self._sum_unless_fault(
            [own.megaflops, *own_hash, *own.targets], fault
        )
        with self.model.quantized(phase.qat):
            metrics = self._backpropagate(batch, phase.micro_batch, targets)
        return metrics | {"batch_hash": batch_hash(hash_high, hash_low), "flops": megaflops * 1e6}

    def _sum_unless_fault(self, terms: list[int], fault: InputError | None) -> list[int]:
        """Sums `terms` over the data-parallel ranks. Raises `UnusableData` on all ranks if any has a `fault`.

        One all-reduce does both. It spans all ranks, because the model-parallel ranks that share a batch each read it
        themselves, and any of them can fail. Their terms are equal, so the sums are divided by their number.
        """
        world = self.mesh.world
        own = torch.tensor([*terms, 1 if fault else 0], device=self.mesh.device)
        *sums, faults = world.all_reduce(own).tolist()
        if faults:
            reports = gather_to_rank0(fault and [str(fault), fault.missing])
            message, missing = broadcast_from_rank0(lambda: next(filter(None, reports)))
            raise UnusableData(message, missing=missing)
        return [total // (world.size // self.mesh.dp.size) for total in sums]

    def _batch_totals(self, batch: Batch) -> BatchTotals:
        return batch_totals(batch, self.config)

    def _backpropagate(self, batch: Batch, micro_batch: int, targets: list[int]) -> dict[str, Any]:
        """Runs the forward and backward passes, and returns the losses.

        `targets` has the global batch's number of targets for the next token, and for the multi-token prediction (MTP)
        layer. Each target's loss is divided by that number, whichever rank has it.
        """
        next_targets, mtp_targets = (max(count, 1) for count in targets)
        mtp_weight = self.config.train.mtp_loss_weight / mtp_targets
        objective = NextTokenObjective(1 / next_targets, mtp_weight, self._custom_loss)
        sums = self.model.forward_backward(batch, micro_batch, objective)
        loss_sum, mtp_loss_sum, *custom_sums = self.mesh.world.all_reduce(sums).tolist()
        metrics = {"loss": loss_sum / next_targets, "tokens": targets[0]}
        if self.config.model.num_nextn_predict_layers:
            metrics["mtp_loss"] = mtp_loss_sum / mtp_targets
        if self._custom_loss:
            for name, total in zip(self._custom_loss.metric_names, custom_sums, strict=True):
                metrics[name] = total / next_targets
        return metrics

    def _read_validation(
        self, on_batch: Callable[[], None], *, by_name: bool
    ) -> tuple[ValidationPlan, list[SampledBatch]]:
        """Returns the plan of a validation, and this rank's batches. Without `by_name`, it has only the mixture.

        If any rank cannot read a dataset, all leave out the metrics that need it.
        """
        phase = phase_at(self.config, self.step)
        sets = self._next_validation_set(self._validation_set.names).named if by_name else {}
        plan_without = partial(
            ValidationPlan,
            self.config,
            self.loader.open_datasets,
            self._held_out,
            sets,
            phase.seq_len,
            self.config.train.eval_sequences,
        )
        reasons: dict[str, str] = {}  # Why each dataset that is left out could not be read, by its fingerprint.
        while True:
            batches = []
            fault = None
            try:
                plan = plan_without(reasons)
                for batch in plan.batches(self.mesh.dp.rank, self.mesh.dp.size, phase.micro_batch):
                    on_batch()
                    batches.append(batch)
            except UnreadableDataset as error:
                fault = error
            if not (faults := self._all_faults(fault)):
                break
            reasons |= faults
        if reasons:
            missing = [] if plan.mixture else ["val_loss"]
            missing += [f"val_loss/{name}" for name, named in sets.items() if named.dataset in reasons]
            reason = next(iter(reasons.values()))
            self._events.append(ValidationSkipped(step=self.step, reason=reason, metrics=missing if batches else []))
        return plan, batches

    def _all_faults(self, fault: UnreadableDataset | None) -> dict[str, str]:
        """Returns the message of each rank's `fault`, by the dataset's fingerprint."""
        if not self.mesh.world.all_reduce(torch.tensor(1 if fault else 0, device=self.mesh.device)).item():
            return {}
        reports = gather_to_rank0(fault and [fault.dataset, str(fault)])
        return broadcast_from_rank0(lambda: dict(filter(None, reports)))

    @cached_property
    def _token_bytes(self) -> np.ndarray | None:
        return read_once(lambda: token_bytes(self.loader.tokenizer_dataset(), self.config.model.vocab_size))

    def _scores(self, on_batch: Callable[[], None], *, by_name: bool) -> Scores:
        def on_progress(done: int, total: int, unit: str) -> None:
            on_batch()
            self.on_validation_progress(done, total, unit)

        plan, batches = self._read_validation(on_batch, by_name=by_name)
        qat = phase_at(self.config, self.step).qat
        return score_batches(self.model, plan, batches, self._token_bytes, on_progress, qat=qat)

    def validate(self) -> float | None:
        """Returns ``val_loss`` alone, or None if there is no validation data."""
        score = self._scores(lambda: None, by_name=False).mixture
        return score.loss if score else None

    def validation(self, on_batch: Callable[[], None]) -> dict[str, float]:
        return self._scores(on_batch, by_name=True).metrics()


def mean_keys(batch: Batch) -> float:
    """Returns the mean number of tokens to which a token attends, within its document."""
    starts = batch.starts.copy()
    starts[:, 0] = True
    lengths = np.diff(np.flatnonzero(starts), append=starts.size)
    return float((lengths * (lengths + 1) / 2).sum()) / starts.size


def batch_totals(batch: Batch, config: Config) -> BatchTotals:
    """Counts a batch's targets, for the next token and for the MTP layer, and the model's operations on it."""
    flops = batch.ids.size * token_flops(config.model, mean_keys(batch), config.lora)
    flops += sum(image_flops(config.model, placed.item.grid, config.lora) for placed in batch.media)
    second = (batch.second_targets() >= 0).sum() if config.model.num_nextn_predict_layers else 0
    return BatchTotals([int((batch.targets >= 0).sum()), int(second)], round(flops / 1e6))
