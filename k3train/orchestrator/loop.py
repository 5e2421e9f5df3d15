"""The loop around the step: resume, journal, validate, save, and stop when all ranks agree to."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.store import CheckpointStore
from k3train.config import Config
from k3train.config.stages import stage_at
from k3train.errors import EXIT_STOPPED, K3Error
from k3train.monitoring.collapse import CollapseWatch
from k3train.orchestrator.model_files import keep_model_files
from k3train.orchestrator.trainer import Trainer
from k3train.parallel.mesh import Mesh
from k3train.planner.counts import parameters
from k3train.rundir import RunDir
from k3train.rundir.continuity import check_continues
from k3train.rundir.lease import confirm_lease


class Loop:
    """`signalled` says whether this process has been told to stop. Only rank 0 writes the journals."""

    def __init__(self, config: Config, mesh: Mesh, attempt: int, signalled: Callable[[], bool]) -> None:
        self._config, self._mesh, self._attempt, self._signalled = config, mesh, attempt, signalled
        self._run, self._leads = RunDir(config.run.dir), mesh.world.rank == 0
        self._trainer = Trainer(config, mesh)
        self._store = CheckpointStore(self._run, attempt, config.checkpoint.keep, self._trainer.pieces)
        self._collapse = CollapseWatch(config.model)
        self._saved_at = time.monotonic()

    def run(self) -> int:
        """Gives the exit status."""
        trainer, steps, stopping = self._trainer, self._config.train.steps, False
        self._begin()
        # A stop is looked for only after a step, so that even the shortest Slurm job moves the run forward.
        while trainer.step < steps and not stopping:
            self._step()
            stopping, saving = self._agree()
            if saving or stopping or trainer.step == steps:
                self._store.save(trainer.step, trainer.capture())
                self._saved_at = time.monotonic()
                if self._leads:
                    self._run.withdraw("save")
        trainer.loader.close()
        self._store.close()
        return 0 if trainer.step >= steps else EXIT_STOPPED

    def _record(self, kind: str, **details: Any) -> None:
        if self._leads:
            self._run.record(self._attempt, kind, **details)

    def _begin(self) -> None:
        config, trainer = self._config, self._trainer

        def load(reader: CheckpointReader) -> None:
            check_continues(config, reader.state)
            trainer.load(reader)

        if step := self._store.resume(load):
            self._record("resume", step=step)
        else:
            trainer.start()
        if self._leads:
            keep_model_files(self._run, config, trainer.loader.any_dataset())
        counts, device = parameters(config.model), self._mesh.device
        self._record(
            "ready",
            step=step,
            parameters=counts.total + counts.mtp,
            active_parameters=counts.active,
            ranks=self._mesh.world.size,
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        )
        self._saved_at = time.monotonic()

    def _step(self) -> None:
        config, trainer = self._config, self._trainer
        stage = stage_at(config, trainer.step + 1)
        if config.stages and stage.first_step == trainer.step + 1:
            self._record(
                "stage",
                step=stage.first_step,
                stage=stage.index,
                seq_len=stage.seq_len,
                global_batch=stage.global_batch,
            )
        line = trainer.train_step()
        every = config.train.eval_every_steps
        due = trainer.step == config.train.steps or (every and trainer.step % every == 0)
        if config.train.eval_sequences and due and (loss := trainer.validate()) is not None:
            line["val_loss"] = loss
        if self._leads:
            confirm_lease(self._run, self._attempt)
            self._run.metrics.append({"attempt": self._attempt, **line, "time": time.time()})
        if self._collapse.begins(line.get("expert_load")):
            self._record("expert_collapse", step=trainer.step, expert_load=line["expert_load"])
        if trainer.skipped_in_a_row:
            self._record("step_skipped", step=trainer.step)
            # A run must not end as a success in the middle of a divergence.
            ending = trainer.step == config.train.steps and trainer.skipped_in_a_row >= min(2, trainer.step)
            if ending or trainer.skipped_in_a_row > config.optim.max_skipped_steps:
                raise K3Error(
                    f"the loss or its gradient was not finite in {trainer.skipped_in_a_row} steps in a row, "
                    f"up to step {trainer.step}. No such step changed the weights. "
                    "Resume with a lower optim.lr, or check the data."
                )

    def _agree(self) -> tuple[bool, bool]:
        """Whether to stop, and whether to save. A signal to any one rank counts; only rank 0 reads files and clocks."""
        stop, save, settings, trainer = self._signalled(), False, self._config.checkpoint, self._trainer
        if self._leads:
            by_steps = settings.every_steps and trainer.step % settings.every_steps == 0
            by_time = settings.every_minutes and time.monotonic() - self._saved_at >= 60 * settings.every_minutes
            # Checkpoints of a run that may be diverging would push out the good ones.
            due = bool(by_steps or by_time) and not trainer.skipped_in_a_row
            stop, save = stop or self._run.requested("stop"), due or self._run.requested("save")
        votes = self._mesh.world.all_max(torch.tensor([int(stop), int(save)], device=self._mesh.device)).tolist()
        return bool(votes[0]), bool(votes[1])
