"""Words for a wrong setting: its key, its place, and the nearest thing that is right."""

from __future__ import annotations

import difflib
import functools
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from k3train.config.private import is_sensitive, without_indices
from k3train.config.schema import Config
from k3train.config.secrets import redact
from k3train.config.yaml_reader import Setting
from k3train.errors import InputError

_OPEN_SECTION = ("slurm.options.", "slurm.srun_options.", "rl.tasks.options.", "judge.options.")
_MOST_FAULTS = 50


def _sections(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _sections(argument)


@functools.cache
def known_keys(section: type[BaseModel] = Config) -> tuple[str, ...]:
    """Every dotted key of the schema, sections included and list indices left out."""
    keys = []
    for name, field in section.model_fields.items():
        keys.append(name)
        keys += [f"{name}.{key}" for inner in _sections(field.annotation) for key in known_keys(inner)]
    return tuple(keys)


def _unknown(key: str) -> str:
    key = without_indices(key)
    keys = (*known_keys(), "extends")
    section, _, leaf = key.rpartition(".")
    siblings = {known.rpartition(".")[2]: known for known in keys if known.rpartition(".")[0] == section}
    nearest = (
        [siblings[name] for name in difflib.get_close_matches(leaf, siblings, n=1, cutoff=0.75)]
        or difflib.get_close_matches(key, [known for known in keys if known.endswith(f".{leaf}")], n=1, cutoff=0)
        or [known for name, known in siblings.items() if name == "".join(word[:1] for word in leaf.split("_"))]
        or difflib.get_close_matches(key, keys, n=1, cutoff=0.5)
    )
    return f"Did you mean {nearest[0]}?" if nearest else "k3 config tiny prints every key."


def check_known(setting: Setting) -> None:
    key = without_indices(setting.key)
    if key not in known_keys() and not (key.startswith(_OPEN_SECTION) or setting.key.startswith(_OPEN_SECTION)):
        raise InputError(f"{setting.origin}: unknown key {setting.key}. {_unknown(setting.key)}")


def explain(error: ValidationError, settings: list[Setting]) -> str:
    """One line for each setting that the schema refused."""
    lines: dict[str, str] = {}
    for fault in error.errors()[:_MOST_FAULTS]:
        key = ".".join(str(part) for part in fault["loc"])
        origins = [s.origin for s in settings if f"{key}.".startswith(f"{s.key}.")]
        place = f"{origins[-1]}: " if origins else ""
        reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "should")
        if fault["type"] == "extra_forbidden":
            line = f"unknown key {key}. {_unknown(key)}"
        elif fault["type"] == "missing":
            line = f"{key} is missing"
        elif not key or reason.startswith(f"{key}."):
            line = reason
        elif isinstance(fault["input"], str) and not is_sensitive(key):
            line = f"{key}={redact(fault['input'])[:200]!r} {reason}"
        else:
            line = f"{key} {reason}"
        lines.setdefault(key, place + line)
    return "\n".join(lines.values())
