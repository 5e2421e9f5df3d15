"""The lines of ``metrics.jsonl``, as their readers may take them.

A line has `step`, `time` and `attempt`. Any other figure may be missing, and is None if it was not finite.
"""

from __future__ import annotations

import math

from k3train.rundir.journal import Entry
from k3train.rundir.records import LATEST_TIME

_LARGEST = 1e100  # No figure comes near it, and sums of such cannot overflow.
# The range of each number that says where a line belongs.
_COUNTS = {"step": 10**12, "attempt": 2**31, "branch": 2**31, "stage": 2**31}
# The range of each figure without which a line says nothing.
_FIGURES = {"seconds": (0, LATEST_TIME), "loss": (-_LARGEST, _LARGEST)}
_NUMBERS = (int, float)
_OTHER_TYPES = {"batch_hash": str, "skipped": bool}  # The values that are not numbers.


def is_step_line(entry: Entry) -> bool:
    """Whether a line is whole enough to stand for a step."""
    moment = entry.get("time", math.nan)
    if "step" not in entry or type(moment) not in _NUMBERS or not 0 <= moment < LATEST_TIME:
        return False
    for name, limit in _COUNTS.items():
        count = entry.get(name, 0)
        if type(count) is not int or not 0 <= count < limit:
            return False
    for name, (low, high) in _FIGURES.items():
        value = entry.get(name, 0)
        if not ((type(value) in _NUMBERS and low <= value <= high) or _is_not_finite(value)):
            return False
    return True


def step_line_of(entry: Entry) -> Entry | None:
    """The line, without any lesser figure that is not a number. There is none if it cannot stand for a step."""
    if not is_step_line(entry):
        return None
    line: Entry = {"attempt": 0}
    for name, value in entry.items():
        if name in _OTHER_TYPES:
            if isinstance(value, _OTHER_TYPES[name]):
                line[name] = value
        elif type(value) in _NUMBERS and abs(value) <= _LARGEST:
            line[name] = value
        elif _is_not_finite(value):
            line[name] = None
    return line


def _is_not_finite(value: object) -> bool:
    return value is None or (isinstance(value, float) and not math.isfinite(value))
