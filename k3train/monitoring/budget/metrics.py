"""The ``budget/`` metrics that MLflow charts."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from k3train.config import Config
from k3train.errors import K3Error
from k3train.monitoring.budget.sources import usage_of_run
from k3train.monitoring.goodput import TimeBreakdown
from k3train.monitoring.history import RunHistory
from k3train.rundir.salvage import last_known_config
from k3train.storage.records import UNREADABLE


def budget_metrics(history: RunHistory, breakdown: TimeBreakdown, rows: np.ndarray) -> list[dict[str, float]]:
    """Returns the GPU-hours, the cost and each source's tokens and epochs up to each of these rows of the history."""
    config = last_known_config(history.run)
    spent = breakdown.gpu_hours_until(history.columns["time"][rows])
    used = sum(spent.values())
    series = {"budget/gpu_hours": used, "budget/lost_gpu_hours": used - spent["training"]}
    if price := config.budget.price:
        series |= {"budget/cost": price * used, "budget/lost_cost": price * (used - spent["training"])}
    found = [{name: float(values[index]) for name, values in series.items()} for index in range(len(rows))]
    if len(rows) and not config.rl.tasks:
        with suppress(K3Error, *UNREADABLE):  # The other metrics need no checkpoint.
            _add_sources(found, history, config, rows, breakdown.undone[rows])
    return found


def _add_sources(
    found: list[dict[str, float]], history: RunHistory, config: Config, rows: np.ndarray, undone: np.ndarray
) -> None:
    """Adds the sources' figures to each row's metrics, except for steps that a rollback undid."""
    usage = usage_of_run(history.run, config)
    for metrics, step, is_undone in zip(found, history.columns["step"][rows].tolist(), undone, strict=True):
        for source in () if is_undone else usage.sources(step):
            for key in ("tokens", "epochs"):
                if source[key] is not None:
                    metrics[f"budget/{key}/{source['name']}"] = source[key]
