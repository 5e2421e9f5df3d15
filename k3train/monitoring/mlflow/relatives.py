"""Links a run's first MLflow run to that of its ``mlflow.group``, and a branch's to its parent's."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from k3train.errors import InputError
from k3train.monitoring.format import one_line
from k3train.monitoring.mlflow.labels import markdown_text, with_note
from k3train.monitoring.mlflow.run import PARENT_TAG, MlflowRun, find_course, group_run, relative_url
from k3train.rundir import RunDir
from k3train.rundir.parent import read_parent

if TYPE_CHECKING:
    from mlflow.entities import Run

_GROUP_TAG = "k3.group"
_PARENT_RUN_TAG = "k3.parent_run"
_SEARCH_SECONDS = 60.0  # Between two searches for a parent that has not reached this MLflow yet.


class Relatives:
    """The links of `mlflow_run`, which is that of `run`. It is nested under its group, or else under its parent."""

    def __init__(self, run: RunDir, mlflow_run: MlflowRun, experiment_id: str) -> None:
        self._run = run
        self._mlflow_run = mlflow_run
        self._experiment_id = experiment_id
        self._parent = read_parent(run)
        self._searched_at = -math.inf

    def send(self, group: str | None) -> None:
        mlflow_run = self._mlflow_run
        if group != mlflow_run.tags.get(_GROUP_TAG):
            self._join(group)
        if parent := self._parent:
            mlflow_run.set_tags(
                {
                    "k3.parent": one_line(parent.name),
                    "k3.parent_dir": one_line(parent.dir),
                    "k3.parent_step": parent.step,
                    "k3.changes.from_parent": one_line(parent.changes, 4000) or None,
                }
            )
            if _PARENT_RUN_TAG not in mlflow_run.tags and time.monotonic() - self._searched_at > _SEARCH_SECONDS:
                self._searched_at = time.monotonic()
                self._link_parent(parent.name, parent.step, nest=group is None)

    def _join(self, group: str | None) -> None:
        mlflow_run = self._mlflow_run
        if group:
            groups_run = group_run(mlflow_run.client, self._experiment_id, group, self._run.identity().time)
            mlflow_run.set_tags({PARENT_TAG: groups_run.id, _GROUP_TAG: group})
            return
        for tag in (PARENT_TAG, _PARENT_RUN_TAG, _GROUP_TAG):  # A branch is then linked to its parent afresh.
            mlflow_run.delete_tag(tag)
        self._searched_at = -math.inf

    def _link_parent(self, name: str, step: int, *, nest: bool) -> None:
        found = self._find_parent()
        if found is None:
            return
        info = found.info
        link = f"A branch of [{markdown_text(name)}]({relative_url(info.experiment_id, info.run_id)}) at step {step}."
        tags = with_note(self._mlflow_run, link) | {_PARENT_RUN_TAG: info.run_id}
        if nest and info.experiment_id == self._experiment_id:
            tags[PARENT_TAG] = info.run_id
        self._mlflow_run.set_tags(tags)

    def _find_parent(self) -> Run | None:
        parent = self._parent
        if not (parent and parent.id):
            return None
        return find_course(self._mlflow_run.client, parent.experiment, parent.id, parent.rollbacks)

    def missing_parent(self) -> RunDir | None:
        """Returns the parent's run directory, if that is still in its place and MLflow does not have it."""
        with suppress(InputError, OSError):
            if self._parent and self._find_parent() is None:
                run = RunDir.open(self._parent.dir)
                return run if run.identity().id == self._parent.id else None
        return None
