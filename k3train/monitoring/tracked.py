"""One MLflow run. A training run has one, and another for each rollback, so that no chart goes backwards."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from k3train.config.saving import flatten
from k3train.errors import K3Error
from k3train.monitoring.points import FIRST_GROUP, Point, with_first_group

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


class Tracked:
    """Finds the run whose tag is `identity`, or creates it. It sends only what differs from what MLflow has."""

    def __init__(self, client: MlflowClient, experiment: str, identity: str, name: str, began: float) -> None:
        self.client = client

        def ours() -> list[Any]:
            matches = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{identity}'")
            return sorted(matches, key=lambda match: (float(match.data.tags.get("k3.created", 0)), match.info.run_id))

        if not (found := ours()):
            client.create_run(experiment, int(1000 * began), {_ID_TAG: identity, "k3.created": str(time.time())}, name)
            found = ours()
        for duplicate in found[1:]:  # Two mirrors began at once.
            client.delete_run(duplicate.info.run_id)
        self.id: str = found[0].info.run_id
        self._take(found[0])

    def _take(self, found: Any) -> None:
        self.tags: dict[str, str] = dict(found.data.tags)
        self._status, self._has_parameters = found.info.status, bool(found.data.params)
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
        from mlflow.entities import Metric

        if points:
            points = with_first_group(points) if self._has_first_group else points
            self.client.log_batch(self.id, metrics=[Metric(*point) for point in points])

    def offer_parameters(self, config: dict[str, Any]) -> None:
        """MLflow refuses to change a parameter, so the first that come stay."""
        from mlflow.entities import Param

        if not self._has_parameters:
            flat = flatten(config).items()
            self.client.log_batch(self.id, params=[Param(k, str(v)[:LONGEST_VALUE]) for k, v in flat if v is not None])
            self._has_parameters = True

    def set_status(self, status: str, ended: float) -> None:
        if status in ("RUNNING", "SCHEDULED"):
            if status != self._status:
                self.client.update_run(self.id, status)
        elif (status, int(1000 * ended)) != (self._status, self._ended):
            self.client.set_terminated(self.id, status, int(1000 * ended))
            self._ended = int(1000 * ended)
        self._status = status
