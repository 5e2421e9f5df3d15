"""Copies a run's journals into one MLflow run.

How far it has come is a tag of that run, and every point has the journal's own timestamp, which MLflow stores once
however often it is sent. So any process, on any machine, may take over at any time, and nothing is lost or doubled.
"""

from __future__ import annotations

import itertools
import json
import time
from typing import TYPE_CHECKING, Any

from k3train.config.loader import from_dict
from k3train.config.saving import as_yaml, describe, differences, flatten
from k3train.monitoring.tracking import artifact_root, connect
from k3train.rundir import RunDir
from k3train.rundir.checkpoints import committed
from k3train.rundir.journal import Entry
from k3train.rundir.lease import attempt_folder, latest_attempt
from k3train.storage import locate

if TYPE_CHECKING:
    from mlflow.entities import Metric

METRIC_NAMES = {
    "loss": "loss/train",
    "val_loss": "loss/validation",
    "mtp_loss": "loss/mtp",
    "grad_norm": "optimizer/grad_norm",
    "lr": "optimizer/lr",
    "max_attention_score": "optimizer/max_attention_score",
    "tokens_per_second": "speed/tokens_per_second",
    "mfu": "speed/mfu",
    "seconds": "speed/step_seconds",
    "expert_load": "experts/load_max_over_mean",
    "idle_experts": "experts/idle_share",
    "expert_rank_load": "experts/rank_load_max_over_mean",
    "tokens_seen": "data/tokens_seen",
    "seq_len": "data/seq_len",
}
_STATUS = {
    "running": "RUNNING",
    "restarted": "RUNNING",
    "finished": "FINISHED",
    "stopped": "KILLED",
    "requeued": "SCHEDULED",
    "failed": "FAILED",
}
_ID_TAG, _CURSOR_TAG = "k3.id", "k3.cursor"
_LINES_AT_ONCE = 500
_LONGEST_VALUE = 5000


