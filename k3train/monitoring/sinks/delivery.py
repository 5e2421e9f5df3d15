"""Delivers the metrics log to one sink, and keeps in ``sinks/NAME.json`` how far the sink has stored it.

A sink may buffer, so there are two cursors: how far it has been given the log, and how far it has stored it. After a
failure, delivery starts again from the second.
"""

from __future__ import annotations

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass

import numpy as np

from k3train.config import Config
from k3train.config.serialize import as_dict
from k3train.monitoring.goodput import TimeBreakdown, goodput_metrics
from k3train.monitoring.history import RunHistory
from k3train.monitoring.metric_names import named_metrics
from k3train.monitoring.sinks.base import RunInfo
from k3train.monitoring.sinks.registry import SinkSpec
from k3train.monitoring.sinks.worker import SinkError, SinkRaised, SinkWorker
from k3train.monitoring.state import state_of
from k3train.rundir import RunDir
from k3train.rundir.journal import Entry
from k3train.rundir.model_stats import interval
from k3train.storage import locate
from k3train.storage.records import UNREADABLE, Count, RecordFormat, as_record

_FORMAT = RecordFormat(version=1)
_FLUSH_SECONDS = 1.0


@dataclass(frozen=True)
class Cursor:
    """A position in the metrics log."""

    offset: Count = 0
    """The byte after the last record that was handled."""
    branch: Count = 0  # The course: the number of rollbacks so far.
    """The number of rollbacks before the last step that was delivered."""
    step: Count = 0
    """The last step that was delivered. A step that is re-run after a restart is not delivered again."""


class SinkDelivery:
    """Calls one sink with the records that it lacks. After any error, the next `deliver` starts a new worker."""

    def __init__(self, run: RunDir, config: Config, spec: SinkSpec) -> None:
        self._run = run
        self._config = config
        self._spec = spec
        self._public_config = as_dict(config)
        self._file = locate(run.path / "sinks" / f"{spec.name}.json")
        # A cursor is valid for one run and one set of options. Other options may name a destination that is empty.
        self._destination = {
            "id": run.identity().id,
            "options": self._public_config["monitoring"]["sinks"][spec.index]["options"],
        }
        self._history = RunHistory(run)
        self._goodput: dict[tuple[int, int], dict[str, float]] = {}  # By course and step.
        self._worker: SinkWorker | None = None
        self._open_course: int | None = None  # The course for which the sink has been started.
        self._stored = self._read_cursor()  # How far the sink has stored the log.
        self._logged = self._stored  # How far it has been given the log.

    def deliver(self, *, close: bool) -> None:
        """Gives the sink all new steps. With `close`, it then closes the sink and ends its worker."""
        try:
            self._log_new_records()
            if close:
                self._close_sink()
                self._end_worker()
        except BaseException:
            self._end_worker()
            raise

    def _log_new_records(self) -> None:
        end = self._run.metrics.size()
        if end < self._logged.offset:  # A power cut has shortened the log. Read it again, and skip by step number.
            self._logged = Cursor(0, self._logged.branch, self._logged.step)
        flushed_at = time.monotonic()
        has_logged = False
        for record, offset in self._run.metrics.read(self._logged.offset):
            position = (record.get("branch", 0), record["step"])
            delivered = (self._logged.branch, self._logged.step)
            if position > delivered:
                self._log(record)
                has_logged = True
            self._logged = Cursor(offset, *max(position, delivered))
            if has_logged and time.monotonic() - flushed_at >= _FLUSH_SECONDS:
                self._flush()
                flushed_at = time.monotonic()
                has_logged = False
            if offset >= end:  # A run that is faster than the sink must not keep this call going.
                break
        if has_logged:
            self._flush()

    def _log(self, record: Entry) -> None:
        course = record.get("branch", 0)
        metrics = named_metrics(record) | self._goodput_at(course, record["step"])
        worker = self._started_worker(course)
        try:
            worker.log(record["step"], metrics)
        except SinkRaised:
            # Keeps the steps before this one, so that the retry repeats none of them.
            with suppress(SinkError):
                self._flush()
                self._close_sink()
            raise

    def _started_worker(self, course: int) -> SinkWorker:
        """Returns the worker, with an instance of the sink that has been started for `course`."""
        if self._worker is None:
            self._worker = SinkWorker(self._spec)
        if self._open_course != course:
            self._flush()
            self._close_sink()
            run_id = self._destination["id"]
            self._worker.start(RunInfo(self._config.run.name, run_id, self._run.path, self._public_config, course))
            self._open_course = course
        return self._worker

    def _flush(self) -> None:
        if self._worker and self._open_course is not None:
            self._worker.flush()
            if self._worker.is_stored_on_flush:
                self._store_cursor()

    def _close_sink(self) -> None:
        if self._worker and self._open_course is not None:
            self._worker.close()
            self._open_course = None
            self._store_cursor()

    def _end_worker(self) -> None:
        """Ends the worker, and goes back to the first step that the sink has not stored."""
        if self._worker:
            self._worker.terminate()
        self._worker = None
        self._open_course = None
        self._logged = self._stored

    def _goodput_at(self, course: int, step: int) -> dict[str, float]:
        """Returns the ``goodput/`` metrics up to a step. Like MLflow, sinks get them only at intervals."""
        total_steps = self._config.train.steps
        every = interval(total_steps)
        if step % every and step != total_steps:
            return {}
        if (course, step) not in self._goodput:
            # One pass over the history serves this step and all later ones, which a sink that is far behind needs.
            history = self._history.update()
            breakdown = TimeBreakdown(history, state_of(self._run), total_steps)
            steps = history.columns["step"]
            courses = history.columns["branch"]
            is_due = (steps % every == 0) | (steps == total_steps)
            is_ahead = (courses > course) | (steps >= step)
            rows = np.flatnonzero(is_due & is_ahead & ~breakdown.rerun)
            self._goodput = defaultdict(dict)
            for row, metrics in zip(rows, goodput_metrics(history, breakdown, rows), strict=True):
                self._goodput[int(courses[row]), int(steps[row])] = metrics
        return self._goodput[course, step]

    def _read_cursor(self) -> Cursor:
        """Returns the stored cursor, or the start of the log if there is none that is readable and for this sink."""
        with suppress(*UNREADABLE):
            stored = _FORMAT.read(self._file)
            if all(stored.get(key) == value for key, value in self._destination.items()):
                return as_record(stored, Cursor, self._file)
        return Cursor()

    def _store_cursor(self) -> None:
        self._stored = self._logged
        with suppress(OSError):  # On a full disk delivery goes on, and the next sidecar repeats some steps.
            self._run.check_mounted()
            _FORMAT.write(self._file, self._destination | asdict(self._stored))
