"""Reads a sweep from the arguments of ``k3 sweep``: a config, and the axes along which its runs differ.

A sweep has one run for each combination of a value from every axis. A ladder is an axis whose values, the *rungs*, have
names and any number of settings.
"""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from k3train.config import Config, recipes
from k3train.config.chain import config_beside
from k3train.config.errors import check_known
from k3train.config.private import SHELL_KEYS, is_sensitive, lies_under
from k3train.config.yaml_reader import Setting, parse_override, read_file
from k3train.errors import InputError
from k3train.storage import locate

TOKENS_PER_PARAMETER = "tokens_per_parameter"
# The ``mlflow.tags`` that say what a run's other settings do not.
RUNG_TAG = "sweep.rung"
TOKENS_PER_PARAMETER_TAG = f"sweep.{TOKENS_PER_PARAMETER}"
MOST_RUNS = 1000
_LADDER = "ladder"
_SEED = "run.seed"
_FILE_SECTIONS = ("grid", _LADDER, "seeds", TOKENS_PER_PARAMETER)
_KEYS_OF_THE_SWEEP = ("run.dir", "run.name")
# A comma in one of these belongs to the value, as in slurm.partition=a,b.
_TEXT_KEYS = (*SHELL_KEYS, "slurm.partition", "mlflow", "alerts.webhook", "judge.instructions", *_KEYS_OF_THE_SWEEP)
_LONGEST_LABEL = 32


@dataclass(frozen=True)
class Choice:
    """One value of an axis: its part of a run's name, and the settings that it stands for."""

    label: str
    settings: tuple[Setting, ...]


@dataclass
class Sweep:
    """A recipe or config file, the `settings` of all runs, and the `axes` by their keys.

    A run gets `settings`, then those of its choices, and last the `overrides` from the command line.
    """

    config: str
    name: str
    folder: str | None = None
    settings: list[Setting] = field(default_factory=list)
    axes: dict[str, list[Choice]] = field(default_factory=dict)
    overrides: list[Setting] = field(default_factory=list)

    @property
    def varied_keys(self) -> set[str]:
        """The keys that an axis sets."""
        return {setting.key for axis in self.axes.values() for choice in axis for setting in choice.settings}

    @property
    def grid_keys(self) -> set[str]:
        """The keys that an axis other than the ladder sets."""
        return replace(self, axes={key: axis for key, axis in self.axes.items() if key != _LADDER}).varied_keys

    def runs(self) -> Iterator[tuple[str, list[Setting]]]:
        """Yields each run's name and settings. All runs of one seed come before those of the next."""
        keys = sorted(self.axes, key=lambda key: (key == _SEED, key != _LADDER))
        combinations = list(itertools.product(*(self.axes[key] for key in keys)))
        if _SEED in keys:
            combinations.sort(key=lambda choices: self.axes[_SEED].index(choices[-1]))
        leaves = [key.rpartition(".")[2] for key in keys]
        prefixes = [
            "" if key == _LADDER else f"{_slug(leaf if leaves.count(leaf) == 1 else key)}-"
            for key, leaf in zip(keys, leaves, strict=True)
        ]
        # An override of a whole list or plugin comes before an axis that sets a part of it.
        varied = self.varied_keys
        wholes = [each for each in self.overrides if any(key.startswith(f"{each.key}.") for key in varied)]
        others = [each for each in self.overrides if each not in wholes]
        for choices in combinations:
            name = "_".join(prefix + choice.label for prefix, choice in zip(prefixes, choices, strict=True))
            own = [setting for choice in choices for setting in choice.settings]
            yield name, [*self.settings, *wholes, *own, *others]


def read_sweep(source: str, words: Sequence[str], seeds: int | None = None, folder: str | None = None) -> Sweep:
    """Returns the sweep of a sweep's file, a config file or a recipe, with the ``key=a,b`` and ``key=value`` words."""
    sweep = _read_source(source)
    for word in words:
        _add_word(sweep, word)
    if seeds is not None:
        if any(word.partition("=")[0].strip() == _SEED for word in words):
            raise InputError("--seeds and run.seed both give the seeds. Leave one out.")
        sweep.axes[_SEED] = _seeds(Setting("seeds", str(seeds), "the command line"))
    _take_name_and_folder(sweep, folder)
    _check_axes(sweep)
    return sweep


def _read_source(source: str) -> Sweep:
    file = locate(source)
    settings = read_file(file, source) if source not in recipes() and file.is_file() else []
    if not any(setting.key.partition(".")[0] in _FILE_SECTIONS for setting in settings):
        if "=" in source and not file.is_file():
            raise InputError("a recipe or a file comes first, as in: k3 sweep tiny optim.lr=1e-3,3e-3")
        return Sweep(source, f"{Path(source).stem}-sweep")
    base = next((setting for setting in settings if setting.key == "extends"), None)
    if base is None or not isinstance(base.value, str):
        raise InputError(f"{source} needs 'extends: RECIPE_OR_FILE', the config from which its runs begin")
    sweep = Sweep(config_beside(base, file), Path(source).stem)
    rungs: dict[str, list[Setting]] = {}
    for setting in settings:
        section, _, key = setting.key.partition(".")
        if section == "grid":
            if not key or not isinstance(setting.value, list) or not setting.value:
                raise InputError(
                    f"{setting.origin}: grid gives each key a list of values, as in optim.lr: [1e-3, 3e-3]"
                )
            sweep.axes[key] = _axis_in_file(replace(setting, key=key))
        elif section == _LADDER:
            name, own = _rung_setting(replace(setting, key=key))
            rungs.setdefault(name, []).append(own)
        elif setting.key == "seeds":
            sweep.axes[_SEED] = _seeds(setting)
        elif setting.key == TOKENS_PER_PARAMETER and isinstance(setting.value, list):
            sweep.axes[setting.key] = _axis_in_file(setting)
        elif setting is not base:
            sweep.settings.append(setting)
    if rungs:
        sweep.axes[_LADDER] = [
            Choice(name, (*own, Setting(f"mlflow.tags.{RUNG_TAG}", name, own[0].origin))) for name, own in rungs.items()
        ]
    return sweep


