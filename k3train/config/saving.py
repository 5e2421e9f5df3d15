"""A config as it is stored, shown and compared: plain values, without secrets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from k3train.config.schema import Config
from k3train.config.secrets import redact

# Shell text, in which ${NAME} belongs to the shell.
LITERAL_KEYS = ("slurm.setup", "slurm.options", "slurm.srun_options")


def escape(value: Any) -> Any:
    """Protects text from interpolation."""
    if isinstance(value, dict):
        return {key: escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value


def as_dict(config: Config) -> dict[str, Any]:
    values = config.model_dump(mode="json")
    if config.mlflow.uri:
        values["mlflow"]["uri"] = redact(config.mlflow.uri)
    return values


def as_yaml(config: Config) -> str:
    """Text from which `load_config` gives the same config again."""
    plain = as_dict(config)
    values = escape(plain)
    for key in LITERAL_KEYS:
        section, name = key.split(".")
        values[section][name] = plain[section][name]
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=120)


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, list[Any]]:
    """``[old, new]`` for each dotted key whose value differs."""
    before, after = flatten(old), flatten(new)
    return {key: [before.get(key), after.get(key)] for key in before | after if before.get(key) != after.get(key)}


def changes_since(saved: dict[str, Any], now: dict[str, Any]) -> dict[str, list[Any]]:
    """Between two results of `as_dict`. A key that an earlier release lacked has not changed by getting its default."""
    return differences(*(as_dict(Config.model_validate(values)) for values in (saved, now)))


def describe(changes: Mapping[str, Sequence[Any]]) -> str:
    return ", ".join(f"{key}: {old} -> {new}" for key, (old, new) in changes.items())
