"""What is left to do of a chain, and all that can be refused before its first stage starts."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from k3train.api import place
from k3train.checkpoint.store.pretrained import lies_in, load_config, sizes_of
from k3train.checkpoint.store.tiers import UNFINISHED_EXPORT, Tier, newest_step
from k3train.config import Config, ModelConfig, loader
from k3train.config.chain import ChainStep, ExportStep, TrainStep
from k3train.config.parallel_checks import check_layout
from k3train.config.serialize import as_written, describe, differences
from k3train.data.sources import check_sources
from k3train.errors import InputError
from k3train.launch.slurm.submit import as_job
from k3train.launch.supervisor.sidecars import check_observers
from k3train.posttrain.environments.pool import inspect_tasks
from k3train.rundir import RunDir
from k3train.rundir.anomalies import open_anomalies
from k3train.rundir.events import Ready, Signalled
from k3train.rundir.lease import latest_attempt
from k3train.storage import locate

# The sections that decide what a stage learns.
_LEARNING = ("model", "data", "stages", "train", "optim", "rl", "judge", "distill", "draft")


def config_of(stage: TrainStep) -> Config:
    """Once the stages that it needs have finished."""
    with about(stage):
        return load_config(stage.config, stage.settings)


@contextmanager
def about(stage: ChainStep) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"stage {stage.name}: {error}") from None


def foresee(stages: Sequence[ChainStep]) -> dict[str, Config]:
    """The config of each stage that trains. One that starts from another has the sizes which that will have."""
    configs = dict[str, Config]()
    models = dict[str, ModelConfig]()

    def sizes(path: str, run_dir: str) -> ModelConfig:
        made = (model for folder, model in models.items() if lies_in(str(locate(path)), folder))
        return next(made, None) or sizes_of(path, run_dir)

    for stage in stages:
        with about(stage):
            if isinstance(stage, TrainStep):
                config = configs[stage.name] = loader.load_config(stage.config, stage.settings, sizes)
                models[str(stage.folder)] = config.model
                remotes = [other.checkpoint.remote for other in configs.values()]
                if config.checkpoint.remote and remotes.count(config.checkpoint.remote) > 1:
                    raise InputError(
                        f"checkpoint.remote={config.checkpoint.remote} is an earlier stage's too. End it in "
                        "/${run.name}, so that each has a folder of its own."
                    )
            elif isinstance(stage, ExportStep) and (model := models.get(str(locate(stage.source)))):
                if stage.format == "mxfp4" and model.unpackable:
                    raise InputError(f"format=mxfp4 does not fit {model.unpackable}")
                models[str(stage.folder)] = model.without_mtp
    return configs


def check_ahead(stages: Sequence[ChainStep], configs: dict[str, Config], *, slurm: bool) -> None:
    """The layouts, datasets and tasks. What needs an earlier stage's files is checked when a stage starts."""
    for stage in stages:
        if config := configs.get(stage.name):
            with about(stage):
                check_layout((as_job(config) if slurm else place(config))[0])
                check_observers(config)
                if any(task.judge_weight for task in config.rl.tasks):
                    config.judge.resolved()
                if config.rl.tasks:
                    inspect_tasks(config.rl.tasks, config.rl.call_timeout_seconds)
                else:
                    check_sources(config)


def remaining(stages: Sequence[ChainStep], configs: dict[str, Config], warn: Callable[[str], None]) -> list[ChainStep]:
    """Those that have not finished. None may have learned from weights that an earlier one no longer ends with."""
    left = dict[str, ChainStep]()
    stale = dict[str, str]()
    by_name = {stage.name: stage for stage in stages}
    for stage in stages:
        if (began := _began(stage)) is not None:
            for name in stage.needs:
                if name in left or name in stale or _ended(by_name[name]) > began:
                    stale[stage.name] = name
        config = configs.get(stage.name)
        if not _has_finished(stage, config):
            left[stage.name] = stage
        elif isinstance(stage, TrainStep) and stage.name not in stale and (changes := _changes(stage)):
            warn(f"warning: {stage.folder} finished with other settings. Move it away to train it again: {changes}")
    if stale:
        later, earlier = next(iter(stale.items()))
        raise InputError(
            f"stage {later} was made from stage {earlier}, which has changed since or is about to. Choose another "
            f"--dir, or move these away so that they are made again: {' '.join(str(by_name[n].folder) for n in stale)}"
        )
    return list(left.values())


def was_signalled(stage: TrainStep) -> bool:
    """A run finishes in spite of a signal in its last step, and the chain must not go on then."""
    run = RunDir(stage.folder.path)
    attempt = latest_attempt(run)
    return attempt is not None and any(event.attempt == attempt.number for event in run.events_of(Signalled))


def _has_finished(stage: ChainStep, config: Config | None) -> bool:
    if config is None:
        return _began(stage) is not None
    run = RunDir(stage.folder.path)
    return (Tier.shared(run).newest_step() or 0) >= config.train.steps and not open_anomalies(run)


def _began(stage: ChainStep) -> float | None:
    """When it read the earlier stages, if it has anything to keep."""
    if isinstance(stage, ExportStep):
        whole = (file := stage.folder / "config.json").is_file() and not (stage.folder / UNFINISHED_EXPORT).is_file()
        return os.path.getmtime(file.path) if whole else None
    if newest_step(run := RunDir(stage.folder.path)) is None:
        return None
    starts = (ready.time for ready in run.events_of(Ready) if ready.step == 0)
    return next(starts, float("inf"))


def _ended(stage: ChainStep) -> float:
    if isinstance(stage, ExportStep):
        return _began(stage) or 0.0
    return Tier.shared(RunDir(stage.folder.path)).committed()[-1].summary()["time"] or 0.0


def _changes(stage: TrainStep) -> str:
    before, now = (as_written(config) for config in (RunDir(stage.folder.path).config(), config_of(stage)))
    changes = differences(*({key: values.get(key) for key in _LEARNING} for values in (before, now)))
    changes.pop("train.device", None)  # A submission settles it.
    return describe(changes)
