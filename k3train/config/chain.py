"""Reads a chain's file: each stage is a config with settings, or an export, and ``${NAME}`` is an earlier stage."""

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
_REFERENCE = re.compile(rf"(?<!\\)\$\{{({_NAME})\}}")
_EXPORT_KEYS = ("export", "format", "prompt")
_FORMATS = ("plain", "mxfp4")


@dataclass(frozen=True)
class ChainStep:
    """One stage. `needs` are the earlier ones that it names."""

    name: str
    folder: StoragePath
    needs: tuple[str, ...]


@dataclass(frozen=True)
class TrainStep(ChainStep):
    config: str
    settings: tuple[Setting, ...]

    def words(self, verb: str) -> list[str]:
        """Its own command."""
        return [verb, self.config, *(f"{s.key}={redact(_spelled(s.value, inner=False))}" for s in self.settings)]


@dataclass(frozen=True)
class ExportStep(ChainStep):
    source: str
    format: str
    prompt: str | None


def read_chain(file: str | None, folder: str, overrides: Iterable[str] = ()) -> list[ChainStep]:
    """The built-in one without a `file`. The overrides apply to every stage that trains, after its own settings."""
    place = locate(file or _BUILTIN)
    label = file or "the built-in chain"
    if not place.is_file():
        raise InputError(f"{file} is not a file. Leave it out for the built-in chain; a setting is KEY=VALUE.")
    if "://" in folder:
        raise InputError(f"--dir {folder} must be on a file system, as a run directory is")
    sections: dict[str, list[Setting]] = {}
    for setting in read_file(place, label):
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
    stages = list[ChainStep]()
    for name, own in sections.items():
        earlier = [stage.name for stage in stages]
        needs = list[str]()
        exports = any(setting.key == "export" for setting in own)
        settings = [_resolved(s, folder, earlier, needs, plain=exports) for s in (own if exports else own + common)]
        stage = ChainStep(name, locate(folder) / name, tuple(dict.fromkeys(needs)))
        stages.append(_exporting(stage, settings) if exports else _training(stage, settings, place, folder))
    return stages


def _resolved(setting: Setting, folder: str, earlier: Sequence[str], needs: list[str], *, plain: bool) -> Setting:
    """A config's value is interpolated once more, and a `plain` one is not."""

    def path_of(match: re.Match[str]) -> str:
        if match[1] not in earlier:
            raise InputError(
                f"{setting.origin}: {match[0]} is none of the stages before this one ({', '.join(earlier) or 'none'})."
                + did_you_mean(match[1], earlier)
            )
        needs.append(match[1])
        path = str(Path(folder, match[1]))
        return path if plain else escape(path)

    def within(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: within(item) for key, item in value.items()}
        if isinstance(value, list):
            return [within(item) for item in value]
        return _REFERENCE.sub(path_of, value) if isinstance(value, str) else value

    return setting if setting.key.startswith((*SHELL_KEYS, "prompt")) else replace(setting, value=within(setting.value))


def _training(stage: ChainStep, settings: list[Setting], file: StoragePath, folder: str) -> TrainStep:
    named = next((setting for setting in settings if setting.key == "config"), None)
    if named is None or not isinstance(named.value, str):
        raise InputError(
            f"{settings[0].origin}: the stage {stage.name} needs 'config: RECIPE_OR_FILE', or else 'export: ${{STAGE}}'"
        )
    settings = [setting for setting in settings if setting is not named]
    for setting in settings:
        check_known(setting)
        if setting.key == "run.dir":
            raise InputError(f"{setting.origin}: each stage's run.dir is the folder of its name under --dir")
    config = named.value
    if config not in recipes() and not config.startswith(("/", "~", "s3://")):
        config = str(locate(str(file.parent / config)))
    if config not in recipes() and not locate(config).is_file():
        hint = did_you_mean(named.value.lower(), recipes())
        raise InputError(f"{named.origin}: {named.value} is not a recipe, and {config} is not a file.{hint}")
    place = Setting("run.dir", escape(str(Path(folder, stage.name))), "--dir")
    return TrainStep(stage.name, stage.folder, stage.needs, config, (place, *settings))


def _exporting(stage: ChainStep, settings: list[Setting]) -> ExportStep:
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
        stage.name, stage.folder, stage.needs, values["export"], values.get("format", "plain"), values.get("prompt")
    )


def _spelled(value: Any, *, inner: bool = True) -> str:
    """As an override's value."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_spelled(key)}: {_spelled(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    if value is None:
        return "null"
    bare = re.fullmatch(r"[\w/.]([\w./:@+-]*[\w/])?" if inner else r"[^\s\[{\"'~](.*\S)?", value)
    return value if bare and value.lower() != "null" else json.dumps(value, ensure_ascii=False)
