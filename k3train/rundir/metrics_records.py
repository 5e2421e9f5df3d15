"""Validates the records of ``metrics.jsonl``, so that its readers can rely on their types and ranges.

A record has `step`, `time` and `attempt`. Any other metric may be missing, and is None if it was not finite.
"""

from __future__ import annotations

import math

from k3train.rundir.journal import Entry
from k3train.storage.records import LATEST_TIME

_LARGEST = 1e100  # No real metric comes near it, and sums of smaller values cannot overflow.
# The upper limit of each integer that places a record in the run.
_COUNTER_LIMITS = {"step": 10**12, "attempt": 2**31, "branch": 2**31, "stage": 2**31}
# The range of each core metric. A bad value in one of these invalidates the whole record.
_CORE_METRIC_RANGES = {"seconds": (0, LATEST_TIME), "loss": (-_LARGEST, _LARGEST)}
_NUMBERS = (int, float)
_OTHER_TYPES = {"batch_hash": str, "skipped": bool}  # The values that are not numbers.
# Keys that no callback or loss may add. The trainer adds them late, or only in some steps, and readers rely on them.
RESERVED_KEYS = frozenset({"attempt", "branch", "time", "stage", "seq_len", "skipped", "val_loss", "val_bits_per_byte"})


def is_metrics_record(entry: Entry) -> bool:
    """Returns whether an entry is a valid metrics record: its time, counters and core metrics are in range."""
    moment = entry.get("time", math.nan)
    if "step" not in entry or type(moment) not in _NUMBERS or not 0 <= moment < LATEST_TIME:
        return False
    for name, limit in _COUNTER_LIMITS.items():
        count = entry.get(name, 0)
        if type(count) is not int or not 0 <= count < limit:
            return False
    for name, (low, high) in _CORE_METRIC_RANGES.items():
        value = entry.get(name, 0)
        is_in_range = type(value) in _NUMBERS and low <= value <= high
        if not (is_in_range or _is_not_finite(value)):
            return False
    return True


def sanitize_metrics(entry: Entry) -> Entry | None:
    """Returns the record without any metric of the wrong type or size, or None if it is not a valid record."""
    if not is_metrics_record(entry):
        return None
    record: Entry = {"attempt": 0}
    for name, value in entry.items():
        if name in _OTHER_TYPES:
            if isinstance(value, _OTHER_TYPES[name]):
                record[name] = value
        elif type(value) in _NUMBERS and abs(value) <= _LARGEST:
            record[name] = value
        elif _is_not_finite(value):
            record[name] = None
    return record


def _is_not_finite(value: object) -> bool:
    return value is None or (isinstance(value, float) and not math.isfinite(value))
