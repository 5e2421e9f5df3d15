"""Gives each run of a sweep its config and its directory, and finds those that the sweep's folder already holds."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from k3train.checkpoint.store.pretrained import load_config
from k3train.config import Config
from k3train.config.flops import parameters
from k3train.config.serialize import as_written, describe, differences, escape, flatten
from k3train.config.sweep import TOKENS_PER_PARAMETER, TOKENS_PER_PARAMETER_TAG, Sweep
from k3train.config.yaml_reader import Setting
from k3train.errors import InputError, errors_prefixed
from k3train.launch.activity import ACTIVE
from k3train.oncall.list_runs import list_runs
from k3train.rundir import RunDir
from k3train.rundir.experiment import is_operational

NEW = "new"
_LENGTH_KEYS = ("train.steps", "train.tokens", TOKENS_PER_PARAMETER)
_ORIGIN = "k3 sweep"


@dataclass(frozen=True)
class Member:
    """One run of a sweep. Its `state` is that of ``k3 status``, or `NEW`."""

    config: Config
    state: str

    @property
    def run(self) -> RunDir:
        return RunDir(self.config.run.dir)

    @property
    def name(self) -> str:
        return self.run.path.name

    @property
    def needs_start(self) -> bool:
        return self.state not in (*ACTIVE, "finished")


def folder_of(sweep: Sweep) -> Path:
    """Returns the folder that holds the sweep's runs."""
    return RunDir(sweep.folder or f"runs/{sweep.name}").path


def errors_naming(name: str) -> AbstractContextManager[None]:
    """Puts a run's name before the message of any `InputError` from the block."""
    return errors_prefixed(f"run {name}")


def members_of(sweep: Sweep) -> list[Member]:
    """Returns the sweep's runs. It changes nothing.

    A run that the folder holds is known by its settings, and keeps its name whatever the grid now calls it. Raises
    `InputError` if a new run's name is that of another experiment.
    """
    folder = folder_of(sweep)
    held = _held_runs(folder)
    wanted = []
    for name, settings in sweep.runs():
        with errors_naming(name):
            wanted.append((name, settings, _load(sweep, folder / name, settings)))
    # A rung's layout may be corrected later, unless the layout is all that tells the rungs apart.
    varied = sweep.grid_keys
    if len({repr(_identity(config, varied)) for _, _, config in wanted}) < len(wanted):
        varied = sweep.varied_keys
    held_settings = {name: _identity(member.config, varied) for name, member in held.items()}
    members = []
    seen: dict[str, dict[str, Any]] = {}
    for name, settings, config in wanted:
        identity = _identity(config, varied)
        if twin := next((other for other in seen if seen[other] == identity), None):
            raise InputError(f"the runs {twin} and {name} would have the same settings. Leave one of them out.")
        seen[name] = identity
        found = next((other for other in (name, *held) if held_settings.get(other) == identity), None)
        if found is None and name in held:
            raise InputError(
                f"{folder / name} holds another experiment: {describe(differences(held_settings[name], identity))}. "
                "Give the changed sweep another --dir, or move that run away."
            )
        if found not in (None, name):
            config = _load(sweep, folder / str(found), settings)
        members.append(Member(config, held[found].state if found else NEW))
    return members


def _held_runs(folder: Path) -> dict[str, Member]:
    """Returns the folder's runs by name. One that has made no step and waits for none holds no experiment yet."""
    if RunDir(folder).exists():
        raise InputError(f"{folder} is a run. A sweep needs a folder to hold its runs: give another --dir.")
    held = {}
    for status in list_runs(str(folder), 1) if folder.exists() else ():
        run = RunDir(status["dir"])
        if status["state"] == "unreadable":
            raise InputError(f"{run} cannot be read, so it may be a run of this sweep: {status['reason']}")
        if status["step"] or status["state"] in ACTIVE:
            held[run.path.name] = Member(run.config(), status["state"])
    return held


def _identity(config: Config, varied: set[str]) -> dict[str, Any]:
    """Returns the settings that tell a sweep's runs apart: what is learnt, for how long, and what is `varied`."""
    # A list is one value, so a key within it stands for all of it.
    wholes = {re.sub(r"\.\d+(\..*)?$", "", key) for key in varied}
    return {
        key: value
        for key, value in flatten(as_written(config)).items()
        if not is_operational(key) or key == "train.steps" or (key in wholes and not key.startswith("mlflow."))
    }


def _load(sweep: Sweep, run_dir: Path, settings: Sequence[Setting]) -> Config:
    """Loads one run's config. Of its lengths, in steps, tokens or tokens for each parameter, the last one counts."""
    lengths = [setting for setting in settings if setting.key in _LENGTH_KEYS][-1:]
    run_name = f"{sweep.name}-{run_dir.name}"
    given = [
        *(setting for setting in settings if setting.key not in _LENGTH_KEYS),
        *(setting for setting in lengths if setting.key != TOKENS_PER_PARAMETER),
        Setting("run.dir", escape(str(run_dir)), _ORIGIN),
        Setting("run.name", escape(run_name), _ORIGIN),
    ]
    config = load_config(sweep.config, given)
    derived = {} if config.mlflow.group else {"mlflow.group": sweep.name}
    remote = config.checkpoint.remote
    if remote and run_name not in remote:
        derived["checkpoint.remote"] = f"{remote.rstrip('/')}/{run_name}"
    if lengths and lengths[0].key == TOKENS_PER_PARAMETER:
        ratio = _positive_number(lengths[0])
        derived["train.tokens"] = str(math.ceil(ratio * parameters(config.model).active))
        derived[f"mlflow.tags.{TOKENS_PER_PARAMETER_TAG}"] = f"{ratio:g}"
    return load_config(sweep.config, [*given, *(Setting(key, escape(text), _ORIGIN) for key, text in derived.items())])


def _positive_number(setting: Setting) -> float:
    try:
        number = float(setting.value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < 1e9:
        raise InputError(f"{setting.origin}: {setting.key}={setting.value} must be a number above 0, such as 20")
    return number
