"""Checks a chain before its first step starts, and finds the steps that are still to do.

A step here is one whole training run or export of ``k3 chain``. Chain files and messages call it a stage.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from k3train.api import fit_to_environment
from k3train.checkpoint.store.pretrained import is_inside, load_config, sizes_of
from k3train.checkpoint.store.tiers import UNFINISHED_EXPORT, Tier, newest_step
from k3train.config import Config, ModelConfig, loader
from k3train.config.chain import ChainStep, ExportStep, TrainStep
from k3train.config.hf_config import check_exportable
from k3train.config.parallel_checks import check_layout
from k3train.config.serialize import as_written, describe, differences
from k3train.data.sources import check_sources
from k3train.errors import InputError, errors_prefixed
from k3train.launch.slurm.submit import as_job
from k3train.launch.supervisor.sidecars import check_mlflow_and_webhook
from k3train.posttrain.environments.pool import inspect_tasks
from k3train.rundir import RunDir
from k3train.rundir.anomalies import open_anomalies
from k3train.rundir.events import Ready
from k3train.storage import locate

# The config sections that decide what a step learns.
_LEARNING_SECTIONS = ("model", "data", "stages", "train", "optim", "rl", "judge", "distill", "draft")


def load_step_config(step: TrainStep) -> Config:
    """Loads a step's config. The steps that it starts from must have finished, since their model sizes are read."""
    with errors_naming(step):
        return load_config(step.config, step.settings)


def errors_naming(step: ChainStep) -> AbstractContextManager[None]:
    """Puts the step's name before the message of any `InputError` from the block."""
    return errors_prefixed(f"stage {step.name}")


def predict_configs(steps: Sequence[ChainStep]) -> dict[str, Config]:
    """Returns the config of each training step by its name, without needing any step to have run.

    A step that starts from an earlier one gets the model sizes that the earlier one will have.
    """
    configs: dict[str, Config] = {}
    models: dict[str, ModelConfig] = {}  # By the folder in which a step will put the model.

    def model_sizes(path: str, run_dir: str) -> ModelConfig:
        predicted = (model for folder, model in models.items() if is_inside(str(locate(path)), folder))
        return next(predicted, None) or sizes_of(path, run_dir)

    for step in steps:
        with errors_naming(step):
            if isinstance(step, TrainStep):
                config = loader.load_config(step.config, step.settings, model_sizes)
                remote = config.checkpoint.remote
                if remote and any(earlier.checkpoint.remote == remote for earlier in configs.values()):
                    raise InputError(
                        f"checkpoint.remote={remote} is an earlier stage's too. End it in "
                        "/${run.name}, so that each has a folder of its own."
                    )
                configs[step.name] = config
                models[str(step.folder)] = config.model
            elif isinstance(step, ExportStep):
                model = models.get(str(locate(step.source)))
                if model is None:
                    continue
                check_exportable(model)
                if step.format == "mxfp4" and model.width_unfit_for_mxfp4:
                    raise InputError(f"format=mxfp4 does not fit {model.width_unfit_for_mxfp4}")
                models[str(step.folder)] = model.without_mtp
    return configs


def check_steps(steps: Sequence[ChainStep], configs: dict[str, Config], *, slurm: bool) -> None:
    """Checks each step's layout, datasets and tasks. What needs an earlier step's files is checked when it starts."""
    for step in steps:
        if config := configs.get(step.name):
            with errors_naming(step):
                fitted = as_job(config)[0] if slurm else fit_to_environment(config)[0]
                check_layout(fitted)
                check_mlflow_and_webhook(config)
                if any(task.judge_weight for task in config.rl.tasks):
                    config.judge.resolved()  # Raises if the judge's settings name a variable that is not set.
                if config.rl.tasks:
                    inspect_tasks(config.rl.tasks, config.rl.call_timeout_seconds)
                else:
                    check_sources(config)


def unfinished_steps(
    steps: Sequence[ChainStep], configs: dict[str, Config], warn: Callable[[str], None]
) -> list[ChainStep]:
    """Returns the steps that have not finished.

    Raises `InputError` if a step is stale: it was made from an earlier step that has changed since, or is about to.
    """
    unfinished: dict[str, ChainStep] = {}
    stale: dict[str, str] = {}  # For each stale step, the earlier step that makes it so.
    by_name = {step.name: step for step in steps}
    for step in steps:
        started = _start_time(step)
        if started is not None:
            for name in step.needs:
                if name in unfinished or name in stale or _end_time(by_name[name]) > started:
                    stale[step.name] = name
        if not _has_finished(step, configs.get(step.name)):
            unfinished[step.name] = step
        elif isinstance(step, TrainStep) and step.name not in stale:
            changes = _changed_settings(step)
            if changes:
                warn(f"{step.folder} finished with other settings. Move it away to train it again: {changes}")
    if stale:
        later, earlier = next(iter(stale.items()))
        folders = " ".join(str(by_name[name].folder) for name in stale)
        raise InputError(
            f"stage {later} was made from stage {earlier}, which has changed since or is about to. Choose another "
            f"--dir, or move these away so that they are made again: {folders}"
        )
    return list(unfinished.values())


def _has_finished(step: ChainStep, config: Config | None) -> bool:
    if config is None:  # An export has a start time only once it is complete.
        return _start_time(step) is not None
    run = RunDir(step.folder.path)
    return (Tier.shared(run).newest_step() or 0) >= config.train.steps and not open_anomalies(run)


def _start_time(step: ChainStep) -> float | None:
    """Returns when a step read the earlier steps' weights, or None if it has no checkpoint or complete export yet."""
    if isinstance(step, ExportStep):
        file = step.folder / "config.json"
        is_complete = file.is_file() and not (step.folder / UNFINISHED_EXPORT).is_file()
        return os.path.getmtime(file.path) if is_complete else None
    run = RunDir(step.folder.path)
    if newest_step(run) is None:
        return None
    starts = (ready.time for ready in run.events_of(Ready) if ready.step == 0)
    # If the log does not show the start, infinity keeps the step from looking older than the steps before it.
    return next(starts, float("inf"))


def _end_time(step: ChainStep) -> float:
    """Returns when a finished step wrote its last weights."""
    if isinstance(step, ExportStep):
        return _start_time(step) or 0.0
    return Tier.shared(RunDir(step.folder.path)).committed()[-1].summary()["time"] or 0.0


def _changed_settings(step: TrainStep) -> str:
    """Describes how a step's settings differ from those with which it was trained. Empty if they do not."""

    def learning_settings(config: Config) -> dict[str, Any]:
        values = as_written(config)
        return {section: values.get(section) for section in _LEARNING_SECTIONS}

    before = learning_settings(RunDir(step.folder.path).config())
    changes = differences(before, learning_settings(load_step_config(step)))
    changes.pop("train.device", None)  # Submitting a job sets it, so a difference is not the user's.
    return describe(changes)
