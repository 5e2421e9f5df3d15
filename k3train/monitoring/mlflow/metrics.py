"""Turns metrics records, checkpoint events and goodput into MLflow's data points."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from k3train.monitoring.budget.metrics import budget_metrics
from k3train.monitoring.goodput import TimeBreakdown, goodput_metrics
from k3train.monitoring.history import RunHistory
from k3train.monitoring.metric_names import GOODPUT, METRIC_NAMES, named_metrics
from k3train.rundir.events import Saved
from k3train.rundir.journal import Entry

CHECKPOINT_GROUP = "checkpoints/"
# MLflow's page sorts its groups by name, and would open on "checkpoints". So the main charts are repeated in a
# group whose name sorts first.
_OVERVIEW_GROUP = "at_a_glance/"
_OVERVIEW_KEYS = ("loss", "tokens_per_second", "reward", "length", "staleness", "accepted_length")
_OVERVIEW_NAMES = {METRIC_NAMES[key]: key for key in _OVERVIEW_KEYS} | {GOODPUT: "goodput"}


class Point(NamedTuple):
    """One value of one metric. The fields are the arguments of MLflow's `Metric`."""

    key: str
    value: float
    timestamp: int  # In milliseconds. It is the time of the record, not that of the upload.
    step: int


def with_overview(points: Sequence[Point]) -> list[Point]:
    """Returns the points, and copies of the main ones in the overview group. In RL the loss is not a main one."""
    names = dict(_OVERVIEW_NAMES)
    if any(point.key == METRIC_NAMES["rollouts"] for point in points):
        del names[METRIC_NAMES["loss"]]
    copies = [point._replace(key=_OVERVIEW_GROUP + names[point.key]) for point in points if point.key in names]
    return [*copies, *points]


def step_points(record: Entry) -> list[Point]:
    """Returns the points of a step that has run for the first time."""
    return _points(named_metrics(record), record["time"], record["step"])


def rerun_points(record: Entry, history: RunHistory) -> list[Point]:
    """Returns the points of a step that was re-run after a restart.

    A step keeps its first values, so there are none unless the loss differs. Then the loss and the reward are charted
    separately, under the attempt's number.
    """
    columns = history.columns
    is_same_step = (columns["step"] == record["step"]) & (columns["branch"] == record.get("branch", 0))
    values = {key: math.nan if record[key] is None else record[key] for key in ("loss", "reward") if key in record}
    if np.array_equal(columns["loss"][is_same_step][:1], [values["loss"]], equal_nan=True):
        return []
    metrics = {f"replay/attempt_{record['attempt']}/{key}": value for key, value in values.items()}
    return _points(metrics, record["time"], record["step"])


def checkpoint_points(save: Saved) -> list[Point]:
    """Returns a save's duration and, for the run directory's tier, its size and the time that training waited."""
    values: dict[str, float | None] = {f"{save.tier}_seconds": save.seconds}
    if save.tier == "shared":
        values |= {"stall_seconds": save.stall_seconds, "gigabytes": save.bytes / 1e9}
    metrics = {CHECKPOINT_GROUP + name: value for name, value in values.items() if value is not None}
    return _points(metrics, save.time, save.step)


def goodput_points(history: RunHistory, breakdown: TimeBreakdown, rows: np.ndarray) -> list[Point]:
    """Returns the points of goodput, lost time and the budget at these rows of the history."""
    points = []
    series = zip(rows, goodput_metrics(history, breakdown, rows), budget_metrics(history, breakdown, rows), strict=True)
    for row, goodput, budget in series:
        points += _points(goodput | budget, history.columns["time"][row], int(history.columns["step"][row]))
    return points


def _points(metrics: dict[str, float], time: float, step: int) -> list[Point]:
    return [Point(name, value, int(1000 * time), step) for name, value in metrics.items()]
