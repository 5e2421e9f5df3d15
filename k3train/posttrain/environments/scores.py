"""Validates what a verifier returns, which is a number or named parts, and computes the score from it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from k3train.posttrain.environments.protocol import EnvironmentFault

_TOTAL = "score"  # The entry that replaces the sum of the parts.
_MISTAKEN_FOR_TOTAL = ("reward", "total", _TOTAL)  # In any case of letters. As a part, it would be counted twice.
_NAME = re.compile(r"\w[\w.-]{0,47}", re.ASCII)
_MOST_PARTS = 32  # A paused group's scores must fit its rows in a checkpoint.


class Score(NamedTuple):
    """A verifier's verdict on one episode."""

    total: float
    parts: dict[str, float]


def score_of(returned: Any) -> Score:
    """Returns the score for the result of `Environment.verify`. Raises `EnvironmentFault` if that is not valid."""
    if not isinstance(returned, Mapping):
        return Score(_finite(returned, "verify must return a finite number, or a dict of named ones"), {})
    parts = {}
    for name, value in returned.items():
        _check_name(name)
        if value is not None or name == _TOTAL:
            parts[str.__str__(name)] = _finite(value, f"verify must return a finite number for {name}")
    total = parts.pop(_TOTAL, None)
    if len(parts) > _MOST_PARTS:
        raise EnvironmentFault(f"verify returned {len(parts)} parts, and may return up to {_MOST_PARTS}")
    if total is None:
        total = _finite(sum(sorted(parts.values())), "the parts from verify must have a finite sum")
    return Score(total, parts)


def _check_name(name: Any) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise EnvironmentFault(
            f"verify returned a part named {name!r:.80}. A name has up to 48 of a-z, A-Z, 0-9, '_', '.' and '-', "
            "and begins with neither of the last two"
        )
    if name != _TOTAL and name.lower() in _MISTAKEN_FOR_TOTAL:
        raise EnvironmentFault(
            f"verify returned a part named {name}, which would be added to the others. "
            f"If it is their total, name it {_TOTAL}. If not, give it another name"
        )


def _finite(value: Any, rule: str) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(value):
            return float(value)
    raise EnvironmentFault(f"{rule}, not {value!r:.80}")
