"""Creates and updates one MLflow run.

A training run has one MLflow run, and another for each rollback, so that no chart goes backwards.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from k3train.config.serialize import flatten
from k3train.errors import K3Error
from k3train.monitoring.mlflow.metrics import CHECKPOINT_GROUP, Point, with_overview

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_ID_TAG = "k3.id"
_CREATED_TAG = "k3.created"
PARENT_TAG = "mlflow.parentRunId"  # The page nests a run under that one.
_LONGEST_VALUE = 5000  # Of a tag or a parameter.


def find_or_create_experiment(client: MlflowClient, name: str, artifact_root: str | None) -> str:
    """Returns the id of the experiment called `name`. Raises `K3Error` if it has been deleted."""
    from mlflow.exceptions import MlflowException

    if client.get_experiment_by_name(name) is None:
        try:
            # Without the tag, MLflow offers the pages that are meant for chat applications.
            client.create_experiment(name, artifact_root, {"mlflow.experimentKind": "custom_model_development"})
        except MlflowException:
            if client.get_experiment_by_name(name) is None:  # Otherwise another run made it at the same moment.
                raise
    experiment: Any = client.get_experiment_by_name(name)
    if experiment.lifecycle_stage == "deleted":
        raise K3Error(f"its experiment {name} is deleted. Restore that, or set another mlflow.experiment.")
    return experiment.experiment_id


class MlflowRun:
    """An MLflow run whose methods send only what differs from what the server has, so each is safe to repeat.

    It is the run whose ``k3.id`` tag is `identity`. If there is none, it is created with `name` and the start time
    `began`.
    """

    def __init__(self, client: MlflowClient, experiment: str, identity: str, name: str, began: float) -> None:
        self.client = client
        runs = _search(client, experiment, identity)
        if not runs:
            tags = {_ID_TAG: identity, _CREATED_TAG: str(time.time())}
            created = client.create_run(experiment, int(1000 * began), tags, name)
            runs = _search(client, experiment, identity) or [created]  # The search index can lag behind.
        for duplicate in runs[1:]:  # Two processes created the run at the same time. The older one stays.
            client.delete_run(duplicate.info.run_id)
        self.id: str = runs[0].info.run_id
        self._checkpoint_points: dict[str, set[tuple[int, int]]] = {}  # By key: each stored step and timestamp.
        self._cache(runs[0])

    def _cache(self, run: Run) -> None:
        self.tags: dict[str, str] = dict(run.data.tags)
        self.status = run.info.status
        self._parameters = set(run.data.params)
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self._end_time: int | None = run.info.end_time

    def refresh(self) -> None:
        """Reads the run from the server again, since another process may have changed it."""
        self._cache(self.client.get_run(self.id))

    def set_tags(self, tags: Mapping[str, object]) -> None:
        """Sets each tag whose value is not None."""
        from mlflow.entities import RunTag

        texts = {key: str(value)[:_LONGEST_VALUE] for key, value in tags.items() if value is not None}
        if changed := {key: text for key, text in texts.items() if self.tags.get(key) != text}:
            self.client.log_batch(self.id, tags=[RunTag(key, text) for key, text in changed.items()])
            self.tags |= changed

    def delete_tag(self, key: str) -> None:
        if self.tags.pop(key, None) is not None:
            self.client.delete_tag(self.id, key)

    def log_points(self, points: Sequence[Point]) -> None:
        """Sends the points that MLflow lacks. Servers before 3.10 refuse a large batch that repeats a stored point."""
        from mlflow.entities import Metric

        new = [point for point in dict.fromkeys(with_overview(points)) if not self._is_stored(point)]
        if new:
            self.client.log_batch(self.id, metrics=[Metric(*point) for point in new])
        for point in new:
            self._last_steps[point.key] = max(point.step, self._last_steps.get(point.key, point.step))
            if point.key in self._checkpoint_points:
                self._checkpoint_points[point.key].add((point.step, point.timestamp))

    def _is_stored(self, point: Point) -> bool:
        """Returns whether the server has the point.

        Points are sent in the order of their steps, so a key's last step decides. Checkpoints are the exception, since
        an older step may be saved later.
        """
        if point.step > self._last_steps.get(point.key, -1):
            return False
        if not point.key.startswith(CHECKPOINT_GROUP):
            return True
        if point.key not in self._checkpoint_points:
            history = self.client.get_metric_history(self.id, point.key)
            self._checkpoint_points[point.key] = {(stored.step, stored.timestamp) for stored in history}
        return (point.step, point.timestamp) in self._checkpoint_points[point.key]

    def log_parameters_once(self, config: dict[str, Any]) -> None:
        """Logs a config as the run's parameters, unless it has those of another config. MLflow cannot change them.

        If an earlier call was cut short, this sends the rest.
        """
        from mlflow.entities import Param

        values = {key: value for key, value in flatten(config).items() if value is not None}
        parameters = [Param(key, str(value)[:_LONGEST_VALUE]) for key, value in values.items()]
        stored = len(self._parameters)
        # An interrupted call leaves a prefix of the parameters. Any other set of keys is from another config.
        if stored < len(parameters) and self._parameters == {parameter.key for parameter in parameters[:stored]}:
            self.client.log_batch(self.id, params=parameters[stored:])
            self._parameters = set(values)

    def set_status(self, status: str, ended: float) -> None:
        """Sets MLflow's status. `ended` is the end time in seconds, and applies only to a status that is final."""
        end_time = int(1000 * ended)
        if status in ("RUNNING", "SCHEDULED"):
            if status != self.status:
                self.client.update_run(self.id, status)
        elif status != self.status or end_time != self._end_time:
            self.client.set_terminated(self.id, status, end_time)
            self._end_time = end_time
        self.status = status


def group_run(client: MlflowClient, experiment: str, name: str, began: float) -> MlflowRun:
    """Returns the MLflow run under which the runs of an ``mlflow.group`` are nested. It creates it if there is none."""
    group = MlflowRun(client, experiment, f"group-{hashlib.sha256(name.encode()).hexdigest()[:32]}", name, began)
    if group.status == "RUNNING":  # It trains nothing, so nothing else would end it.
        group.set_status("FINISHED", began)
    return group


def _find(client: MlflowClient, experiment_name: str, identity: str) -> Run | None:
    """Returns the run that has this ``k3.id`` in the experiment of that name, if both exist. It creates nothing."""
    experiment = client.get_experiment_by_name(experiment_name)
    if experiment is None or experiment.lifecycle_stage == "deleted":
        return None
    return next(iter(_search(client, experiment.experiment_id, identity)), None)


def relative_url(experiment_id: str, run_id: str) -> str:
    """Returns the address of a run's page, relative to its server's."""
    return f"#/experiments/{experiment_id}/runs/{run_id}/model-metrics?workflowType=machine_learning"


def find_course(client: MlflowClient, experiment_name: str, identity: str, rollbacks: int) -> Run | None:
    """Returns the MLflow run with the steps that the run `identity` made after so many rollbacks, if it is there.

    A run directory that began on that course, as after a takeover from S3, has them in its first.
    """
    later = _find(client, experiment_name, f"{identity}-{rollbacks}") if rollbacks else None
    return later or _find(client, experiment_name, identity)


def _search(client: MlflowClient, experiment: str, identity: str) -> list[Run]:
    """Returns the runs that have this ``k3.id``, oldest first."""
    runs = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{identity}'")
    return sorted(runs, key=lambda run: (float(run.data.tags.get(_CREATED_TAG, 0)), run.info.run_id))