class Mirror:
    def __init__(self, run: RunDir, uri: str) -> None:
        self._run, self._client = run, connect(uri)
        found = self._find_or_create(uri)
        self.run_id, self.experiment_id = found.info.run_id, found.info.experiment_id
        self._tags: dict[str, str] = dict(found.data.tags)
        self._status: str = found.info.status
        self._has_parameters = bool(found.data.params)
        # The journal's offset, the highest step sent, and the last attempt whose config was sent.
        self._cursor: dict[str, int] = json.loads(self._tags.get(_CURSOR_TAG, '{"offset": 0, "step": 0, "attempt": 0}'))
        self._first_losses: dict[int, Any] | None = None

    def page(self, server: str) -> str:
        return f"{server.rstrip('/')}/#/experiments/{self.experiment_id}/runs/{self.run_id}/model-metrics"

    def _find_or_create(self, uri: str) -> Any:
        from mlflow.exceptions import MlflowException

        config, identity, client = self._run.config(), self._run.identity(), self._client
        name = config.mlflow.experiment
        if client.get_experiment_by_name(name) is None:
            try:
                client.create_experiment(name, artifact_root(uri))
            except MlflowException:
                if client.get_experiment_by_name(name) is None:  # Otherwise another run made it at the same moment.
                    raise
        experiment: Any = client.get_experiment_by_name(name)

        def ours() -> list[Any]:
            matches = client.search_runs([experiment.experiment_id], f"tags.`{_ID_TAG}` = '{identity['id']}'")
            return sorted(matches, key=lambda match: (float(match.data.tags.get("k3.created", 0)), match.info.run_id))

        if not ours():
            tags = {_ID_TAG: identity["id"], "k3.created": str(time.time())}
            client.create_run(experiment.experiment_id, int(1000 * identity["time"]), tags, config.run.name)
        first, *duplicates = ours()
        for duplicate in duplicates:  # Two mirrors began at once.
            client.delete_run(duplicate.info.run_id)
        return first

    def sync(self) -> None:
        """Sends what is new."""
        from mlflow.entities import RunTag

        # Read first, so that MLflow never shows an end before the last step.
        attempt = latest_attempt(self._run)
        self._send_configs(attempt.number if attempt else 0)
        while lines := list(itertools.islice(self._run.metrics.read(self._cursor["offset"]), _LINES_AT_ONCE)):
            cursor = self._cursor | {"offset": lines[-1][1]}
            metrics = []
            for line, _ in lines:
                metrics += self._points(line, replayed=line["step"] <= cursor["step"])
                cursor["step"] = max(cursor["step"], line["step"])
            self._client.log_batch(self.run_id, metrics=metrics)
            self._advance(cursor)

        checkpoints = committed(self._run)
        tags = {
            "k3.run_dir": self._run.path,
            "k3.attempt": attempt and attempt.number,
            "k3.slurm_job": attempt and attempt.job,
            "k3.checkpoint_step": checkpoints[-1].step if checkpoints else None,
        }
        if changed := {k: str(v) for k, v in tags.items() if v is not None and self._tags.get(k) != str(v)}:
            self._client.log_batch(self.run_id, tags=[RunTag(key, value) for key, value in changed.items()])
            self._tags |= changed

        dead = attempt and attempt.state == "running" and not attempt.is_live()
        status = "FAILED" if dead else _STATUS[attempt.state] if attempt else "SCHEDULED"
        if status != self._status:
            if attempt and status not in ("RUNNING", "SCHEDULED"):
                self._client.set_terminated(self.run_id, status, int(1000 * attempt.heartbeat))
            else:
                self._client.update_run(self.run_id, status)
            self._status = status

    def _advance(self, cursor: dict[str, int]) -> None:
        self._client.set_tag(self.run_id, _CURSOR_TAG, json.dumps(cursor))
        self._cursor = cursor

    def _points(self, line: Entry, *, replayed: bool) -> list[Metric]:
        """A step keeps its first values. A replay that gives another loss is charted apart, under its attempt."""
        from mlflow.entities import Metric

        names = METRIC_NAMES
        if replayed:
            if self._first_losses is None or line["step"] not in self._first_losses:
                self._first_losses = self._earliest_losses(line["step"])
            if self._first_losses[line["step"]] == line["loss"]:
                return []
            names = {"loss": f"replay/attempt_{line['attempt']}/loss"}
        values = {name: float("nan") if line[key] is None else line[key] for key, name in names.items() if key in line}
        return [Metric(name, value, int(1000 * line["time"]), line["step"]) for name, value in values.items()]

    def _earliest_losses(self, first_step: int) -> dict[int, Any]:
        losses: dict[int, Any] = {}
        for line, _ in self._run.metrics.read():
            if line["step"] >= first_step:
                losses.setdefault(line["step"], line["loss"])
        return losses

    def _send_configs(self, attempts: int) -> None:
        """MLflow refuses to change a parameter, so the first attempt's are the parameters and changes are tags."""
        from mlflow.entities import Param

        before = None
        for number in (
            range(max(self._cursor["attempt"], 1), attempts + 1) if self._cursor["attempt"] < attempts else ()
        ):
            file = locate(attempt_folder(self._run, number) / "config.json")
            if not file.is_file():
                continue
            values = file.read_json()
            if not self._has_parameters:
                flat = flatten(values).items()
                self._client.log_batch(
                    self.run_id, params=[Param(k, str(v)[:_LONGEST_VALUE]) for k, v in flat if v is not None]
                )
                self._has_parameters = True
            if before is not None and (changes := differences(before, values)):
                self._client.set_tag(self.run_id, f"k3.changes.attempt_{number}", describe(changes)[:_LONGEST_VALUE])
            before = values
            if number > self._cursor["attempt"]:
                self._client.log_text(self.run_id, as_yaml(from_dict(values)), "config.yaml")
                self._advance(self._cursor | {"attempt": number})
