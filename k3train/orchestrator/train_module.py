"""All the state of a run on one rank, and one step of it. Methods differ in their batches and their loss."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from typing import Any

from k3train.checkpoint.export import MODEL_PREFIX
from k3train.checkpoint.reader import CheckpointReader
from k3train.config import Config
from k3train.config.flops import peak_tflops
from k3train.config.param_names import frozen_names
from k3train.config.phases import stage_at
from k3train.config.serialize import as_dict
from k3train.data.manifest import TokenizerInfo
from k3train.model.shard import TensorShard
from k3train.optim.lr_resume import ResumableSchedule, Rewarmup, resumed_course
from k3train.optim.optimizer import Optimizer
from k3train.orchestrator.compiling import compile_norms
from k3train.orchestrator.init_weights import fill_first_weights
from k3train.orchestrator.kernel_candidates import device_name
from k3train.orchestrator.rng import RandomState
from k3train.parallel.mesh import Mesh
from k3train.parallel.parallelize import ParallelModel
from k3train.rundir.events import DataChanged, Event, RateChanged
from k3train.rundir.fingerprints import changed_paths, saved_fingerprints
from k3train.rundir.rollbacks import Gap


def model_pieces(model: ParallelModel) -> dict[str, TensorShard]:
    return {MODEL_PREFIX + name: piece for name, piece in (model.weights | model.biases).items()}


class TrainModule(ABC):
    """Holds nothing useful until `start` or `load`."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.config = config
        self.mesh = mesh
        self.model = ParallelModel(config, mesh)
        if config.kernels.compile:
            compile_norms(self.model)
        self.optimizer = Optimizer(self.model)
        self._random = RandomState(mesh, config.run.seed)
        self._tensors = model_pieces(self.model) | {f"optimizer/{k}": p for k, p in self.optimizer.state().items()}
        self.pieces = self._tensors | self._random.pieces
        self.step = self._tokens_seen = self.skipped_in_a_row = 0
        self.fingerprints: dict[str, str] = {}  # Of the data that it has open, by the paths in the config.
        self.has_gradient = True  # `compute_gradients` clears it for a step that has nothing to learn from.
        self._detour: Rewarmup | None = None
        self._events: list[Event] = []
        self.before_update: Callable[[], None] = lambda: None
        self.untraced: Callable[[], AbstractContextManager[None]] = nullcontext
        # Of the last step, on this rank.
        self.data_seconds = 0.0
        self.own_megaflops = 0
        self._peak_tflops = config.train.peak_tflops or peak_tflops(device_name(mesh.device), config.train.dtype)

    def start(self) -> None:
        """Also after a `load` that failed half-way."""
        fill_first_weights(self.model)
        for piece in self.optimizer.state().values():
            piece.data.zero_()
        self._random.reseed(0)
        self.step = self._tokens_seen = self.skipped_in_a_row = 0
        self._detour = None
        self._events = []
        self._open(None)

    def load(self, reader: CheckpointReader) -> None:
        state = reader.state
        patterns = (tuple(state["config"]["train"].get(key, ())) for key in ("freeze", "unfreeze"))
        # A weight that was frozen until now has no optimizer state yet.
        was_frozen = frozen_names(self.config.model, *patterns)
        stored = dict(self._tensors)
        for name in self.optimizer.state():
            if name.partition("/")[2] in was_frozen:
                stored.pop(f"optimizer/{name}").data.zero_()
        reader.fill(stored)
        self._random.restore(reader)
        self.step = state["step"]
        self._tokens_seen = state["tokens_seen"]
        self.skipped_in_a_row = state["skipped_in_a_row"]
        self._events = []
        self._resume_rate(state)
        self._open(reader)
        earlier = saved_fingerprints(state)
        self._events += [
            DataChanged(
                step=self.step + 1, path=path, fingerprint=self.fingerprints[path], earlier_fingerprint=earlier[path]
            )
            for path in changed_paths(state, self.fingerprints)
        ]

    def _resume_rate(self, state: dict[str, Any]) -> None:
        earlier = ResumableSchedule.of_checkpoint(state)
        course = resumed_course(earlier, state["config"]["optim"].get("rewarm_steps"), self.config, self.step)
        self._detour = course.detour
        if course != earlier and course.schedule.start < self.step < course.schedule.last_step:
            self._events += _rate_change(earlier, course, self.step)

    def take_events(self) -> list[Event]:
        """The events, not given before, about what has changed or gone wrong."""
        events = self._events
        self._events = []
        return events

    def data_in_use(self) -> object:
        """What identifies the data that this rank has open. It must be equal on all."""
        return self.fingerprints

    def capture(self) -> dict[str, Any]:
        """Brings `pieces` up to date, and gives the rest of the state."""
        self._random.capture()
        return {
            "step": self.step,
            "tokens_seen": self._tokens_seen,
            "skipped_in_a_row": self.skipped_in_a_row,
            "lr_detour": asdict(self._detour) if self._detour else None,
            "fingerprints": self.fingerprints,
            **self._position(),
            "tokenizer": asdict(self.tokenizer_info()),
            "config": as_dict(self.config),
        }

    def train_step(self) -> dict[str, Any]:
        """Gives the step's line of the journal, which is the same on every rank apart from its times."""
        began = time.perf_counter()
        config = self.config
        measured = self.compute_gradients()
        self.step += 1
        lr = ResumableSchedule.at(config, self.step, self._detour).rate(self.step)
        self.before_update()
        update = self.optimizer.step(lr) if self.has_gradient else self.optimizer.skip_step()
        self._tokens_seen += measured["tokens"]
        self.skipped_in_a_row = 0 if update.is_finite else self.skipped_in_a_row + 1

        seconds = time.perf_counter() - began
        stage = stage_at(config, self.step)
        flops = measured.pop("flops")
        positions = measured.pop("positions", stage.global_batch * stage.seq_len)
        line = {
            "step": self.step,
            **measured,
            "grad_norm": update.grad_norm,
            "lr": lr,
            "tokens_seen": self._tokens_seen,
        }
        line |= {"seconds": seconds, "tokens_per_second": positions / seconds}
        where_known = {
            "mfu": self._peak_tflops and flops / seconds / (self._peak_tflops * 1e12 * self.mesh.world.size),
            "expert_load": update.expert_load or None,
            "idle_experts": update.idle_experts if update.expert_load else None,
            "expert_rank_load": update.rank_load if self.mesh.ep.size > 1 else None,
            "max_attention_score": update.max_score,
            "stage": stage.index if config.stages else None,
            "seq_len": stage.seq_len if config.stages else None,
            "skipped": not update.is_finite or None,
        }
        return line | {key: value for key, value in where_known.items() if value is not None}

    def validation_is_due(self) -> bool:
        train = self.config.train
        regular = train.eval_every_steps and self.step % train.eval_every_steps == 0
        return bool(train.eval_sequences and (regular or self.step == train.steps))

    @abstractmethod
    def _open(self, reader: CheckpointReader | None) -> None:
        """Puts the source of batches at its start, or where the checkpoint has it.

        It leaves `fingerprints` set, and refuses data that has changed since the checkpoint.
        """

    @abstractmethod
    def _position(self) -> dict[str, Any]:
        """What `_open` needs of a checkpoint's state."""

    @abstractmethod
    def pass_over(self, gaps: Sequence[Gap]) -> None:
        """Leaves out the batches of those gaps that are yet to come. A checkpoint knows the earlier ones."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def tokenizer_info(self) -> TokenizerInfo: ...

    @abstractmethod
    def tokenizer_files(self) -> dict[str, bytes]: ...

    @abstractmethod
    def loss_regime(self) -> list[int] | None:
        """The losses of steps with the same regime can be compared. Without one, the loss says nothing of health."""

    @abstractmethod
    def compute_gradients(self) -> dict[str, Any]:
        """For the next step. Gives at least its loss, tokens, batch_hash and flops."""

    @abstractmethod
    def validation(self, on_batch: Callable[[], None]) -> dict[str, float]:
        """Figures for the step's line, from data that is not trained on."""


def _rate_change(earlier: ResumableSchedule, course: ResumableSchedule, step: int) -> list[RateChanged]:
    """The event for a new course, unless it has the earlier one's rates, as a longer constant one does."""
    first = step + 1
    last = course.schedule.last_step
    top = min(max(course.top_step, first), last)
    probes = first, top, (first + last) // 2, min(earlier.schedule.last_step, last), last
    if not course.detour and all(math.isclose(course.rate(probe), earlier.rate(probe)) for probe in probes):
        return []
    planned = course.schedule.warmed_rate(top) if course.detour else course.rate(top)
    event = RateChanged(
        step=first,
        earlier_rate=earlier.rate(step),
        rate=course.rate(first),
        top_step=top,
        top_rate=course.rate(top),
        last_step=last,
        last_rate=course.rate(last),
        below_schedule=course.rate(top) < planned and not math.isclose(course.rate(top), planned),
    )
    return [event]
