"""Error messages for wrong settings. Each gives the key, where it was written, and the nearest key that exists."""

from __future__ import annotations

import difflib
import functools
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from k3train.config.plugins import PLUGIN_KEYS
from k3train.config.private import OPTION_KEYS, is_sensitive, lies_under, without_indices
from k3train.config.schema import Config
from k3train.config.secrets import redact
from k3train.config.tracking import TAGS_KEY
from k3train.config.yaml_reader import Setting
from k3train.errors import InputError

_MAX_PROBLEMS = 50


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yields the section classes in a field's type, also those inside a list or a union."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from sections_in(argument)


@functools.cache
def known_keys(section: type[BaseModel] = Config) -> tuple[str, ...]:
    """Returns every dotted key of the schema, with the sections themselves and without list indices."""
    keys = []
    for attribute, field in section.model_fields.items():
        name = field.alias or attribute
        keys.append(name)
        keys += [f"{name}.{key}" for inner in sections_in(field.annotation) for key in known_keys(inner)]
    return tuple(keys)


def _suggestion(key: str) -> str:
    """Returns a sentence that suggests what to write in place of an unknown key."""
    parent, _, leaf = key.rpartition(".")
    if without_indices(parent) in PLUGIN_KEYS:
        if near := difflib.get_close_matches(leaf, ("class", "options"), n=1):
            return f"Did you mean {parent}.{near[0]}?"
        return f"A plugin has only class and options. Did you mean {parent}.options.{leaf}?"

    key = without_indices(key)
    keys = (*known_keys(), "extends")
    section, _, leaf = key.rpartition(".")
    siblings = {known.rpartition(".")[2]: known for known in keys if known.rpartition(".")[0] == section}
    initials = "".join(word[:1] for word in leaf.split("_"))
    # In order: a typo, the right name in another section, the long form of a name (learning_rate), anything similar.
    nearest = (
        [siblings[name] for name in difflib.get_close_matches(leaf, siblings, n=1, cutoff=0.75)]
        or difflib.get_close_matches(key, [known for known in keys if known.endswith(f".{leaf}")], n=1, cutoff=0)
        or [known for name, known in siblings.items() if name == initials]
        or difflib.get_close_matches(key, keys, n=1, cutoff=0.5)
    )
    return f"Did you mean {nearest[0]}?" if nearest else "k3 config tiny prints every key."


def check_known(setting: Setting) -> None:
    """Refuses a setting whose key the schema does not have. Any key is allowed inside a mapping of options or tags."""
    if without_indices(setting.key) not in known_keys() and not lies_under(setting.key, (*OPTION_KEYS, TAGS_KEY)):
        raise InputError(f"{setting.origin}: unknown key {setting.key}. {_suggestion(setting.key)}")


def explain(error: ValidationError, settings: list[Setting]) -> str:
    """Returns one line for each setting that the schema refused. It quotes no value that may be a secret."""
    lines: dict[str, str] = {}
    for problem in error.errors()[:_MAX_PROBLEMS]:
        key = ".".join(str(part) for part in problem["loc"])
        origins = [s.origin for s in settings if f"{key}.".startswith(f"{s.key}.")]
        place = f"{origins[-1]}: " if origins else ""
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
        if problem["type"] == "extra_forbidden":
            line = f"unknown key {key}. {_suggestion(key)}"
        elif problem["type"] == "missing":
            line = f"{key} is missing"
        elif not key or reason.startswith(f"{key}."):
            line = reason
        elif isinstance(problem["input"], str) and not is_sensitive(key):
            line = f"{key}={redact(problem['input'])[:200]!r} {reason}"
        else:
            line = f"{key} {reason}"
        lines.setdefault(key, place + line)
    return "\n".join(lines.values())
