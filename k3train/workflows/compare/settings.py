"""Finds the settings in which runs differ, and the model size of each."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from k3train.config import Config
from k3train.config.flops import parameters
from k3train.config.private import is_sensitive, private_values
from k3train.config.serialize import as_written, flatten, text_of
from k3train.config.sweep import RUNG_TAG, TOKENS_PER_PARAMETER, TOKENS_PER_PARAMETER_TAG
from k3train.config.units import derived_steps
from k3train.monitoring.format import amount

Settings = dict[str, Any]  # By dotted key.
_OWN_KEYS = ("run.name", "run.dir", "checkpoint.remote", "mlflow.")  # Prefixes of what differs between any two runs.


def differing_settings(configs: Sequence[Config]) -> list[Settings]:
    """Returns each config's values of the settings that differ. One that may be secret is replaced by a number."""
    tables = [_settings(config) for config in configs]
    keys = varying(tables, dict.fromkeys(key for table in tables for key in table))
    differing = [{key: table.get(key) for key in keys} for table in tables]
    for key in keys:
        numbers: dict[str, int] = {}
        for settings in differing:
            value = settings[key]
            if private_values(key, value) or (is_sensitive(key) and isinstance(value, int | float)):
                settings[key] = f"<private {numbers.setdefault(text_of(value), len(numbers) + 1)}>"
    return differing


def _settings(config: Config) -> Settings:
    values = {key: value for key, value in flatten(as_written(config)).items() if not key.startswith(_OWN_KEYS)}
    for key in derived_steps(config):  # What was given in tokens is compared in tokens.
        values.pop(key, None)
    if ratio := config.mlflow.tags.get(TOKENS_PER_PARAMETER_TAG):
        values.pop("train.tokens", None)
        values[TOKENS_PER_PARAMETER] = ratio
    return values


def varying(tables: Sequence[Settings], keys: Iterable[str]) -> list[str]:
    """Returns those of `keys` whose value is not the same in all `tables`."""
    return [key for key in keys if any(table.get(key) != tables[0].get(key) for table in tables)]


def sizes_of(configs: Sequence[Config]) -> list[str]:
    """Names each config's size: by its rung, else its width and depth if those vary, else its active parameters."""
    rungs = [config.mlflow.tags.get(RUNG_TAG, "") for config in configs]
    if all(rungs):
        return rungs
    shapes = [f"{config.model.hidden_size}x{config.model.num_hidden_layers}" for config in configs]
    # AttnRes has a few parameters, which do not make another size.
    active = [parameters(config.model.model_copy(update={"attn_res": True})).active for config in configs]
    return shapes if len(set(shapes)) > 1 or len(set(active)) == 1 else [amount(count) for count in active]
