"""Copies a run's metrics log, event log and files into MLflow.

The cursor, which says how far the copy has got, is a tag of the first MLflow run, and points that MLflow already has
are skipped. So any process on any machine can take over at any time, and nothing is lost or sent twice.

A course is the stretch of a run between two rollbacks. Its number, from 0, is stored under the key ``branch``. Each has
its own MLflow run, so that no chart goes backwards. That of course 0 is the root. An attempt is one start of the run.
"""

from __future__ import annotations

import itertools
import json
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np

from k3train.checkpoint.store.tiers import committed
from k3train.config.loader import from_dict
from k3train.config.secrets import redact
from k3train.config.serialize import as_dict, changes_since, describe, without_private_values
from k3train.errors import K3Error
from k3train.monitoring.event_text import safe_event_text
from k3train.monitoring.format import one_line
from k3train.monitoring.goodput import TimeBreakdown
from k3train.monitoring.history import RunHistory
from k3train.monitoring.metric_names import GOODPUT
from k3train.monitoring.mlflow import artifacts, metrics
from k3train.monitoring.mlflow.client import artifact_root, connect, databricks_host, is_server
from k3train.monitoring.mlflow.labels import send_labels, with_note
from k3train.monitoring.mlflow.relatives import Relatives
from k3train.monitoring.mlflow.run import PARENT_TAG, MlflowRun, find_or_create_experiment, relative_url
from k3train.monitoring.mlflow.tags import attempt_tags, dataset_inputs
from k3train.monitoring.mlflow.url import save_mlflow_url
from k3train.monitoring.report.report import Report
from k3train.monitoring.score_points import ScoreSender
from k3train.monitoring.shared_database import share_database
from k3train.monitoring.state import RunState, state_of
from k3train.rundir import RunDir
from k3train.rundir.events import (
    ChangeFailed,
    CodeChanged,
    ConfigChanged,
    JobEnding,
    Profiled,
    RolledBack,
    Saved,
    StacksSaved,
    Start,
)
from k3train.rundir.journal import Journal, Record
from k3train.rundir.lease import Attempt, attempt_folder, latest_attempt
from k3train.rundir.model_stats import interval
from k3train.rundir.samples import read_samples, sampled_steps
from k3train.storage import locate
from k3train.storage.records import as_record

_MLFLOW_STATUS = {
    "queued": "SCHEDULED",
    "running": "RUNNING",
    "stalled": "RUNNING",
    "finished": "FINISHED",
    "stopped": "KILLED",
    "failed": "FAILED",
}
_CURSOR_TAG = "k3.cursor"
_RECORDS_PER_BATCH = 500
# How often the report of a run that goes on is drawn again: if there is a new event, and if there are only new steps.
_REDRAW_AFTER_EVENT_SECONDS = 30.0
_REDRAW_AFTER_STEPS_SECONDS = 300.0


@dataclass(frozen=True)
class _Cursor:
    """How much of the run has been sent to MLflow. It is stored as JSON, so the fields' names must not change."""

    offset: int = 0  # In the metrics log, in bytes.
    events: int = 0  # The offset in the event log.
    branch: int = 0  # The newest course.
    step: int = 0  # That course's highest step.
    attempt: int = 0  # The last attempt whose config was sent.
    datasets: int = 0  # The last attempt whose datasets were sent.
    attached: int = 0  # The number of events whose traces or stack dumps were uploaded.
    sampled: int = 0  # The last step whose sample rollouts were uploaded.
    sampled_on: int = 0  # The newest course at the time of that upload.


@dataclass(frozen=True)
class _Rollback:
    """What MLflow shows of a rollback."""

    step: int  # The step that it went back to.
    time: float
    skip: list[int] | None = None  # The first and the last step whose batches are skipped.
    reason: str | None = None


class _ReportInputs(NamedTuple):
    """What the report depends on. It is drawn again only if one of these has changed."""

    record_count: int
    event_count: int
    state: str


