"""Sends a run's benchmark scores to MLflow, each at its checkpoint's step."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from k3train.rundir import RunDir
from k3train.rundir.scores import Evaluation, read_evaluation, scores_folder

if TYPE_CHECKING:
    from k3train.monitoring.mlflow.run import MlflowRun


class ScoreSender:
    """Sends each file of scores once. Scores come in any order of steps, and also after the run has ended."""

    def __init__(self, run: RunDir) -> None:
        self._folder = scores_folder(run)
        self._sent: set[str] = set()

    def send(self, run_of_course: Callable[[int], MlflowRun]) -> None:
        """Sends the new files, each to the MLflow run of the course that made its checkpoint."""
        for name in sorted(set(self._folder.names()) - self._sent):
            if evaluation := read_evaluation(self._folder / name):
                _send(run_of_course(evaluation.branch), evaluation)
                self._sent.add(name)


def _send(mlflow_run: MlflowRun, evaluation: Evaluation) -> None:
    """Logs an evaluation's points, unless MLflow has the last of them and so all."""
    from mlflow.entities import Metric

    timestamp = int(1000 * evaluation.time)
    points = [
        Metric(_key(name, is_subtask=score.is_subtask), score.value, timestamp, evaluation.step)
        for name, score in evaluation.by_name().items()
        if score.value is not None
    ]
    stored = mlflow_run.client.get_metric_history(mlflow_run.id, points[-1].key) if points else []
    if points and not any((point.step, point.timestamp) == (evaluation.step, timestamp) for point in stored):
        mlflow_run.client.log_batch(mlflow_run.id, metrics=points)


def _key(name: str, *, is_subtask: bool) -> str:
    """Returns a score's key. MLflow groups charts by all before the last slash, so the key has only one."""
    group = "benchmark_subtasks" if is_subtask else "benchmarks"
    return f"{group}/" + re.sub(r"[^\w.-]", "_", name.replace("/", "."))
