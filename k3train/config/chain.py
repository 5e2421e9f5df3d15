"""Reads the file of ``k3 chain``: a list of steps, each a training run or an export.

The file has one section for each step, and error messages call a step a "stage". It is neither an optimizer step nor a
pipeline stage. In a step's settings, ``${NAME}`` stands for the folder of the earlier step NAME.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from k3train.config import recipes
from k3train.config.errors import check_known
from k3train.config.private import SHELL_KEYS
from k3train.config.secrets import redact
from k3train.config.serialize import escape
from k3train.config.yaml_reader import Setting, parse_override, read_file
from k3train.errors import InputError, did_you_mean
from k3train.storage import StoragePath, locate

BUILTIN_FOLDER = "runs/chain"
_BUILTIN = Path(__file__).with_name("chain.yaml")
_NAME = r"\w[\w-]*"
# Matches ${NAME}, unless a backslash escapes it. A reference to a setting has a dot, and so does not match.
_REFERENCE = re.compile(rf"(?<!\\)\$\{{({_NAME})\}}")
_EXPORT_KEYS = ("export", "format", "prompt")
_FORMATS = ("plain", "mxfp4")


@dataclass(frozen=True)
class ChainStep:
    """One step of a chain. `needs` has the names of the earlier steps that its settings refer to."""

    name: str
    folder: StoragePath
    needs: tuple[str, ...]


@dataclass(frozen=True)
class TrainStep(ChainStep):
    """A step that trains: a recipe or config file, and the settings that override it."""

    config: str
    settings: tuple[Setting, ...]

    def words(self, verb: str) -> list[str]:
        """Returns the argv, after ``k3``, that runs this step by itself with the subcommand `verb`.

        Credentials in URLs are left out.
        """
        return [
            verb,
            self.config,
            *(f"{s.key}={redact(_as_override_text(s.value, inner=False))}" for s in self.settings),
        ]


@dataclass(frozen=True)
class ExportStep(ChainStep):
    """A step that exports the run at `source`, and then tries the export on `prompt` if there is one."""

    source: str
    format: str
    prompt: str | None


def read_chain(file: str | None, folder: str, overrides: Iterable[str] = ()) -> list[ChainStep]:
    """Returns the steps of the chain in `file`, or of the built-in chain if `file` is None.

    Each step gets a folder of its name under `folder`. The overrides apply to every step that trains, after its own
    settings.
    """
    chain_file = locate(file or _BUILTIN)
    label = file or "the built-in chain"
    if not chain_file.is_file():
        raise InputError(f"{file} is not a file. Leave it out for the built-in chain; a setting is KEY=VALUE.")
    if "://" in folder:
        raise InputError(f"--dir {folder} must be on a file system, as a run directory is")
    sections: dict[str, list[Setting]] = {}
    for setting in read_file(chain_file, label):
        name, _, key = setting.key.partition(".")
        if not key:
            raise InputError(
                f"{setting.origin}: {name} is not a stage. A chain's file has one section for each stage, with "
                "'config: RECIPE_OR_FILE' and any settings in it. A config by itself is for k3 train."
            )
        if not re.fullmatch(_NAME, name):
            raise InputError(f"{setting.origin}: {name!r} names a folder, so it may have letters, digits, _ and -")
        sections.setdefault(name, []).append(replace(setting, key=key))
    if not sections:
        raise InputError(f"{label} has no stage")
    common = [setting for text in overrides for setting in parse_override(text)]
    steps = list[ChainStep]()
    for name, own in sections.items():
        earlier = [step.name for step in steps]
        needs = list[str]()
        exports = any(setting.key == "export" for setting in own)
        given = own if exports else own + common
        settings = [_with_step_folders(setting, folder, earlier, needs, plain=exports) for setting in given]
        step = ChainStep(name, locate(folder) / name, tuple(dict.fromkeys(needs)))
        steps.append(_export_step(step, settings) if exports else _train_step(step, settings, chain_file, folder))
    return steps


def _with_step_folders(
    setting: Setting, folder: str, earlier: Sequence[str], needs: list[str], *, plain: bool
) -> Setting:
    """Replaces each ``${NAME}`` in a setting by that step's folder, and appends NAME to `needs`.

    The folder is escaped, because the config loader interpolates the value once more. With `plain` it is not.
    """

    def path_of(match: re.Match[str]) -> str:
        if match[1] not in earlier:
            raise InputError(
                f"{setting.origin}: {match[0]} is none of the stages before this one ({', '.join(earlier) or 'none'})."
                + did_you_mean(match[1], earlier)
            )
        needs.append(match[1])
        path = str(Path(folder, match[1]))
        return path if plain else escape(path)

    def substitute(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: substitute(item) for key, item in value.items()}
        if isinstance(value, list):
            return [substitute(item) for item in value]
        return _REFERENCE.sub(path_of, value) if isinstance(value, str) else value

    if setting.key.startswith((*SHELL_KEYS, "prompt")):  # In these, ${NAME} belongs to the shell or is plain text.
        return setting
    return replace(setting, value=substitute(setting.value))


def _train_step(step: ChainStep, settings: list[Setting], file: StoragePath, folder: str) -> TrainStep:
    """Builds a training step from its settings. A config's path is relative to the chain's `file`."""
    named = next((setting for setting in settings if setting.key == "config"), None)
    if named is None or not isinstance(named.value, str):
        raise InputError(
            f"{settings[0].origin}: the stage {step.name} needs 'config: RECIPE_OR_FILE', or else 'export: ${{STAGE}}'"
        )
    settings = [setting for setting in settings if setting is not named]
    for setting in settings:
        check_known(setting)
        if setting.key == "run.dir":
            raise InputError(f"{setting.origin}: each stage's run.dir is the folder of its name under --dir")
    run_dir = Setting("run.dir", escape(str(Path(folder, step.name))), "--dir")
    return TrainStep(step.name, step.folder, step.needs, config_beside(named, file), (run_dir, *settings))


def config_beside(named: Setting, file: StoragePath) -> str:
    """Returns the recipe or config file that a setting in `file` names. A path is relative to that file."""
    config = named.value
    if config not in recipes() and not config.startswith(("/", "~", "s3://")):
        config = str(locate(str(file.parent / config)))
    if config not in recipes() and not locate(config).is_file():
        hint = did_you_mean(named.value.lower(), recipes())
        raise InputError(f"{named.origin}: {named.value} is not a recipe, and {config} is not a file.{hint}")
    return config


def _export_step(step: ChainStep, settings: list[Setting]) -> ExportStep:
    """Builds an export step from its settings."""
    settings = [setting for setting in settings if setting.value is not None or setting.key == "export"]
    for setting in settings:
        if setting.key not in _EXPORT_KEYS or not isinstance(setting.value, str):
            raise InputError(
                f"{setting.origin}: {setting.key} does not fit. An export takes one text for each of "
                f"{', '.join(_EXPORT_KEYS)}."
            )
        if setting.key == "format" and setting.value not in _FORMATS:
            raise InputError(f"{setting.origin}: format={setting.value} is not one of {', '.join(_FORMATS)}")
    values = {setting.key: setting.value for setting in settings}
    return ExportStep(
        step.name, step.folder, step.needs, values["export"], values.get("format", "plain"), values.get("prompt")
    )


def _as_override_text(value: Any, *, inner: bool = True) -> str:
    """Returns a value as the text of an override. An `inner` value is one inside a list or a mapping."""
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{_as_override_text(key)}: {_as_override_text(item)}" for key, item in value.items()) + "}"
        )
    if isinstance(value, list):
        return f"[{','.join(map(_as_override_text, value))}]"
    if value is None:
        return "null"
    # A string needs no quotes if `parse_override` reads it back unchanged. An inner one is parsed as YAML, so it may
    # have only the characters of names, paths and URLs. Any other must not begin with a bracket, a quote or ~, nor have
    # white space at either end.
    bare = re.fullmatch(r"[\w/.]([\w./:@+-]*[\w/])?" if inner else r"[^\s\[{\"'~](.*\S)?", value)
    return value if bare and value.lower() != "null" else json.dumps(value, ensure_ascii=False)