def _rung_setting(setting: Setting) -> tuple[str, Setting]:
    """Splits ``NAME.KEY`` into a rung's name, which may have dots as in 1.5b, and its setting."""
    parts = setting.key.split(".")
    sections = (*Config.model_fields, TOKENS_PER_PARAMETER)
    start = next((index for index in range(1, len(parts)) if parts[index] in sections), len(parts))
    name = ".".join(parts[:start])
    key = ".".join(parts[start:])
    if not key:
        raise InputError(
            f"{setting.origin}: ladder has a line for each size, with its name and its settings by their full keys, as "
            "in 2b: {model.preset: k3-2b}"
        )
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(f"{setting.origin}: {name!r} names a folder, so it may have letters, digits, _, . and -")
    return name, replace(setting, key=key)


def _add_word(sweep: Sweep, word: str) -> None:
    key, equals, text = (part.strip() for part in word.partition("="))
    values = [text] if lies_under(key, _TEXT_KEYS) else _split_values(text)
    if equals and (len(values) > 1 or key in sweep.axes):  # One value narrows a file's axis, and keeps the names.
        if len(values) > 1 and not all(values):
            raise InputError(f"{key} has an empty value. Write the values with no spaces, as in optim.lr=1e-3,3e-3")
        sweep.axes[key] = _axis(key, values, "the command line")
    else:
        sweep.overrides += parse_override(word)


def _split_values(text: str) -> list[str]:
    """Splits a text at the commas that are outside brackets, braces and quotes."""
    values = [""]
    depth = 0
    for piece in re.findall(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", text, re.DOTALL):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def _axis_in_file(setting: Setting) -> list[Choice]:
    return _axis(setting.key, [json.dumps(value, ensure_ascii=False) for value in setting.value], setting.origin)


def _axis(key: str, texts: Sequence[str], origin: str) -> list[Choice]:
    """Returns a choice for each value. Values that may be secret, or whose labels would be alike, are numbered."""
    values = [tuple(replace(each, origin=origin) for each in parse_override(f"{key}={text}")) for text in texts]
    labels = [_label([setting.value for setting in settings]) for settings in values]
    is_private = any(is_sensitive(setting.key) for settings in values for setting in settings)
    if is_private or len(set(labels)) < len(labels) or not all(labels):
        labels = [str(number) for number in range(1, len(labels) + 1)]
    return [Choice(label, settings) for label, settings in zip(labels, values, strict=True)]


def _label(value: Any) -> str:
    """Returns a value as a short part of a folder's name. A path gives its last part."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return ("-".join(map(_label, items)) or "none")[:_LONGEST_LABEL]
    return "null" if value is None else _slug(value.rstrip("/").rpartition("/")[2])


def _slug(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text)[:_LONGEST_LABEL]


def _seeds(setting: Setting) -> list[Choice]:
    if isinstance(setting.value, list) and setting.value:
        return _axis_in_file(replace(setting, key=_SEED))
    if not re.fullmatch("[1-9][0-9]{0,2}", str(setting.value)):
        raise InputError(f"{setting.origin}: seeds takes a number of seeds from 1 to 999, or a list of seeds")
    return _axis(_SEED, [str(seed) for seed in range(int(setting.value))], setting.origin)


def _take_name_and_folder(sweep: Sweep, folder: str | None) -> None:
    """Takes ``run.name`` and ``run.dir`` from the settings, since they are those of the whole sweep."""
    given: dict[str, str] = {}
    for settings in (sweep.settings, sweep.overrides):
        given |= {each.key: str(each.value) for each in settings if each.key in _KEYS_OF_THE_SWEEP and each.value}
        settings[:] = [each for each in settings if each.key not in _KEYS_OF_THE_SWEEP]
    sweep.folder = folder or given.get("run.dir")
    if any("${" in text for text in given.values()) or "://" in (sweep.folder or ""):
        raise InputError("a sweep's name and folder are plain text, and its folder is on a file system")
    named = locate(sweep.folder).name if sweep.folder else sweep.name
    sweep.name = given.get("run.name", named)


def _check_axes(sweep: Sweep) -> None:
    if not sweep.axes:
        raise InputError(
            "nothing varies. Give a setting several values, as in optim.lr=1e-3,3e-3; or give --seeds, or a file with "
            "a grid or a ladder."
        )
    count = math.prod(map(len, sweep.axes.values()))
    if count > MOST_RUNS:
        raise InputError(f"the sweep has {count:,} runs, and the limit is {MOST_RUNS:,}. Vary fewer settings at once.")
    axis_of: dict[str, str] = {}
    for name, axis in sweep.axes.items():
        for setting in (setting for choice in axis for setting in choice.settings):
            if setting.key in _KEYS_OF_THE_SWEEP:
                raise InputError(f"{setting.origin}: {setting.key} cannot vary, since k3 sweep names each run itself")
            if axis_of.setdefault(setting.key, name) != name:
                raise InputError(f"{setting.origin}: {setting.key} is set by both the grid and the ladder")
    for setting in next(sweep.runs())[1]:
        if setting.key != TOKENS_PER_PARAMETER:
            check_known(setting)