class MlflowSync:
    """Brings MLflow at `uri` up to date with a run directory, at each call of `sync`.

    `state` returns the run's state, and may know more than the run directory does, by asking Slurm.
    `run_id` is the id of the MLflow run of the newest course. Each rollback begins a course.
    """

    def __init__(self, run: RunDir, uri: str, state: Callable[[RunDir], RunState] = state_of) -> None:
        self._run = run
        self._uri = uri
        self._get_state = state
        self._client = connect(uri)
        self._config = run.config()
        self._history = RunHistory(run)
        self._scores = ScoreSender(run)
        self.experiment_id = find_or_create_experiment(self._client, self._config.mlflow.experiment, artifact_root(uri))
        self._course_runs: dict[int, MlflowRun] = {}
        self._root = self._run_of_course(0)
        self._relatives = Relatives(run, self._root, self.experiment_id)
        self.run_id = self._root.id
        self._cursor = _Cursor()
        self._config_stamp: tuple[int, int] | None = None
        self._last_goodput_row = -1
        self._drawn_inputs: _ReportInputs | None = None
        self._drawn_at = -math.inf

    def sync(self) -> None:
        """Sends what is new. Files go last, so that a failing artifact store does not hold up the charts."""
        # The state is read first, so that MLflow never shows an end before the last step.
        state = self._get_state(self._run)
        attempt = latest_attempt(self._run)
        self._history.update()
        self._root.refresh()
        self._cursor = as_record(json.loads(self._root.tags.get(_CURSOR_TAG, "{}")), _Cursor, _CURSOR_TAG)
        self._reload_config()
        newest = self._link_courses()
        self._relatives.send(self._config.mlflow.group)
        for mlflow_run in self._course_runs.values():
            send_labels(mlflow_run, self._config.mlflow)
        self._send_configs(attempt.number if attempt else 0, newest)
        self._send_change_events()
        self._send_steps()
        self._send_checkpoints()
        self._scores.send(self._run_of_course)
        self._send_goodput(state)
        self._send_state(newest, self._expected_state(state, attempt), attempt)
        self._send_report(newest, state)
        self._send_event_files()
        if self._config.rl.tasks:
            self._send_samples(newest)
        share_database(self._config, [mlflow_run.id for mlflow_run in self._course_runs.values()])

    def bring_parent(self) -> None:
        """Sends a branch's parent too, if `uri` is a database that lacks it. No Slurm job writes to such a one."""
        parent = None if is_server(self._uri) else self._relatives.missing_parent()
        if parent:
            with suppress(K3Error):  # Without it, the branch still has its tags.
                parents_sync = MlflowSync(parent, self._uri)
                parents_sync.bring_parent()
                parents_sync.sync()

    def send_scores(self) -> None:
        """Sends only the benchmark scores, as a side job does when it has made some."""
        self._history.update()
        self._scores.send(self._run_of_course)

    def page(self, server: str) -> str:
        """Returns the URL of the run's page on `server`."""
        if server.startswith("databricks"):
            return f"{databricks_host(server)}/ml/experiments/{self.experiment_id}/runs/{self.run_id}"
        return f"{server.partition('?')[0].rstrip('/')}/{self._relative_url(self.run_id)}"

    def _relative_url(self, run_id: str) -> str:
        return relative_url(self.experiment_id, run_id)

    def _reload_config(self) -> None:
        """Reads the config again if its file has changed."""
        file = self._run.config_file.stat()
        if (file.st_ino, file.st_mtime_ns) != self._config_stamp:
            self._config = self._run.config()
            self._config_stamp = (file.st_ino, file.st_mtime_ns)

    def _advance_cursor(self, **fields: int) -> None:
        cursor = replace(self._cursor, **fields)
        self._root.set_tags({_CURSOR_TAG: json.dumps(asdict(cursor))})
        self._cursor = cursor

    def _rollbacks(self) -> dict[int, _Rollback]:
        """Returns the rollbacks, keyed by the course that each began.

        If a rollback's event is lost, the time of the course's first step stands in for the rollback's.
        """
        events = {event.branch: event for event in self._history.events if isinstance(event, RolledBack)}
        columns = self._history.columns
        rollbacks = {}
        for course, step in sorted(self._history.rollback_targets().items()):
            if event := events.get(course):
                rollbacks[course] = _Rollback(step, event.time, list(event.skip) if event.skip else None, event.reason)
            else:
                first_row = np.argmax(columns["branch"] == course)
                rollbacks[course] = _Rollback(step, float(columns["time"][first_row]))
        return rollbacks

    def _run_of_course(self, course: int) -> MlflowRun:
        """Returns a course's MLflow run, which it creates if there is none."""
        if course in self._course_runs:
            return self._course_runs[course]
        identity = self._run.identity()
        name = self._config.run.name
        if course == 0:
            mlflow_run = MlflowRun(self._client, self.experiment_id, identity.id, name, identity.time)
        elif rollback := self._rollbacks().get(course):
            name = f"{name} (rollback {course})"
            mlflow_run = MlflowRun(self._client, self.experiment_id, f"{identity.id}-{course}", name, rollback.time)
        else:  # This run directory began on that course, as after a takeover from S3.
            mlflow_run = self._root
        self._course_runs[course] = mlflow_run
        return mlflow_run

    def _run_at(self, timestamp: float) -> MlflowRun:
        """Returns the MLflow run of the course that was the newest at that time."""
        return self._run_of_course(_course_at(timestamp, self._rollbacks()))

    def _link_courses(self) -> MlflowRun:
        """Ends the MLflow run of each course that a rollback left, and links it to the next. Returns the newest run."""
        old = self._root
        for course, rollback in self._rollbacks().items():
            new = self._run_of_course(course)
            details = {"step": rollback.step, "skip": rollback.skip, "reason": rollback.reason, "of": old.id}
            new.set_tags(
                {f"k3.rollback_{name}": one_line(value) for name, value in details.items() if value is not None}
            )
            new.set_tags({PARENT_TAG: self._root.id, "k3.run_dir": self._run.path})
            if "k3.continued_in" not in old.tags:  # The notes are written only once, because people edit them too.
                back = (
                    f"A rollback to step {rollback.step} began this run, from [another]({self._relative_url(old.id)})."
                )
                onward = (
                    f"Rolled back to step {rollback.step}. It goes on in [a new run]({self._relative_url(new.id)})."
                )
                new.set_tags(with_note(new, back))
                old.set_tags(with_note(old, onward))
            old.set_tags({"k3.continued_in": new.id, "k3.state": "rolled back"})
            old.set_status("KILLED", rollback.time)
            old = new
        newest = old
        if newest is not self._root:
            newest.refresh()
        self.run_id = newest.id
        if self._uri.startswith(("http://", "https://")):
            save_mlflow_url(self._run, self.page(redact(self._uri)))
        return newest

    def _send_configs(self, last_attempt: int, newest: MlflowRun) -> None:
        """Sends each course's first config as its parameters, later changes as tags, and each attempt's datasets."""
        last_sent = min(self._cursor.attempt, self._cursor.datasets)
        # The last attempt that was sent is read again, to find what the next one changed.
        attempts = range(max(last_sent, 1), last_attempt + 1) if last_sent < last_attempt else ()
        previous_values = None
        for attempt in attempts:
            file = locate(attempt_folder(self._run, attempt) / "config.json")
            if not file.is_file():
                continue
            values = without_private_values(file.read_json(), str(self._run))
            mlflow_run = self._run_of_attempt(attempt)
            mlflow_run.log_parameters_once(values)
            changes = changes_since(previous_values, values) if previous_values is not None else None
            if changes:
                mlflow_run.set_tags({f"k3.changes.attempt_{attempt}": describe(changes)})
            if attempt > last_sent:
                self._client.log_inputs(mlflow_run.id, dataset_inputs(from_dict(values)))
                self._advance_cursor(attempt=max(attempt, self._cursor.attempt), datasets=attempt)
            previous_values = values
        # A course that began in the middle of an attempt got no config above. A run without this tag is new.
        if newest is not self._root and "k3.layout" not in newest.tags:
            newest.log_parameters_once(as_dict(self._config))
            self._client.log_inputs(newest.id, dataset_inputs(self._config))

    def _run_of_attempt(self, attempt: int) -> MlflowRun:
        """Returns the MLflow run of the course on which an attempt began."""
        columns = self._history.columns
        courses = columns["branch"][columns["attempt"] == attempt]
        if len(courses):
            return self._run_of_course(int(courses[0]))
        starts = (event.time for event in self._history.events if isinstance(event, Start) and event.attempt == attempt)
        return self._run_at(next(starts, math.inf))

    def _send_change_events(self) -> None:
        for event in self._history.events:
            if isinstance(event, CodeChanged):
                self._run_at(event.time).set_tags({f"k3.code_changes.attempt_{event.attempt}": safe_event_text(event)})
            elif isinstance(event, ChangeFailed):
                tag = f"k3.failed_changes.attempt_{event.attempt}"
                self._run_at(event.time).set_tags({tag: safe_event_text(event)})
            elif isinstance(event, ConfigChanged) and event.users:
                self._run_at(event.time).set_tags({f"k3.live_changes.attempt_{event.attempt}": safe_event_text(event)})

    def _send_steps(self) -> None:
        for records, offset in _read_batches(self._run.metrics, self._cursor.offset):
            self._history.update()
            course = self._cursor.branch
            highest_step = self._cursor.step
            points: dict[int, list[metrics.Point]] = defaultdict(list)  # By course.
            for record in records:
                if "loss" not in record:
                    continue
                if record.get("branch", 0) != course:
                    course = record.get("branch", 0)
                    highest_step = 0
                if record["step"] > highest_step:
                    points[course] += metrics.step_points(record)
                    highest_step = record["step"]
                else:
                    points[course] += metrics.rerun_points(record, self._history)
            self._log_by_course(points)
            self._advance_cursor(offset=offset, branch=course, step=highest_step)

    def _send_checkpoints(self) -> None:
        for events, offset in _read_batches(self._run.events, self._cursor.events):
            rollbacks = self._rollbacks()
            points: dict[int, list[metrics.Point]] = defaultdict(list)  # By course.
            for event in events:
                if isinstance(event, Saved):
                    points[_course_at(event.time, rollbacks)] += metrics.checkpoint_points(event)
            self._log_by_course(points)
            self._advance_cursor(events=offset)

    def _log_by_course(self, points: dict[int, list[metrics.Point]]) -> None:
        for course, course_points in points.items():
            self._run_of_course(course).log_points(course_points)

    def _send_goodput(self, state: RunState) -> None:
        """Sends goodput at regular steps, and at the last step of a run that has ended.

        Later records can change the category of earlier time. So a step that MLflow already has keeps its values.
        """
        steps = self._history.columns["step"]
        courses = self._history.columns["branch"]
        due_rows = np.flatnonzero(steps % interval(self._config.train.steps) == 0)
        if len(steps) and not state.is_live:
            due_rows = np.union1d(due_rows, [len(steps) - 1])
        due_rows = due_rows[due_rows > self._last_goodput_row]
        if not len(due_rows):
            return
        breakdown = TimeBreakdown(self._history, state, self._config.train.steps)
        for course in np.unique(courses[due_rows]).tolist():
            mlflow_run = self._run_of_course(course)
            stored_steps = [point.step for point in self._client.get_metric_history(mlflow_run.id, GOODPUT)]
            is_new = ~breakdown.rerun[due_rows] & ~np.isin(steps[due_rows], stored_steps)
            rows = due_rows[(courses[due_rows] == course) & is_new]
            mlflow_run.log_points(metrics.goodput_points(self._history, breakdown, rows))
        self._last_goodput_row = int(due_rows[-1])

    def _expected_state(self, state: RunState, attempt: Attempt | None) -> RunState:
        """Returns the state that the run is about to have, if Slurm is ending its job, and otherwise `state`.

        Such a job may be killed before it can record its end, and MLflow must not be left showing it as running.
        """
        ending = next((event for event in reversed(self._history.events) if isinstance(event, JobEnding)), None)
        if state.is_live and ending and attempt and ending.attempt == attempt.number:
            return RunState("stopped", "scancel") if ending.cancelled else RunState("queued")
        return state

    def _send_state(self, mlflow_run: MlflowRun, state: RunState, attempt: Attempt | None) -> None:
        """Sets the status, and the tags that describe the state, the newest checkpoint and the newest attempt."""
        tags: dict[str, object] = {"k3.run_dir": self._run.path, "k3.state": state.name}
        if checkpoints := committed(self._run):
            tags |= {"k3.checkpoint_step": checkpoints[-1].step, "k3.checkpoint": checkpoints[-1].folder}
        if attempt:
            tags |= attempt_tags(self._run, attempt, self._config)
        mlflow_run.set_tags(tags)
        if state.reason:
            mlflow_run.set_tags({"k3.reason": one_line(state.reason)})
        else:
            mlflow_run.delete_tag("k3.reason")
        is_unstarted = attempt is None and state.name == "stopped"
        ended = attempt.heartbeat if attempt else self._run.identity().time
        mlflow_run.set_status("SCHEDULED" if is_unstarted else _MLFLOW_STATUS[state.name], ended)

    def _send_report(self, mlflow_run: MlflowRun, state: RunState) -> None:
        """Draws and uploads the report: at intervals while the run goes on, and at once when it has ended."""
        inputs = _ReportInputs(len(self._history.columns["step"]), len(self._history.events), state.name)
        # A job that is being requeued has only seconds left, so it counts as going on.
        if not state.is_live and state.name != "queued":
            redraw_seconds = 0.0
        elif self._drawn_inputs and self._drawn_inputs.event_count == inputs.event_count:
            redraw_seconds = _REDRAW_AFTER_STEPS_SECONDS
        else:
            redraw_seconds = _REDRAW_AFTER_EVENT_SECONDS
        if inputs != self._drawn_inputs and time.monotonic() - self._drawn_at >= redraw_seconds:
            artifacts.upload_report(mlflow_run, Report(self._history, state))
            self._drawn_inputs = inputs
            self._drawn_at = time.monotonic()

    def _send_event_files(self) -> None:
        events = [event for event in self._history.events if isinstance(event, Profiled | StacksSaved)]
        for event in events[self._cursor.attached :]:
            artifacts.upload_event_files(self._run_at(event.time), self._run, event)
            self._advance_cursor(attached=self._cursor.attached + 1)

    def _send_samples(self, newest: MlflowRun) -> None:
        """Uploads the new sample rollouts.

        After a rollback, a step's file still holds the old course's samples until the new course rewrites it. The
        cursor does not move past such a file.
        """
        steps = self._history.columns["step"]
        if not len(steps):
            return
        targets = self._history.rollback_targets()
        newest_course = max(targets, default=0)
        new_targets = [step for course, step in targets.items() if course > self._cursor.sampled_on]
        last_sent = min([self._cursor.sampled, *new_targets])
        for step in sampled_steps(self._run):
            samples = read_samples(self._run, step) if last_sent < step <= steps[-1] else None
            if not samples:
                continue
            owner = self._run_at(samples.time)
            artifacts.upload_samples(owner, samples, self._config.run.name)
            if owner is newest or step <= targets.get(newest_course, 0):
                self._advance_cursor(sampled=step, sampled_on=newest_course)


def _course_at(timestamp: float, rollbacks: dict[int, _Rollback]) -> int:
    return max((course for course, rollback in rollbacks.items() if rollback.time <= timestamp), default=0)


def _read_batches(log: Journal[Record], offset: int) -> Iterator[tuple[list[Record], int]]:
    """Yields a log's records from byte `offset` in batches, each with the offset after it.

    It stops at the log's present end, so that a run that is faster than the server cannot keep a sync going.
    """
    end = log.size()
    while offset < end:
        batch = list(itertools.islice(log.read(offset), _RECORDS_PER_BATCH))
        if not batch:
            return
        _, offset = batch[-1]
        yield [record for record, _ in batch], offset
