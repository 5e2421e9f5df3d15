"""The training loop of one rank.

An *attempt* is one start of a run, and a *rollback* takes the run back to an earlier checkpoint, such as after a loss
spike. Before each activity the rank sets a *deadline*: if that passes, its node's watchdog reports the rank as hung.
"""

from __future__ import annotations

import math
import shlex
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from k3train.checkpoint.coordination import broadcast_from_rank0
from k3train.checkpoint.manager import CheckpointManager
from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.save_policy import WAIT_SECONDS
from k3train.checkpoint.store.resume_checks import check_continues
from k3train.checkpoint.store.rollback import carry_out_rollback
from k3train.checkpoint.store.tiers import Checkpoint
from k3train.config import Config
from k3train.config.flops import parameters
from k3train.config.phases import phase_at
from k3train.data.sources import data_warnings
from k3train.errors import EXIT_STOPPED, InputError, NotFinite
from k3train.monitoring.provenance import read_origin
from k3train.orchestrator.callbacks.base import Metrics
from k3train.orchestrator.callbacks.callback_list import CallbackList
from k3train.orchestrator.callbacks.user import build_user_callbacks
from k3train.orchestrator.kernel_candidates import device_name
from k3train.orchestrator.kernel_selection import KernelSelection
from k3train.orchestrator.lm_module import LMTrainModule, UnusableData
from k3train.orchestrator.model_files import copy_model_files
from k3train.orchestrator.pretrained_source import pretrained_if_readable
from k3train.orchestrator.train_module import TrainModule
from k3train.orchestrator.validation_progress import ValidationProgress
from k3train.parallel.comm_timer import waits
from k3train.parallel.mesh import Mesh
from k3train.rundir.events import DataWarning, Event, Ready, Resumed, StageBegan, StepSkipped
from k3train.rundir.identity import read_identity
from k3train.rundir.lease import confirm_lease
from k3train.rundir.reporter import RankReporter
from k3train.rundir.rollbacks import RollbackHistory


