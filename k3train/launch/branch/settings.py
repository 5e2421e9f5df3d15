"""Builds a branch's config: its parent's at that step, less what two runs cannot share, and with the overrides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from k3train.checkpoint.store.base import base_of, find_base
from k3train.checkpoint.store.holds import held_path
from k3train.checkpoint.store.pretrained import is_inside, resolve_runs
from k3train.checkpoint.store.resume_checks import check_continues
from k3train.config import Config
from k3train.config.deferred import texts_in
from k3train.config.loader import with_overrides
from k3train.config.serialize import as_dict, as_written, describe, differences
from k3train.config.yaml_reader import parse_override
from k3train.errors import InputError, some
from k3train.launch.activity import quick_activity
from k3train.launch.branch.point import BranchPoint

# These change no step's result, and the parent's newest are the likeliest to work today.
_CURRENT_SECTIONS = ("checkpoint", "resilience", "slurm", "mlflow", "monitoring", "alerts", "benchmarks", "budget")
_JOB_SIZE = ("nodes", "ranks_per_node", "gpus_per_node")
_OPTIONS_OF_ONE_JOB = ("job-name", "output", "error", "dependency", "begin", "deadline")
_SWEEP_TAG = "sweep"
_IDENTITY_KEYS = ("run.name", "run.dir")


def branch_config(point: BranchPoint, overrides: Sequence[str]) -> tuple[Config, Config]:
    """Returns the branch's config without and with `overrides`. Raises `InputError` if no branch can have it."""
    keys = {setting.key for override in overrides for setting in parse_override(override)}
    if "run.dir" not in keys:
        raise InputError(f"a branch needs a directory of its own: add run.dir={point.config.run.dir}-{point.step}")
    if "model.pretrained" in keys and not base_of(point.state):  # LoRA's base may have moved.
        raise InputError("a branch has its parent's weights, so model.pretrained would never be read. Leave it out.")
    inherited = _inherited(point)
    folders = [str(point.run)] if point.run else []
    named = with_overrides(inherited, overrides, folders, branch_from=point.state).run
    # The overrides are applied again, so that those which refer to ${run.name} get the branch's.
    own = {"dir": named.dir, "name": named.name if "run.name" in keys else Path(named.dir).name}
    inherited = inherited.replace(run=own)
    config = with_overrides(inherited, overrides, folders, branch_from=point.state).replace(run=own)
    config = resolve_runs(config, inherited)
    _check(point, config)
    return inherited, config


def _inherited(point: BranchPoint) -> Config:
    """Returns the settings that a branch takes from its parent."""
    then = point.config
    now = point.run.config() if point.run else then
    config = then.model_copy(update={name: getattr(now, name) for name in _CURRENT_SECTIONS})
    if now.parallel != then.parallel:  # The layout decides how sums are rounded, and the job's size has to fit it.
        config = config.replace(slurm={name: getattr(then.slurm, name) for name in _JOB_SIZE})
    tags = {name: value for name, value in config.mlflow.tags.items() if name.partition(".")[0] != _SWEEP_TAG}
    options = {name: value for name, value in config.slurm.options.items() if name not in _OPTIONS_OF_ONE_JOB}
    # A rollback of a teacher's run may have moved its checkpoint. Only the parent's hold says where to.
    teachers = tuple(each.model_copy(update={"path": held_path(then, each.path)}) for each in then.distill.teachers)
    if base := base_of(point.state):
        with suppress(InputError):  # Validation refuses it, unless an override says where it is.
            if (path := find_base(point.checkpoint, point.state)) != base.path:
                config = config.replace(model={"pretrained": path})
    return config.replace(
        run={"group": now.run.group},
        checkpoint={"remote": None},
        mlflow={"tags": tags, "group": None, "notes": None},
        slurm={"options": options},
        distill={"teachers": teachers},
    )


def _parents_remote(point: BranchPoint) -> str | None:
    return point.run.config().checkpoint.remote if point.run else str(point.root)


def _parents_engines(point: BranchPoint, config: Config) -> list[str]:
    """Returns the branch's servers that its parent names too. Each run would replace the other's weights on them."""
    theirs = point.run.config().rl.engine.urls if point.run and config.rl.tasks else ()
    return [url for url in config.rl.engine.urls if url in theirs]


def _check(point: BranchPoint, config: Config) -> None:
    for key, path in {"run.dir": config.run.dir, "checkpoint.remote": config.checkpoint.remote}.items():
        for parents in filter(None, (str(point.root), _parents_remote(point))):
            if path and is_inside(path, parents):
                raise InputError(
                    f"{key}={path} is {parents} or lies in it, and that is the parent's. Name a folder outside it, "
                    "so that the branch outlives its parent."
                )
    if (shared := _parents_engines(point, config)) and point.run and quick_activity(point.run).is_active:
        raise InputError(
            f"the parent samples on {some(shared, 3)}, and the branch would replace its weights there. Name other "
            "servers in rl.engine.urls, or stop the parent first."
        )
    check_continues(config, point.state, is_branch=True)
    train = config.train
    if train.steps <= point.step:
        length = f"train.steps={train.steps}"
        longer = f"train.steps=N with N above {point.step}"
        if train.tokens:
            length = f"train.tokens={train.tokens}, which end at step {train.steps},"
            longer = "more train.tokens"
        raise InputError(
            f"{length} leaves a branch at step {point.step} nothing to do. Add {longer}, or optim.decay_steps=N for "
            "an anneal, or choose an earlier --step."
        )


def changed_settings(inherited: Config, config: Config) -> str:
    """Returns what the overrides have changed, as one line without private values."""
    return describe(_differences(inherited, config))


def _differences(old: Config, new: Config) -> dict[str, list[Any]]:
    changes = differences(as_dict(old.replace(run={"dir": new.run.dir})), as_dict(new))
    return {key: change for key, change in changes.items() if key not in _IDENTITY_KEYS}


def warn_of_settings(point: BranchPoint, config: Config, warn: Callable[[str], None]) -> None:
    """Warns where the branch's config is probably not what the user expects of it."""
    if _parents_remote(point) and not config.was_typed("checkpoint.remote"):
        warn("the branch uploads nothing, since checkpoint.remote is the parent's. For uploads, give it one of its own")
    if shared := _parents_engines(point, config):
        warn(f"the branch takes the parent's engines, {some(shared, 3)}. Give the parent others before it resumes")
    if point.run:
        now = point.run.config()
        not_taken = _differences(config, now)  # The branch follows a LoRA base that has moved.
        later = {
            key: change
            for key, change in _differences(point.config, now).items()
            if key in not_taken and not (key.startswith(("run.group", *_CURRENT_SECTIONS)) or config.was_typed(key))
        }
        if later:
            warn(f"the parent changed settings after step {point.step + 1}, and the branch does not: {describe(later)}")
    settings = texts_in("", as_written(config))
    if not config.lora:
        settings.pop("model.pretrained", None)  # A run with a checkpoint never reads it.
    inside = [key for key, text in settings.items() if f"{text}/".startswith(f"{point.root}/")]
    if inside:
        warn(f"{some(inside)}: the path is in the parent's directory, so the branch still needs that")
    for sink in config.monitoring.sinks if not config.was_typed("monitoring.sinks") else ():
        if str(sink.options.get("textfile")).startswith("/"):
            warn("the parent's Prometheus sink writes the same textfile. Give monitoring.sinks another")
