"""The loop around the step: resume, journal, validate, save, and stop when all ranks agree to."""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from k3train.checkpoint.coordination import from_first_rank
from k3train.checkpoint.manager import CheckpointManager
from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.save_policy import WAIT_SECONDS
from k3train.checkpoint.store.resume_checks import check_continues
from k3train.checkpoint.store.rollback import carry_out
from k3train.config import Config
from k3train.config.flops import parameters
from k3train.config.phases import stage_at
from k3train.data.sources import data_warnings
from k3train.errors import EXIT_STOPPED, InputError, NotFinite
from k3train.monitoring.provenance import read_origin
from k3train.orchestrator.callbacks.callback_list import CallbackList
from k3train.orchestrator.callbacks.model_stats import Gauges
from k3train.orchestrator.callbacks.router_collapse import RouterCollapseCallback
from k3train.orchestrator.kernel_candidates import device_name
from k3train.orchestrator.kernel_selection import KernelSelection
from k3train.orchestrator.lm_module import LMTrainModule, UnusableData
from k3train.orchestrator.model_files import keep_model_files
from k3train.orchestrator.pretrained_source import origin_if_there
from k3train.orchestrator.train_module import TrainModule
from k3train.parallel.comm_timer import waits
from k3train.parallel.mesh import Mesh
from k3train.rundir.events import DataWarning, Event, ExpertCollapse, Ready, Resumed, StageBegan, StepSkipped
from k3train.rundir.identity import read_identity
from k3train.rundir.lease import confirm_lease
from k3train.rundir.reporter import RankReporter
from k3train.rundir.rollbacks import RollbackHistory


def _made_by(link: RankReporter) -> dict[str, str | None]:
    """The run and the code that a checkpoint records as its makers."""
    origin = read_origin(link.run, link.attempt)
    return {"run_id": read_identity(link.run.path).id, "commit": origin.get("commit"), "code": origin.get("code")}


