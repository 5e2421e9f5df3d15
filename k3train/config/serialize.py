"""Converts a config to plain values and YAML, and compares two configs.

`as_written`, `as_yaml` and `as_message` include the private values. `as_dict` and `as_public_yaml` have markers in
their place, and are the only forms that may be stored where others can read.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from k3train.config.deferred import VARIABLE, map_texts
from k3train.config.plugins import PLUGIN_KEYS
from k3train.config.private import SHELL_KEYS, concealed, is_sensitive, lies_under, private_values
from k3train.config.private_file import markers_in
from k3train.config.schema import Config
from k3train.config.secrets import without_credentials


def escape(value: Any) -> Any:
    """Escapes each ``${`` in the strings of `value`, so that loading it does not interpolate them."""
    return map_texts("", value, lambda _, text: re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text))


def as_written(config: Config) -> dict[str, Any]:
    """Returns plain values, private ones included, to show to the user. Variables are not filled in."""
    values = config.model_dump(mode="json")
    if config.mlflow.uri:
        values["mlflow"]["uri"] = without_credentials(config.mlflow.uri)
    return values


def markers_of(config: Config) -> dict[str, str]:
    """Returns the marker of each of the config's private values."""
    values = set(private_values("", as_written(config)))
    known = {value: marker for value, marker in config._markers.items() if value in values}
    return known | markers_in(config.run.dir, values - known.keys())


def as_dict(config: Config) -> dict[str, Any]:
    """Returns plain values that anyone may read."""
    return concealed("", as_written(config), markers_of(config).__getitem__)


def as_message(config: Config) -> dict[str, Any]:
    """Returns `as_dict` with the private values under "private", to send to the job's own processes.

    `loader.from_dict` reads it.
    """
    markers = markers_of(config)
    private = {marker: value for value, marker in markers.items()}
    return concealed("", as_written(config), markers.__getitem__) | {"private": private}


def without_private_values(values: dict[str, Any], run_dir: str) -> dict[str, Any]:
    """Returns a stored config with markers, as `as_dict` gives it. Earlier releases stored the values themselves."""
    return concealed("", values, markers_in(run_dir, private_values("", values)).__getitem__)


def as_yaml(config: Config) -> str:
    """Returns YAML from which `load_config` gives the same config again. It includes the private values."""
    return _dump(as_written(config))


def as_public_yaml(config: Config) -> str:
    """Returns YAML that anyone may read."""
    return _dump(as_dict(config))


def _dump(values: dict[str, Any]) -> str:
    return yaml.safe_dump(map_texts("", values, _escape_for_file), sort_keys=False, allow_unicode=True, width=120)


def _escape_for_file(key: str, text: str) -> str:
    """Escapes a string for a config file. Shell text and the variables of a sensitive setting stay as they are."""
    if lies_under(key, SHELL_KEYS):
        return text
    parts = []
    position = 0
    for variable in VARIABLE.finditer(text) if is_sensitive(key) else ():
        parts += [escape(text[position : variable.start()]), variable[0]]
        position = variable.end()
    return "".join(parts) + escape(text[position:])


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested values by dotted key. A list or a plugin stays one value, since an override replaces it whole."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = prefix + name
        if isinstance(value, dict) and key not in PLUGIN_KEYS:
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = value
    return flat


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, list[Any]]:
    """Returns ``[old, new]`` for each dotted key whose value differs."""
    before = flatten(old)
    after = flatten(new)
    return {key: [before.get(key), after.get(key)] for key in before | after if before.get(key) != after.get(key)}


def changes_since(saved: dict[str, Any], now: dict[str, Any]) -> dict[str, list[Any]]:
    """Returns the `differences` between two results of `as_dict`.

    A key that an earlier release lacked does not count as changed if it now has its default.
    """
    both = (without_private_values(values, now["run"]["dir"]) for values in (saved, now))
    return differences(*(as_dict(Config.model_validate(values)) for values in both))


def text_of(value: Any) -> str:
    """Returns a setting's value as it would be typed. A dataset with nothing but a path is that path."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(text_of, value))}]"
    if isinstance(value, dict):
        given = {key: item for key, item in value.items() if item is not None}
        if given.keys() == {"path"}:
            return text_of(given["path"])
        return "{" + ", ".join(f"{key}: {text_of(item)}" for key, item in given.items()) + "}"
    return value if isinstance(value, str) else json.dumps(value, default=str)


def describe(changes: Mapping[str, Sequence[Any]]) -> str:
    """Returns the changes as one line. It hides private values, which an earlier release may have recorded."""

    def shown(key: str, value: Any) -> str:
        return text_of(concealed(key, value, lambda _: "<private>"))

    return ", ".join(f"{key}: {shown(key, old)} -> {shown(key, new)}" for key, (old, new) in changes.items())
