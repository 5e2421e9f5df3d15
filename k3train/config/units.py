"""Decides which of a config's lengths count, where its recipes, files and overrides give them in different units.

In a `Config`, a length in tokens overrules its twin in steps, which `lengths.py` derives from it. So a source that
gives the steps must first clear the tokens of an earlier source.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from k3train.config.schema import Config
from k3train.config.yaml_reader import Setting
from k3train.errors import InputError

# Each key in steps, with its twin in tokens. A phase's two keys are such twins too.
_IN_TOKENS = {
    "train.steps": "train.tokens",
    "train.batch_ramp_steps": "train.batch_ramp_tokens",
    "optim.warmup_steps": "optim.warmup_tokens",
    "optim.decay_start_step": "optim.decay_start_tokens",
    "optim.decay_steps": "optim.decay_tokens",
}
DECAY_START_KEYS = ("optim.decay_start_step", "optim.decay_start_tokens")
DECAY_LENGTH_KEYS = ("optim.decay_steps", "optim.decay_tokens")
DECAY_KEYS = (*DECAY_START_KEYS, *DECAY_LENGTH_KEYS)
_RAMP_KEYS = ("train.batch_ramp_increment", "train.batch_ramp_steps", "train.batch_ramp_tokens")
# Every release has written these, and nobody gives them all by hand.
_KEYS_OF_A_WHOLE_CONFIG = {"run.seed", "optim.adam_eps", "optim.nesterov", "optim.max_skipped_steps", "data.cache_mb"}


@dataclass(frozen=True)
class Source:
    """The settings of one recipe, one file or the command line, by key. Each setting of a phase has its own key."""

    settings: dict[str, Setting]

    @property
    def is_resolved(self) -> bool:
        """Whether k3train wrote it, as it writes a run's config. It then has the steps beside each length in tokens."""
        return self.settings.keys() >= _KEYS_OF_A_WHOLE_CONFIG

    def given(self, keys: Iterable[str]) -> list[Setting]:
        """Returns its settings of `keys` that are not null."""
        return [self.settings[key] for key in keys if key in self.settings and self.settings[key].value is not None]


def sources_of(settings: Sequence[Setting]) -> list[Source]:
    """Groups settings by where they were written."""
    return [_source(group) for group in _grouped(settings)]


def _grouped(settings: Sequence[Setting]) -> list[list[Setting]]:
    groups = itertools.groupby(settings, key=lambda setting: re.sub(r":\d+$", "", setting.origin))
    return [list(group) for _, group in groups]


def _source(settings: Sequence[Setting]) -> Source:
    by_key: dict[str, Setting] = {}
    for setting in settings:
        if setting.key == "stages":
            by_key = {key: each for key, each in by_key.items() if not key.startswith("stages.")}
        by_key.pop(setting.key, None)  # A repeated key takes its last place.
        by_key[setting.key] = setting
        if setting.key == "stages" and isinstance(setting.value, list):
            for index, phase in enumerate(setting.value):
                for name, value in phase.items() if isinstance(phase, dict) else ():
                    by_key[f"stages.{index}.{name}"] = Setting(f"stages.{index}.{name}", value, setting.origin)
    return Source(by_key)


def _overruled_by(key: str) -> tuple[str, ...]:
    """Returns the keys that take the place of `key` if they are set."""
    if key == "optim.decay_fraction":
        return DECAY_KEYS
    if re.fullmatch(r"stages\.\d+\.steps", key):
        return (key.removesuffix("steps") + "tokens",)
    return (_IN_TOKENS[key],) if key in _IN_TOKENS else ()


def with_implied(settings: Sequence[Setting]) -> list[Setting]:
    """Returns the settings, each source's followed by those that it implies. Refuses one that contradicts itself."""
    result = []
    for group in _grouped(settings):
        source = _source(group)
        result += group
        if not source.is_resolved:
            _check_one_unit(source)
            result += [each for each in _implied(source, group) if each.key not in source.settings]
    return result


def _check_one_unit(source: Source) -> None:
    for setting in source.given(source.settings):
        for other in source.given(_overruled_by(setting.key)):
            raise InputError(f"{other.origin}: {setting.key} and {other.key} are both given. Give only one of them.")
    for decay, schedule in itertools.product(source.given(DECAY_KEYS), source.given(["optim.schedule"])):
        if schedule.value in ("cosine", "constant"):
            raise InputError(
                f"{decay.origin}: {decay.key} belongs to optim.schedule=wsd, not {schedule.value}. Leave "
                "optim.schedule out. optim.decay_shape=cosine gives that decay the shape of a cosine."
            )


def _implied(source: Source, settings: Sequence[Setting]) -> list[Setting]:
    implied = []
    for setting in settings:
        cleared = _overruled_by(setting.key)
        if setting.key == "optim.schedule" and setting.value != "wsd":
            cleared = DECAY_KEYS
        elif setting.key == "train.batch_ramp_start" and setting.value is None:
            cleared = _RAMP_KEYS
        implied += [Setting(key, None, setting.origin) for key in cleared]
    return implied + [Setting("optim.schedule", "wsd", decay.origin) for decay in source.given(DECAY_KEYS)]


def derived_steps(config: Config) -> dict[str, int]:
    """Returns the lengths in steps that follow from a length in tokens, by key."""
    derived = {key: _value(config, key) for key, twin in _IN_TOKENS.items() if _value(config, twin) is not None}
    return derived | {f"stages.{index}.steps": each.steps for index, each in enumerate(config.stages) if each.tokens}


def token_lengths(config: Config) -> list[int | None]:
    """Returns all of the config's lengths in tokens, with None for each that it does not have."""
    return [*(_value(config, key) for key in _IN_TOKENS.values()), *(phase.tokens for phase in config.stages)]


def _value(config: Config, key: str) -> Any:
    section, _, name = key.partition(".")
    return getattr(getattr(config, section), name)


def in_given_units(values: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Returns some of a config's values, by dotted key, as overrides must give them: each length in one unit."""
    result = {}
    for key, value in values.items():
        if key == "stages":
            result[key] = [
                {name: each for name, each in phase.items() if not (name == "steps" and phase.get("tokens"))}
                for phase in value
            ]
        elif key in _IN_TOKENS and (tokens := _value(config, _IN_TOKENS[key])) is not None:
            result[_IN_TOKENS[key]] = tokens
        elif key != "optim.decay_fraction" or all(_value(config, other) is None for other in DECAY_KEYS):
            result[key] = value
    return result


def has_same_decay_length(first: Config, second: Config) -> bool:
    """Returns whether two configs decay over equally many steps, be that given as a fraction or as a number."""
    lengths = {
        each.optim.decay_steps or round(each.optim.decay_fraction * each.train.steps) for each in (first, second)
    }
    return len(lengths) == 1 and any(each.optim.decay_steps for each in (first, second))