class Trainer:
    """Resumes a run, and then steps, validates and saves checkpoints until it is finished or stopped.

    The `TrainModule` decides what a step computes, and callbacks run around it. Every rank has a trainer, and only
    rank 0's writes the metrics log. `TrainerView` describes the attributes that callbacks use.
    """

    _callbacks: CallbackList

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        reporter: RankReporter,
        build_module: Callable[[Config, Mesh], TrainModule] = LMTrainModule,
    ) -> None:
        self.config = config
        self.mesh = mesh
        self.reporter = reporter
        self.rank = mesh.world.rank
        self.world_size = mesh.world.size
        self.device = mesh.device
        self.run_dir = Path(reporter.run.path)
        self.step = 0
        self.is_warmup_step = True
        self._user_callbacks = build_user_callbacks(config, mesh.device)
        waits.mark_streams(mesh.device)
        self._kernels = KernelSelection(config, mesh, reporter)
        self.module = build_module(config, mesh)
        self.model = self.module.model
        self._made_by = _provenance(reporter) if self.rank == 0 else {}
        self._checkpoints = CheckpointManager(
            config, reporter, mesh.device, self.module.checkpoint_shards, self._state_dict
        )
        self._phase_index: int | None = None
        self._course = 0  # The number of rollbacks so far.

    def fit(self) -> int:
        """Trains until the last step or a request to stop, and returns the exit status."""
        last_step = self.config.train.steps
        self._set_up()
        # A stop is looked for only after a step, so that even the shortest Slurm job moves the run forward.
        should_stop = False
        while self.module.step < last_step and not should_stop:
            try:
                self._train_step()
            except UnusableData as error:
                self._save_and_fail(error)
            should_stop = self._checkpoint_if_due()
            if self._checkpoints.profile_is_requested and self.step < last_step and not should_stop:
                self._callbacks.profiler.accept_request()
        self._callbacks.close()
        self._checkpoints.finish(self.step)
        self.module.close()
        return 0 if self.step >= last_step else EXIT_STOPPED

    def _train_step(self) -> None:
        """Runs one step, from reading its batch to recording its metrics."""
        module = self.module
        callbacks = self._callbacks
        self._begin_step()
        callbacks.pre_step(self)

        start_time = time.perf_counter()
        measured = module.forward_backward()
        callbacks.pre_optim_step(self)
        metrics = module.optim_step(measured, start_time)
        callbacks.post_optim_step(self, metrics)

        if module.validation_is_due():
            module.on_validation_progress = ValidationProgress(self.step, self._record_event)
            metrics |= module.validation(lambda: self._set_deadline(f"validation at step {self.step}"))
        callbacks.post_step(self, metrics)
        self._record_metrics(metrics)
        callbacks.post_record(self, metrics)
        self._record_module_events()
        self._check_finite()

    def _begin_step(self) -> None:
        """Advances `step`, sets its deadline, and records the start of a training phase."""
        self.step = self.module.step + 1
        phase = phase_at(self.config, self.step)
        self.is_warmup_step = phase.index != self._phase_index
        self._phase_index = phase.index
        self._set_deadline(f"step {self.step}")
        if self.config.stages and phase.first_step == self.step:
            self._record_event(
                StageBegan(step=self.step, stage=phase.index, seq_len=phase.seq_len, global_batch=phase.global_batch)
            )

    def _set_deadline(self, activity: str) -> None:
        """Tells the node's agent how long `activity` may take before this rank counts as hung."""
        seconds = self.config.resilience.hang_timeout(warming_up=self.is_warmup_step)
        self.reporter.set_deadline("main", activity, seconds)

    def _check_finite(self) -> None:
        """Records a step that was skipped for a non-finite gradient, and fails the run after too many in a row."""
        skipped = self.module.skipped_in_a_row
        if not skipped:
            return
        self._record_event(StepSkipped(step=self.step))
        # A run must not end as a success in the middle of a divergence.
        ends_diverged = self.step == self.config.train.steps and skipped >= min(2, self.step)
        if ends_diverged or skipped > self.config.optim.max_skipped_steps:
            raise NotFinite(
                f"the loss or its gradient was not finite in {skipped} steps in a row, up to step {self.step}. "
                "No such step changed the weights. Resume with a lower optim.lr, or check the data."
            )

    def _set_up(self) -> None:
        """Resumes or initializes the model, chooses the kernels, and starts the callbacks."""
        config = self.config
        reporter = self.reporter
        # A rollback that was asked for, or cut short, decides which checkpoint is the newest.
        broadcast_from_rank0(lambda: carry_out_rollback(reporter.run, config, reporter.attempt, reporter.record))
        resumed, state = self._resume_or_start()
        self.step = self.module.step
        self._check_ranks_share_data()
        # The history of rollbacks is read only now, since the resume may have fetched it from checkpoint.remote.
        rollbacks = broadcast_from_rank0(lambda: RollbackHistory.of(reporter.run))
        self._course = rollbacks.course
        self.module.skip_batches(rollbacks.skipped_batches())
        self._kernels.settle(state)

        self._callbacks = CallbackList(
            self, self._user_callbacks, rollbacks, resumed, self._kernels.state(), self._checkpoints.anomalies
        )
        if state:
            self._callbacks.load_state_dict(state)
        self._callbacks.pre_train(self)
        self._checkpoints.on_corruption = self._callbacks.corruption.report_from_any_rank

        if self.rank == 0:
            copy_model_files(reporter.run, config, self.module.tokenizer_files, resumed)
            for warning in data_warnings(config, pretrained_if_readable(config)):
                self._record_event(DataWarning(**warning))
        self._record_ready()
        self._record_module_events()
        self._protect_rollback_target()
        self._checkpoints.begin(self.step)

    def _resume_or_start(self) -> tuple[Checkpoint | None, dict[str, Any] | None]:
        """Loads the newest whole checkpoint and returns it with its state, or else starts the run afresh."""
        loaded_states = []

        def load(reader: CheckpointReader) -> None:
            check_continues(self.config, reader.state)
            self.module.load_checkpoint(reader)
            loaded_states.append(reader.state)

        resumed = self._checkpoints.resume(load)
        if resumed is None:
            self.module.start()
            return None, None
        self._record_event(Resumed(step=resumed.step, tier=resumed.tier))
        return resumed, loaded_states[-1]

    def _check_ranks_share_data(self) -> None:
        own = self.module.data_in_use()
        if broadcast_from_rank0(lambda: own) != own:
            raise InputError(
                f"rank {self.rank} on {self.reporter.node} finds other data than rank 0 under the same paths. "
                "It changed as the run started, or the nodes' copies differ. Make them equal, and resume."
            )

    def _state_dict(self) -> dict[str, Any]:
        """Returns all that a checkpoint holds besides its tensors."""
        state = self.module.state_dict() | self._kernels.state() | self._callbacks.state_dict()
        return state | {"made_by": self._made_by}

    def _checkpoint_if_due(self) -> bool:
        """Starts any save that is due after this step, and returns whether the ranks have agreed to stop."""
        seconds = self.config.resilience.hang_timeout_seconds + WAIT_SECONDS
        self.reporter.set_deadline("main", f"the end of step {self.step}", seconds)
        self._protect_rollback_target()
        return self._checkpoints.after_step(
            self.step,
            steady=not self.module.skipped_in_a_row,
            corrupted=self._callbacks.weight_checksums.changed_at == self.step,
        )

    def _protect_rollback_target(self) -> None:
        """Keeps the checkpoint that an automatic rollback would need from being pruned."""
        if self._callbacks.loss_spikes:
            self._checkpoints.keep_rollback_target(self._callbacks.loss_spikes.rollback_target)

    def _save_and_fail(self, error: UnusableData) -> NoReturn:
        """Saves the last finished step, and fails the run. The step that met the bad data has changed nothing."""
        self.step = self.module.step
        self._callbacks.close()
        if self.step:
            self._checkpoints.finish(self.step)
        self.module.close()
        resume = f"k3 resume {shlex.quote(str(self.reporter.run))}"
        saved = f", and step {self.step} is saved" if self.step else ""
        raise InputError(
            f"{str(error).rstrip('.')}. The run has not trained on that{saved}. Put the data back and go on with "
            f"{resume}, or take new data with {resume} --new-data",
            missing=error.missing,
        )

    def _record_metrics(self, metrics: Metrics) -> None:
        if self.rank != 0:
            return
        run = self.reporter.run
        confirm_lease(run, self.reporter.attempt)  # This raises if a later attempt has taken over the run directory.
        course = {"branch": self._course} if self._course else {}
        run.metrics.append({"attempt": self.reporter.attempt, **course, **metrics, "time": time.time()})

    def _record_ready(self) -> None:
        counts = parameters(self.config.model)
        adapters = [spec for spec in self.model.specs.values() if spec.adapts]
        determinism = self._callbacks.determinism
        self._record_event(
            Ready(
                step=self.step,
                parameters=counts.total + counts.mtp,
                active_parameters=counts.active,
                ranks=self.world_size,
                device=device_name(self.device),
                course=determinism.fingerprint if determinism else None,
                adapter_parameters=sum(math.prod(spec.shape) for spec in adapters) or None,
            )
        )

    def _record_module_events(self) -> None:
        for event in self.module.take_events():
            self._record_event(replace(event, time=time.time()))

    def _record_event(self, event: Event) -> None:
        if self.rank == 0:
            self.reporter.record(event)


def _provenance(reporter: RankReporter) -> dict[str, str | None]:
    """Returns the run and the code that a checkpoint records as its makers."""
    origin = read_origin(reporter.run, reporter.attempt)
    return {"run_id": read_identity(reporter.run.path).id, "commit": origin.get("commit"), "code": origin.get("code")}