class Trainer:
    """Only rank 0 writes to the journal of steps."""

    _watches: CallbackList

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        link: RankReporter,
        build: Callable[[Config, Mesh], TrainModule] = LMTrainModule,
    ) -> None:
        self._config = config
        self._mesh = mesh
        self._link = link
        self._run = link.run
        self._leads = mesh.world.rank == 0
        waits.mark_streams(mesh.device)
        self._backends = backends = KernelSelection(config, mesh, link)
        self._trainer = trainer = build(config, mesh)
        self._made_by = _made_by(link) if self._leads else {}
        self._store = CheckpointManager(
            config,
            link,
            mesh.device,
            trainer.pieces,
            lambda: trainer.capture() | backends.state() | self._watches.state() | {"made_by": self._made_by},
        )
        self._collapse = RouterCollapseCallback(config.model)
        self._gauges = Gauges(trainer.model, link)
        self._stage: int | None = None
        self._on_branch: dict[str, int] = {}

    def run(self) -> int:
        """Gives the exit status."""
        trainer = self._trainer
        steps = self._config.train.steps
        stopping = False
        self._begin()
        # A stop is looked for only after a step, so that even the shortest Slurm job moves the run forward.
        while trainer.step < steps and not stopping:
            try:
                self._step()
            except UnusableData as error:
                self._save_and_fail(error)
            self._link.expect("main", f"the end of step {trainer.step}", self._between_steps)
            self._store.keep_way_back(self._watches.way_back)
            stopping = self._store.after_step(
                trainer.step, steady=not trainer.skipped_in_a_row, corrupted=self._watches.found_corruption
            )
            if self._store.trace_is_requested and trainer.step < steps and not stopping:
                self._watches.tracing.accept()
        self._watches.close()
        self._store.finish(trainer.step)
        trainer.close()
        return 0 if trainer.step >= steps else EXIT_STOPPED

    def _save_and_fail(self, error: UnusableData) -> NoReturn:
        """The step that met the data has changed nothing, so all before it are kept."""
        step = self._trainer.step
        self._watches.close()
        if step:
            self._store.finish(step)
        self._trainer.close()
        resume = f"k3 resume {shlex.quote(str(self._run))}"
        saved = f", and step {step} is saved" if step else ""
        raise InputError(
            f"{str(error).rstrip('.')}. The run has not trained on that{saved}. Put the data back and go on with "
            f"{resume}, or take new data with {resume} --new-data",
            missing=error.missing,
        )

    def _check_ranks_share_data(self) -> None:
        own = self._trainer.data_in_use()
        if from_first_rank(lambda: own) != own:
            raise InputError(
                f"rank {self._mesh.world.rank} on {self._link.node} finds other data than rank 0 under the same paths. "
                "It changed as the run started, or the nodes' copies differ. Make them equal, and resume."
            )

    def _record_trainer_events(self) -> None:
        for event in self._trainer.take_events():
            self._record(replace(event, time=time.time()))

    @property
    def _between_steps(self) -> float:
        return self._config.resilience.hang_timeout_seconds + WAIT_SECONDS

    def _record(self, event: Event) -> None:
        if self._leads:
            self._link.record(event)

    def _begin(self) -> None:
        config = self._config
        trainer = self._trainer
        states = []
        from_first_rank(lambda: carry_out(self._run, config, self._link.attempt, self._link.record))

        def load(reader: CheckpointReader) -> None:
            check_continues(config, reader.state)
            trainer.load(reader)
            states.append(reader.state)

        if resumed := self._store.resume(load):
            self._record(Resumed(step=resumed.step, tier=resumed.tier))
        else:
            trainer.start()
        self._check_ranks_share_data()
        lineage = from_first_rank(
            lambda: RollbackHistory.of(self._run)
        )  # Only now: it may have come from checkpoint.remote.
        trainer.pass_over(lineage.gaps())
        self._backends.settle(states[-1] if resumed else None)
        self._on_branch = {"branch": lineage.branch} if lineage.branch else {}
        saved = states[-1] if resumed else {}
        self._watches = CallbackList(
            trainer, self._link, lineage, self._backends.state(), resumed, saved, self._store.anomalies
        )
        self._store.on_corruption = self._watches.hear_of_corruption
        if self._leads:
            keep_model_files(self._run, config, trainer.tokenizer_files, resumed)
            for warning in data_warnings(config, origin_if_there(config)):
                self._record(DataWarning(**warning))
        counts = parameters(config.model)
        self._record(
            Ready(
                step=trainer.step,
                parameters=counts.total + counts.mtp,
                active_parameters=counts.active,
                ranks=self._mesh.world.size,
                device=device_name(self._mesh.device),
                course=self._watches.course,
            )
        )
        self._record_trainer_events()
        self._store.keep_way_back(self._watches.way_back)
        self._store.begin(trainer.step)

    def _step(self) -> None:
        config = self._config
        trainer = self._trainer
        allowed = self._config.resilience
        stage = stage_at(config, trainer.step + 1)
        # The first step at new shapes also connects, compiles and allocates.
        warming = stage.index != self._stage
        self._stage = stage.index
        seconds = max(allowed.hang_timeout_seconds, warming * allowed.start_timeout_seconds)
        self._link.expect("main", f"step {trainer.step + 1}", seconds)
        if config.stages and stage.first_step == trainer.step + 1:
            self._record(
                StageBegan(
                    step=stage.first_step,
                    stage=stage.index,
                    seq_len=stage.seq_len,
                    global_batch=stage.global_batch,
                )
            )
        line = self._gauges.around(trainer.step + 1, lambda: self._watches.around(trainer.train_step, warming=warming))
        self._watches.check_weights()
        if trainer.validation_is_due():
            line |= trainer.validation(lambda: self._link.expect("main", f"validation at step {trainer.step}", seconds))
        if self._leads:
            confirm_lease(self._run, self._link.attempt)
            self._run.metrics.append({"attempt": self._link.attempt, **self._on_branch, **line, "time": time.time()})
        self._watches.after_step(line)
        self._record_trainer_events()
        if self._collapse.begins(line.get("expert_load")):
            self._record(ExpertCollapse(step=trainer.step, expert_load=line["expert_load"]))
        if trainer.skipped_in_a_row:
            self._record(StepSkipped(step=trainer.step))
            # A run must not end as a success in the middle of a divergence.
            ending = trainer.step == config.train.steps and trainer.skipped_in_a_row >= min(2, trainer.step)
            if ending or trainer.skipped_in_a_row > config.optim.max_skipped_steps:
                raise NotFinite(
                    f"the loss or its gradient was not finite in {trainer.skipped_in_a_row} steps in a row, "
                    f"up to step {trainer.step}. No such step changed the weights. "
                    "Resume with a lower optim.lr, or check the data."
                )
