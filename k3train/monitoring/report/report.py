"""All that ``k3 report`` says of a run, and the curves that it draws. It only reads the run directory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from k3train.monitoring.goodput import LOSSES, TimeBreakdown
from k3train.monitoring.history import RunHistory
from k3train.monitoring.primary_metric import FIGURES, headline
from k3train.monitoring.report.incidents import incidents
from k3train.monitoring.state import RunState
from k3train.rundir.model_stats import newest_reading
from k3train.rundir.salvage import last_known_config


@dataclass(frozen=True)
class Curve:
    """Each point stands for a run of steps, so that a spike shows however long the run is."""

    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Report:
    def __init__(self, history: RunHistory, state: RunState) -> None:
        self.config = last_known_config(history.run)
        self.state = state
        self.history = history
        self.account = TimeBreakdown(history, state, self.config.train.steps)
        self.incidents = incidents(history, self.account)
        self.headline = headline(self.config)
        self.reading = newest_reading(history.run)
        self._standing = np.flatnonzero(~self.account.replayed & ~self.account.undone)

    def summary(self) -> dict[str, Any]:
        """What ``--json`` prints."""
        account = self.account
        seconds = self.account.seconds
        speeds = self.history.columns["tokens_per_second"][self._standing]
        speeds = speeds[np.isfinite(speeds)]
        return {
            "name": self.config.run.name,
            "dir": str(self.history.run),
            "state": self.state.name,
            "reason": self.state.reason,
            "step": int(self._last("step") or 0),
            "steps": self.config.train.steps,
            "headline": self.headline,
            "loss": self._last("loss"),
            **{name: self._newest(name) for name in FIGURES},
            "tokens_per_second": float(np.median(speeds)) if len(speeds) else None,
            "began": account.began,
            "ended": account.ended,
            "goodput": account.goodput,
            "wall_seconds": account.wall_seconds,
            "training_seconds": seconds["training"],
            "lost_seconds": {cause: seconds[cause] for cause in LOSSES},
            "stopped_seconds": seconds["stopped"],
            "unexplained_seconds": account.wall_seconds - sum(seconds.values()),
            "attempts": [
                {"attempt": life.number, "job": life.job, "began": life.began, "ended": life.ended}
                | {"steps": life.steps, "end": life.end}
                for life in account.lives
            ],
            "incidents": self.incidents,
        }

    def _last(self, name: str) -> float | None:
        value = float(self.history.columns[name][self._standing[-1]]) if len(self._standing) else math.nan
        return value if math.isfinite(value) else None

    def _newest(self, name: str) -> float | None:
        """Of a figure that some steps lack, to the digits that its column has."""
        curve = self.curve(name, len(self._standing))
        return float(f"{curve.mean[-1]:.7g}") if curve else None

    def curve(self, name: str, points: int) -> Curve | None:
        """Of the steps that stand, each with its first value."""
        return self._curve(self._standing, name, points)

    def undone(self, points: int) -> list[Curve]:
        """The headline of each branch that a rollback left."""
        rows = np.flatnonzero(self.account.undone & ~self.account.replayed)
        branches = self.history.columns["branch"][rows]
        curves = (self._curve(rows[branches == number], self.headline, points) for number in np.unique(branches))
        return list(filter(None, curves))

    def _curve(self, rows: np.ndarray, name: str, points: int) -> Curve | None:
        if name not in self.history.columns:
            return None
        values = self.history.columns[name][rows]
        known = np.isfinite(values)
        values = values[known].astype(np.float64)
        steps = self.history.columns["step"][rows[known]]
        if not len(values):
            return None
        starts = np.unique(np.linspace(0, len(values), points, endpoint=False).astype(int))
        counts = np.diff(starts, append=len(values))
        mean = np.add.reduceat(values, starts) / counts
        low = np.minimum.reduceat(values, starts)
        high = np.maximum.reduceat(values, starts)
        return Curve(steps[starts + counts - 1], mean, low, high)


def span(seconds: float) -> str:
    """More exact than `wording.duration`, because these are to be added up."""
    if abs(seconds) < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if abs(seconds) < 7200 else f"{seconds / 3600:.1f} h"


def time_rows(summary: dict[str, Any]) -> list[tuple[str, float, float | None, str]]:
    """Each use that took any time, with its seconds, its share of the time that was meant for training, and words."""
    meant = max(summary["wall_seconds"] - summary["stopped_seconds"], 1e-9)
    losses = sorted(summary["lost_seconds"].items(), key=lambda item: -item[1])
    rows = [("training", summary["training_seconds"], "steps that stand")]
    rows += [(cause, seconds, LOSSES[cause]) for cause, seconds in losses if seconds >= 0.05]
    if abs(summary["unexplained_seconds"]) >= max(0.05, 0.001 * meant):
        rows.append(("unexplained", summary["unexplained_seconds"], "the records disagree: check the nodes' clocks"))
    shared: list[tuple[str, float, float | None, str]] = [(n, s, s / meant, words) for n, s, words in rows]
    if summary["stopped_seconds"]:
        shared.append(("stopped", summary["stopped_seconds"], None, "on purpose, so not counted in goodput"))
    return shared
