"""Gathers what ``k3 report`` shows of a run: goodput, its budget, incidents and curves. It only reads."""

from __future__ import annotations

import functools
import math
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from k3train.errors import K3Error
from k3train.monitoring.budget.sources import run_sources
from k3train.monitoring.budget.text import gpu_hours_text
from k3train.monitoring.format import one_line
from k3train.monitoring.goodput import CATEGORIES, LOST_TIME_CAUSES, TimeBreakdown
from k3train.monitoring.history import RunHistory
from k3train.monitoring.primary_metric import POSTTRAINING_METRICS, primary_metric_key
from k3train.monitoring.report.evaluations import newest_benchmarks
from k3train.monitoring.report.incidents import list_incidents
from k3train.monitoring.state import RunState
from k3train.rundir.model_stats import read_model_stats
from k3train.rundir.parent import read_parent
from k3train.rundir.salvage import last_known_config
from k3train.storage.records import UNREADABLE

_MIN_SHOWN_SECONDS = 0.05


@dataclass(frozen=True)
class Curve:
    """A metric over the steps, downsampled. Each array has one value for each point, which covers a range of steps.

    A point keeps the range's minimum and maximum besides its mean, so a spike of one step shows in a run of any length.
    """

    steps: np.ndarray  # The last step of each range.
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Report:
    """The data of a run's report. The modules `html` and `plots` render it, and the command line's as text.

    `price` replaces the run's ``budget.price``.
    """

    def __init__(self, history: RunHistory, state: RunState, price: float | None = None) -> None:
        config = last_known_config(history.run)
        self.config = config.replace(budget={"price": price}) if price else config
        self.state = state
        self.history = history
        self.breakdown = TimeBreakdown(history, state, self.config.train.steps)
        self.incidents = list_incidents(history, self.breakdown)
        self.primary_metric = primary_metric_key(self.config)
        self._parent = read_parent(history.run)
        self.model_stats = read_model_stats(history.run)
        # The rows of the history that count: the first run of each step that no rollback has undone.
        self._kept_rows = np.flatnonzero(~self.breakdown.rerun & ~self.breakdown.undone)

    def summary(self) -> dict[str, Any]:
        """Returns what ``k3 report --json`` prints."""
        breakdown = self.breakdown
        seconds = breakdown.seconds
        speeds = self.history.columns["tokens_per_second"][self._kept_rows]
        speeds = speeds[np.isfinite(speeds)]
        return {
            "name": self.config.run.name,
            "dir": str(self.history.run),
            "state": self.state.name,
            "reason": self.state.reason,
            "step": int(self._at_last_step("step") or 0),
            "steps": self.config.train.steps,
            "parent": asdict(self._parent) if self._parent else None,
            "headline": self.primary_metric,
            "loss": self._at_last_step("loss"),
            **{name: self._newest_value(name) for name in ("val_loss", "val_bits_per_byte", *POSTTRAINING_METRICS)},
            "reward_terms": self._newest_values("reward_term/"),
            "reward_parts": self._newest_values("reward_part/"),
            "val_reward_parts": self._newest_values("val_reward_part/"),
            "val_pass_at": self._newest_values("val_pass@"),
            "validation": self._validation(),
            "benchmarks": newest_benchmarks(self.history.run),
            "tokens_per_second": float(np.median(speeds)) if len(speeds) else None,
            "began": breakdown.began,
            "ended": breakdown.ended,
            "goodput": breakdown.goodput,
            "wall_seconds": breakdown.wall_seconds,
            "training_seconds": seconds["training"],
            "lost_seconds": {cause: seconds[cause] for cause in LOST_TIME_CAUSES},
            "stopped_seconds": seconds["stopped"],
            "unexplained_seconds": breakdown.wall_seconds - sum(seconds.values()),
            **self._budget(),
            "sources": self._sources,
            "attempts": [
                {
                    "attempt": span.number,
                    "job": span.job,
                    "began": span.began,
                    "ended": span.ended,
                    "steps": span.steps,
                    "end": span.end,
                    "gpus": span.gpus,
                    "gpu_hours": sum(map(span.gpu_hours, CATEGORIES)),
                }
                for span in breakdown.attempts
            ],
            "incidents": self.incidents,
        }

    def names_after(self, prefix: str) -> list[str]:
        """Returns what follows `prefix` in the keys of the run's metrics, apart from those of single domains."""
        names = [key.removeprefix(prefix) for key in self.history.columns if key.startswith(prefix)]
        # Numbers, such as the k of pass@k, sort by their value.
        return sorted((name for name in names if "/" not in name), key=lambda name: (name.isdigit() * len(name), name))

    def _newest_values(self, prefix: str) -> dict[str, float]:
        values = {name: self._newest_value(prefix + name) for name in self.names_after(prefix)}
        return {name: value for name, value in values.items() if value is not None}

    def validated_datasets(self) -> list[str]:
        """Returns the names of the datasets that have a validation loss of their own."""
        return [key.removeprefix("val_loss/") for key in self.history.validations if key.startswith("val_loss/")]

    def _validation(self) -> dict[str, dict[str, Any]]:
        """Returns each dataset's newest validation, by its name."""
        found = {}
        for name in self.validated_datasets():
            steps, losses = self._points(self._kept_rows, f"val_loss/{name}")
            bits_steps, bits = self._points(self._kept_rows, f"val_bits_per_byte/{name}")
            if len(steps):
                has_bits = len(bits) > 0 and bits_steps[-1] == steps[-1]
                found[name] = {
                    "step": int(steps[-1]),
                    "loss": float(losses[-1]),
                    "bits_per_byte": float(bits[-1]) if has_bits else None,
                }
        return found

    def _budget(self) -> dict[str, Any]:
        """Returns the GPU-hours that were used in all, in training and by each cause of loss, and their cost."""
        lost = self.breakdown.gpu_hours
        used = sum(lost.values())
        training = lost.pop("training")
        budget = self.config.budget
        return {
            "gpu_hours": used,
            "training_gpu_hours": training,
            "lost_gpu_hours": lost,
            "price": budget.price,
            "cost": budget.cost(used),
            "training_cost": budget.cost(training),
            "lost_cost": {cause: budget.cost(hours) for cause, hours in lost.items()} if budget.price else None,
        }

    @functools.cached_property
    def _sources(self) -> list[dict[str, Any]]:
        with suppress(K3Error, *UNREADABLE):  # The rest of the report needs no checkpoint.
            return run_sources(self.history.run, self.config, int(self._at_last_step("step") or 0))
        return []

    def curve(self, name: str, points: int) -> Curve | None:
        """Returns a metric's curve with at most `points` points, or None if no step has a finite value of it.

        Steps that a rollback undid are left out, and a step that was re-run has its first value.
        """
        return self._downsample(self._kept_rows, name, points)

    def undone_curves(self, points: int) -> list[Curve]:
        """Returns the primary metric over the steps that rollbacks undid, as one curve for each course."""
        rows = np.flatnonzero(self.breakdown.undone & ~self.breakdown.rerun)
        courses = self.history.columns["branch"][rows]
        curves = [self._downsample(rows[courses == n], self.primary_metric, points) for n in np.unique(courses)]
        return [curve for curve in curves if curve]

    def _at_last_step(self, name: str) -> float | None:
        value = float(self.history.columns[name][self._kept_rows[-1]]) if len(self._kept_rows) else math.nan
        return value if math.isfinite(value) else None

    def _newest_value(self, name: str) -> float | None:
        """Returns the newest value of a metric that some steps lack, rounded to the precision of its float32 column."""
        _, values = self._points(self._kept_rows, name)
        return float(f"{values[-1]:.7g}") if len(values) else None

    def _points(self, rows: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the steps and the finite values of a metric in these ascending rows of the history."""
        if name in self.history.columns:
            values = self.history.columns[name][rows]
        else:
            own_rows, own_values = self.history.validations.get(name, ([], []))
            is_among = np.searchsorted(rows, own_rows, "right") > np.searchsorted(rows, own_rows, "left")
            rows = np.array(own_rows, np.int64)[is_among]
            values = np.array(own_values, np.float64)[is_among]
        is_finite = np.isfinite(values)
        return self.history.columns["step"][rows[is_finite]], values[is_finite].astype(np.float64)

    def _downsample(self, rows: np.ndarray, name: str, points: int) -> Curve | None:
        steps, values = self._points(rows, name)
        if not len(values):
            return None
        # Split the values into ranges of nearly equal size, and reduce each range to one point.
        starts = np.unique(np.linspace(0, len(values), points, endpoint=False).astype(int))
        counts = np.diff(starts, append=len(values))
        mean = np.add.reduceat(values, starts) / counts
        low = np.minimum.reduceat(values, starts)
        high = np.maximum.reduceat(values, starts)
        return Curve(steps[starts + counts - 1], mean, low, high)


@dataclass(frozen=True)
class TimeRow:
    """A row of the table of where the time went."""

    category: str
    seconds: float
    share: float | None  # Of the time that was meant for training. Time stopped on purpose has none.
    description: str
    gpu_hours: float | None = None  # None where the run holds no GPUs.
    cost: float | None = None

    @property
    def bar_length(self) -> float:
        """The share, clipped to between 0 and 1."""
        return min(max(self.share or 0, 0), 1)


def parent_sentence(summary: dict[str, Any]) -> str | None:
    """Says which run a branch began from, and what it changed."""
    parent = summary["parent"]
    if parent is None:
        return None
    changes = f", with {parent['changes']}" if parent["changes"] else ""
    origin = one_line(f"A branch of {parent['name']} ({parent['dir']}) at step {parent['step']}{changes}")
    return f"{origin}. The times and GPU-hours are its own, and the tokens and epochs include its parent's."


def budget_sentence(summary: dict[str, Any]) -> str:
    """Says how many GPU-hours the run has used and lost, and at what cost."""
    lost = sum(summary["lost_gpu_hours"].values())
    lost_cost = sum(summary["lost_cost"].values()) if summary["price"] else None
    return f"Used {gpu_hours_text(summary['gpu_hours'], summary['cost'])}. Lost {gpu_hours_text(lost, lost_cost)}"


def time_rows(summary: dict[str, Any]) -> list[TimeRow]:
    """Returns a row for each category that took any time: training first, then the lost time, largest first."""
    intended = max(summary["wall_seconds"] - summary["stopped_seconds"], 1e-9)

    def row(category: str, seconds: float, description: str) -> TimeRow:
        gpu_hours = (summary["lost_gpu_hours"] | {"training": summary["training_gpu_hours"]}).get(category)
        cost = gpu_hours * summary["price"] if gpu_hours is not None and summary["price"] else None
        return TimeRow(category, seconds, seconds / intended, description, gpu_hours, cost)

    rows = [row("training", summary["training_seconds"], "steps that were not lost or rolled back")]
    for cause, seconds in sorted(summary["lost_seconds"].items(), key=lambda item: -item[1]):
        if seconds >= _MIN_SHOWN_SECONDS:
            rows.append(row(cause, seconds, LOST_TIME_CAUSES[cause]))
    unexplained = summary["unexplained_seconds"]
    if abs(unexplained) >= max(_MIN_SHOWN_SECONDS, 0.001 * intended):
        rows.append(row("unexplained", unexplained, "the records disagree: check the nodes' clocks"))
    if summary["stopped_seconds"]:
        rows.append(TimeRow("stopped", summary["stopped_seconds"], None, "on purpose, so not counted in goodput"))
    return rows
