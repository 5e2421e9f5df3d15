"""The base class of the training methods: pre-training and SFT, RL and distillation, and draft tuning."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from typing import Any

from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.store.base import Base
from k3train.checkpoint.store.fingerprints import changed_paths, saved_fingerprints
from k3train.checkpoint.weights import MODEL_PREFIX
from k3train.config import Config
from k3train.config.flops import peak_tflops
from k3train.config.param_names import frozen_names
from k3train.config.phases import phase_at
from k3train.config.serialize import as_dict
from k3train.data.manifest import TokenizerInfo
from k3train.model.shard import TensorShard
from k3train.optim.lr_resume import ResumableSchedule, Rewarmup, resumed_schedule
from k3train.optim.optimizer import Optimizer
from k3train.orchestrator.init_weights import fill_base, fill_first_weights
from k3train.orchestrator.kernel_candidates import device_name
from k3train.orchestrator.rng import RandomState
from k3train.parallel.mesh import Mesh
from k3train.parallel.parallelize import ParallelModel
from k3train.rundir.events import DataChanged, Event, RateChanged
from k3train.rundir.rollbacks import SkippedBatches


def model_shards(model: ParallelModel) -> dict[str, TensorShard]:
    """Returns this rank's shards of the weights and router biases, by their names in a checkpoint.

    Under LoRA a checkpoint has only the adapters.
    """
    saved = [name for name in model.weights | model.biases if model.specs[name].adapts or not model.config.lora]
    return {MODEL_PREFIX + name: model.weights.get(name) or model.biases[name] for name in saved}


class TrainModule(ABC):
    """Owns one rank's model, optimizer and data position, and computes a step. Subclasses supply batches and a loss.

    Call `start` or `load_checkpoint` before the first step. All ranks call every method together.
    """

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.config = config
        self.mesh = mesh
        self.model = ParallelModel(config, mesh)
        self.optimizer = Optimizer(self.model)
        self._random = RandomState(mesh, config.run.seed)
        optimizer_state = {f"optimizer/{name}": shard for name, shard in self.optimizer.state().items()}
        self._model_and_optimizer = model_shards(self.model) | optimizer_state
        # This rank's shard of every tensor in a checkpoint.
        self.checkpoint_shards = self._model_and_optimizer | self._random.checkpoint_shards
        self.base: Base | None = None  # LoRA's base, once it is loaded.
        self.step = 0  # The last step done.
        self.skipped_in_a_row = 0  # How many steps in a row, up to the last, had a non-finite gradient.
        self._tokens_seen = 0
        self.fingerprints: dict[str, str] = {}  # The fingerprint of each open dataset, by its path in the config.
        self.has_gradient = True  # `forward_backward` clears it for a step that has nothing to learn from.
        self._rewarmup: Rewarmup | None = None  # Keeps the learning rate continuous if a resume changed its schedule.
        self._events: list[Event] = []
        # A context whose work stays out of a profiler trace. `ProfilerCallback` sets it.
        self.pause_profiler: Callable[[], AbstractContextManager[None]] = nullcontext
        # Takes how many units of a validation are done, of how many, and their name. The trainer sets it.
        self.on_validation_progress: Callable[[int, int, str], None] = lambda done, total, unit: None
        # This rank's time to get its batch, and its share of the model's operations, in the last step.
        self.data_seconds = 0.0
        self.own_megaflops = 0
        self._peak_tflops = config.train.peak_tflops or peak_tflops(device_name(mesh.device), config.train.dtype)

    def start(self) -> None:
        """Puts everything at the start of the run. It may follow a `load_checkpoint` that failed half-way."""
        self.base = fill_first_weights(self.model)
        for shard in self.optimizer.state().values():
            shard.data.zero_()
        self._random.reseed(0)
        self.step = 0
        self.skipped_in_a_row = 0
        self._tokens_seen = 0
        self._rewarmup = None
        self._events = []
        self._open_data(None)

    def load_checkpoint(self, reader: CheckpointReader) -> None:
        """Restores the weights, the optimizer, the random generators and the data position."""
        state = reader.state
        saved_train = state["config"]["train"]
        freeze = tuple(saved_train.get("freeze", ()))
        unfreeze = tuple(saved_train.get("unfreeze", ()))
        was_frozen = frozen_names(self.config.model, freeze, unfreeze)
        stored = dict(self._model_and_optimizer)
        for name in self.optimizer.state():
            if name.partition("/")[2] in was_frozen:
                # A weight that was frozen until now has no optimizer state in the checkpoint.
                stored.pop(f"optimizer/{name}").data.zero_()
        self.base = fill_base(self.model, reader, self.base)  # A collective, so before all that one rank may fail in.
        reader.fill(stored)
        self._random.restore(reader)
        self.step = state["step"]
        self.skipped_in_a_row = state["skipped_in_a_row"]
        self._tokens_seen = state["tokens_seen"]
        self._events = []
        self._resume_lr_schedule(state)
        self._open_data(reader)
        earlier = saved_fingerprints(state)
        self._events += [
            DataChanged(
                step=self.step + 1, path=path, fingerprint=self.fingerprints[path], earlier_fingerprint=earlier[path]
            )
            for path in changed_paths(state, self.fingerprints)
        ]

    def _resume_lr_schedule(self, state: dict[str, Any]) -> None:
        """Continues from the checkpoint's learning rate, also where the resume has changed the schedule."""
        earlier = ResumableSchedule.of_checkpoint(state)
        resumed = resumed_schedule(earlier, state["config"]["optim"].get("rewarm_steps"), self.config, self.step)
        self._rewarmup = resumed.detour
        if resumed != earlier and resumed.schedule.start < self.step < resumed.schedule.last_step:
            self._events += _rate_change_events(earlier, resumed, self.step)

    def state_dict(self) -> dict[str, Any]:
        """Brings the checkpoint's tensors up to date, and returns the rest of the state as JSON values."""
        self._random.capture()
        return {
            "step": self.step,
            "tokens_seen": self._tokens_seen,
            "skipped_in_a_row": self.skipped_in_a_row,
            "lr_detour": asdict(self._rewarmup) if self._rewarmup else None,
            "fingerprints": self.fingerprints,
            **self._data_state(),
            "tokenizer": asdict(self.tokenizer_info()),
            "config": as_dict(self.config),
            **(self.base.as_state() if self.base else {}),
        }

    @abstractmethod
    def forward_backward(self) -> dict[str, Any]:
        """Computes the gradients of the next step, and returns its metrics over the global batch.

        They include ``loss``, ``tokens``, ``batch_hash`` and ``flops``. ``positions`` counts the tokens that were
        computed, where that is not the batch's size times its length.
        """

    def optim_step(self, measured: dict[str, Any], start_time: float) -> dict[str, Any]:
        """Updates the weights, and returns the step's metrics, which are the same on all ranks apart from the times.

        `measured` is the result of `forward_backward`, and `start_time` was `time.perf_counter` before that.
        """
        self.step += 1
        lr = ResumableSchedule.at(self.config, self.step, self._rewarmup).rate(self.step)
        update = self.optimizer.step(lr) if self.has_gradient else self.optimizer.skip_step()
        self._tokens_seen += measured["tokens"]
        self.skipped_in_a_row = 0 if update.is_finite else self.skipped_in_a_row + 1
        seconds = time.perf_counter() - start_time

        phase = phase_at(self.config, self.step)
        flops = measured.pop("flops")
        positions = measured.pop("positions", phase.global_batch * phase.seq_len)
        metrics = {
            "step": self.step,
            **measured,
            "grad_norm": update.grad_norm,
            "lr": lr,
            "tokens_seen": self._tokens_seen,
            "seconds": seconds,
            "tokens_per_second": positions / seconds,
        }
        if self._peak_tflops:
            metrics["mfu"] = flops / seconds / (self._peak_tflops * 1e12 * self.mesh.world.size)
        if update.expert_load:
            metrics["expert_load"] = update.expert_load
            metrics["idle_experts"] = update.idle_experts
        if self.mesh.ep.size > 1:
            metrics["expert_rank_load"] = update.rank_load
        if update.max_score is not None:
            metrics["max_attention_score"] = update.max_score
        if self.config.stages:
            metrics["stage"] = phase.index
            metrics["seq_len"] = phase.seq_len
        if self.config.train.batch_ramp_start:
            metrics["global_batch"] = phase.global_batch
        if not update.is_finite:
            metrics["skipped"] = True
        return metrics

    def train_step(self) -> dict[str, Any]:
        """Runs a whole step without a `Trainer` and its callbacks, as checks and trial runs do."""
        start_time = time.perf_counter()
        return self.optim_step(self.forward_backward(), start_time)

    def validation_is_due(self) -> bool:
        """Returns whether the step just done is followed by a validation."""
        train = self.config.train
        is_regular = train.eval_every_steps and self.step % train.eval_every_steps == 0
        return bool(train.eval_sequences and (is_regular or self.step == train.steps))

    @abstractmethod
    def validation(self, on_batch: Callable[[], None]) -> dict[str, float]:
        """Returns metrics on data that is not trained on. It calls `on_batch` to show that it has not hung."""

    def take_events(self) -> list[Event]:
        """Returns the events that have arisen since the last call."""
        events = self._events
        self._events = []
        return events

    def data_in_use(self) -> object:
        """Returns what identifies the data that this rank has open. It must be equal on all ranks."""
        return self.fingerprints

    @abstractmethod
    def _open_data(self, reader: CheckpointReader | None) -> None:
        """Puts the source of batches at its start, or where the checkpoint has it.

        It sets `fingerprints`, and refuses data that has changed since the checkpoint.
        """

    @abstractmethod
    def _data_state(self) -> dict[str, Any]:
        """Returns the part of a checkpoint's state that `_open_data` reads."""

    @abstractmethod
    def skip_batches(self, skips: Sequence[SkippedBatches]) -> None:
        """Leaves out the batches that rollbacks have skipped, from now on. A checkpoint records earlier skips."""

    @abstractmethod
    def loss_regime(self) -> list[int] | None:
        """Returns a key that changes when the loss is expected to jump, as with new data.

        The spike detector compares only losses with the same key. With None, the loss says nothing of the run's health.
        """

    @abstractmethod
    def tokenizer_info(self) -> TokenizerInfo:
        """Returns the tokenizer and the chat style that the model has been trained with."""

    @abstractmethod
    def tokenizer_files(self) -> dict[str, bytes]:
        """Returns the tokenizer's files by name, which the run keeps for exports."""

    @abstractmethod
    def close(self) -> None:
        """Stops the threads and processes that supply batches."""


def _rate_change_events(earlier: ResumableSchedule, resumed: ResumableSchedule, step: int) -> list[RateChanged]:
    """Returns the event for a changed schedule, or none if its rates are the same, as with a longer constant one."""
    first = step + 1
    last = resumed.schedule.last_step
    # `top` is the step after which the rate no longer rises. The two schedules are compared at a few steps only.
    top = min(max(resumed.top_step, first), last)
    probes = first, top, (first + last) // 2, min(earlier.schedule.last_step, last), last
    if not resumed.detour and all(math.isclose(resumed.rate(probe), earlier.rate(probe)) for probe in probes):
        return []
    planned = resumed.schedule.warmed_rate(top) if resumed.detour else resumed.rate(top)
    is_below = resumed.rate(top) < planned and not math.isclose(resumed.rate(top), planned)
    event = RateChanged(
        step=first,
        earlier_rate=earlier.rate(step),
        rate=resumed.rate(first),
        top_step=top,
        top_rate=resumed.rate(top),
        last_step=last,
        last_rate=resumed.rate(last),
        below_schedule=is_below and not resumed.schedule.is_annealing_after(step),
    )
    return [event]
