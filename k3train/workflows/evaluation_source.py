"""Opens a run, a checkpoint or a Hugging Face folder for an evaluation, and runs a task on its ranks.

It only reads a run directory, and does not take the lease by which a training job locks one.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from k3train.api import fit_to_environment
from k3train.checkpoint.store.base import base_of, find_base
from k3train.checkpoint.store.catalog import choose
from k3train.checkpoint.store.resume_checks import check_continues
from k3train.checkpoint.store.tiers import Checkpoint
from k3train.config import Config, load_config
from k3train.config.loader import from_dict, with_overrides
from k3train.config.parallel_checks import check_layout
from k3train.config.phases import phase_at
from k3train.config.serialize import escape
from k3train.launch.common.messages import Task
from k3train.launch.job_environment import JobEnvironment
from k3train.launch.run_task import run_once
from k3train.launch.supervisor.local_launcher import follow
from k3train.monitoring.progress import ProgressDisplay
from k3train.rundir.events import Answered, Evaluating, Progressed
from k3train.storage import locate


@dataclass(frozen=True)
class OpenedSource:
    """The model that is evaluated. A Hugging Face folder has no `checkpoint` and no `state`."""

    source: str  # As the user named it.
    config: Config  # For one process, on whatever device is here.
    checkpoint: Checkpoint | None = None
    state: dict[str, Any] | None = None

    @property
    def folder(self) -> str | None:
        return str(self.checkpoint.folder) if self.checkpoint else None

    @property
    def step(self) -> int | None:
        return self.checkpoint.step if self.checkpoint else None

    def with_overrides(self, overrides: Sequence[str]) -> Config:
        """Returns the config with the user's overrides. It refuses those that the checkpoint does not fit."""
        trained_on = self.config.rl.tasks
        config = with_overrides(self.config, overrides, [self.source])
        if self.state and (trained_on or not config.rl.tasks):
            check_continues(config.replace(rl={"tasks": trained_on}), self.state)
        if self.checkpoint and self.state and base_of(self.state):
            find_base(self.checkpoint, self.state, config.model.pretrained)
        return config


def open_source(source: str, step: int | None) -> OpenedSource:
    """Finds the checkpoint of `step`, or the newest, in a run. `source` may also be a checkpoint or an export."""
    if (locate(source) / "config.json").is_file():
        # A Hugging Face folder has no run config. The recipe supplies defaults, and the folder the model's sizes.
        settings = [f"model.pretrained={json.dumps(escape(source))}", "data.seq_len=2048", "train.device=auto"]
        return OpenedSource(source, load_config("tiny", settings))
    checkpoint = choose(source, step)
    state = checkpoint.state()
    return OpenedSource(source, _single_process_config(from_dict(state["config"]), checkpoint.step), checkpoint, state)


def _single_process_config(config: Config, step: int) -> Config:
    """Returns the run's config as it was at `step`, for one process on whatever device is here."""
    phase = phase_at(config, step)
    config = config.replace(train={"lora": config.lora or config.train.lora})  # The stages may decide `packed_base`.
    config = config.model_copy(update={"stages": (), "parallel": type(config.parallel)()})
    device = "auto" if config.train.device == "cuda" else config.train.device
    return config.replace(
        data={"sources": phase.sources, "seq_len": phase.seq_len},
        train={"micro_batch": phase.micro_batch, "device": device},
        rl={"engine": type(config.rl.engine)()},  # The run may be using its engines.
    )


def fit_layout(config: Config) -> tuple[Config, JobEnvironment]:
    """Fits the config to the tasks of torchrun or srun, if any, and checks its parallel layout."""
    config, job_env = fit_to_environment(config)
    no_ramp = dict.fromkeys(("batch_ramp_start", "batch_ramp_increment", "batch_ramp_steps", "batch_ramp_tokens"))
    config = config.replace(train={"global_batch": config.train.micro_batch * (config.parallel.dp or 1), **no_ramp})
    check_layout(config)
    return config, job_env


def run_on_ranks(
    config: Config,
    job_env: JobEnvironment,
    task: Task,
    on_answers: Callable[[Answered | Progressed], None] = lambda _: None,
) -> dict[str, Any] | None:
    """Runs `task` on new ranks, shows their progress, and returns rank 0's result.

    Under torchrun or srun, the other tasks only run their ranks under the first task's supervisor, and get None.
    """
    if not job_env.leads:
        follow(job_env, Path.cwd(), config.parallel.timeout_seconds)
        return None
    display = ProgressDisplay()

    def on_event(event: Answered | Progressed | Evaluating) -> None:
        if isinstance(event, Evaluating):
            display.update(event.done, event.total, event.unit)
            return
        on_answers(event)
        if isinstance(event, Progressed):
            display.update(event.done, event.problems, "problems")

    with display:
        return run_once(config.replace(resilience={"preflight": False}), job_env, task, on_event)
