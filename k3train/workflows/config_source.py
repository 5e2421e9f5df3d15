"""Loads the CONFIG argument of the commands that accept a run directory as well as a YAML file or a recipe."""

from __future__ import annotations

from collections.abc import Iterable

from k3train.checkpoint.store.pretrained import load_config, load_run_config, load_to_show
from k3train.config import Config, recipes
from k3train.rundir import RunDir


def names_a_run(name: str) -> bool:
    """Returns whether `name` is a run directory. A recipe of the same name takes precedence."""
    return name not in recipes() and RunDir(name).exists()


def load_config_or_run(name: str, overrides: Iterable[str], *, needs_data: bool = True) -> Config:
    """Loads a recipe, a YAML file or a run's saved config, and applies ``key=value`` overrides."""
    if names_a_run(name):
        return load_run_config(RunDir.open(name), overrides)
    return load_config(name, overrides) if needs_data else load_to_show(name, overrides)
