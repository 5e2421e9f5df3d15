"""One MLflow run. A training run has one, and another for each rollback, so that no chart goes backwards."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from k3train.config.serialize import flatten
from k3train.errors import K3Error
from k3train.monitoring.mlflow.metrics import FIRST_GROUP, SAVES_GROUP, Point, with_first_group

if TYPE_CHECKING:
    from mlflow import MlflowClient

_ID_TAG = "k3.id"
LONGEST_VALUE = 5000


def experiment_id(client: MlflowClient, name: str, artifact_root: str | None) -> str:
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
    """Finds the run whose tag is `identity`, or creates it. It sends only what differs from what MLflow has."""

    def __init__(self, client: MlflowClient, experiment: str, identity: str, name: str, began: float) -> None:
        self.client = client

        def ours() -> list[Any]:
            matches = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{identity}'")
            return sorted(matches, key=lambda match: (float(match.data.tags.get("k3.created", 0)), match.info.run_id))

        if not (found := ours()):
            tags = {_ID_TAG: identity, "k3.created": str(time.time())}
            created = client.create_run(experiment, int(1000 * began), tags, name)
            found = ours() or [created]  # A search can lag behind.
        for duplicate in found[1:]:  # Two mirrors began at once.
            client.delete_run(duplicate.info.run_id)
        self.id: str = found[0].info.run_id
        self._unordered: dict[str, set[tuple[int, int]]] = {}  # By key: each stored point's step and timestamp.
        self._take(found[0])

    def _take(self, found: Any) -> None:
        self.tags: dict[str, str] = dict(found.data.tags)
        self._status = found.info.status
        self._parameters = set(found.data.params)
        self._last_steps = {metric.key: metric.step for metric in found.data.to_proto().metrics}
        # In a run that an earlier release began, the first group's charts would lack their beginning.
        keys = found.data.metrics
        self._has_first_group = "loss/train" not in keys or any(key.startswith(FIRST_GROUP) for key in keys)
        self._ended: int | None = found.info.end_time

    def refresh(self) -> None:
        """Another process may have been at it."""
        self._take(self.client.get_run(self.id))

    def tag(self, tags: Mapping[str, object]) -> None:
        from mlflow.entities import RunTag

        texts = {key: str(value)[:LONGEST_VALUE] for key, value in tags.items() if value is not None}
        if changed := {key: text for key, text in texts.items() if self.tags.get(key) != text}:
            self.client.log_batch(self.id, tags=[RunTag(key, text) for key, text in changed.items()])
            self.tags |= changed

    def untag(self, key: str) -> None:
        if self.tags.pop(key, None) is not None:
            self.client.delete_tag(self.id, key)

    def log(self, points: Sequence[Point]) -> None:
        """Sends the points that MLflow lacks. Servers before 3.10 refuse a large batch that repeats one."""
        from mlflow.entities import Metric

        points = with_first_group(points) if self._has_first_group else points
        if new := [point for point in dict.fromkeys(points) if not self._has(point)]:
            self.client.log_batch(self.id, metrics=[Metric(*point) for point in new])
        for point in new:
            self._last_steps[point.key] = max(point.step, self._last_steps.get(point.key, point.step))
            self._unordered.get(point.key, set()).add((point.step, point.timestamp))

    def _has(self, point: Point) -> bool:
        """Points are sent in the order of their steps, apart from those of saves: an older step may be saved later."""
        if point.step > self._last_steps.get(point.key, -1):
            return False
        if not point.key.startswith(SAVES_GROUP):
            return True
        if point.key not in self._unordered:
            history = self.client.get_metric_history(self.id, point.key)
            self._unordered[point.key] = {(stored.step, stored.timestamp) for stored in history}
        return (point.step, point.timestamp) in self._unordered[point.key]

    def offer_parameters(self, config: dict[str, Any]) -> None:
        """MLflow refuses to change a parameter, so the first that come stay. Those of a failed send are completed."""
        from mlflow.entities import Param

        offered = [
            Param(key, str(value)[:LONGEST_VALUE]) for key, value in flatten(config).items() if value is not None
        ]
        stored = len(self._parameters)
        if stored < len(offered) and self._parameters == {parameter.key for parameter in offered[:stored]}:
            self.client.log_batch(self.id, params=offered[stored:])
            self._parameters = {parameter.key for parameter in offered}

    def set_status(self, status: str, ended: float) -> None:
        if status in ("RUNNING", "SCHEDULED"):
            if status != self._status:
                self.client.update_run(self.id, status)
        elif (status, int(1000 * ended)) != (self._status, self._ended):
            self.client.set_terminated(self.id, status, int(1000 * ended))
            self._ended = int(1000 * ended)
        self._status = status
