"""Loads a run's metrics log and event log into memory, for the report and for goodput."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import orjson

from k3train.monitoring.primary_metric import POSTTRAINING_METRICS, has_rollouts
from k3train.rundir import RunDir
from k3train.rundir.events import Event, RolledBack, Saved
from k3train.rundir.journal import Entry, Journal, parse_line
from k3train.rundir.metrics_records import is_metrics_record

_BLOCK_BYTES = 1 << 18
_BY_DATASET = ("val_loss/", "val_bits_per_byte")  # How the keys of `RunHistory.validations` begin.
_INTEGER_COLUMNS = {"attempt": np.int32, "branch": np.int32, "stage": np.int32, "step": np.int64}
# The prefixes of the RL metrics whose names depend on the run: on its domains, its verifiers and its settings.
_RL_PREFIXES = ("reward/", "val_reward/", "reward_term/", "reward_part/", "val_reward_part/", "val_pass@")
_FLOAT64_COLUMNS = dict.fromkeys(("time", "seconds", "loss"), np.float64)
_FLOAT32_COLUMNS = dict.fromkeys(
    ("val_loss", "grad_norm", "lr", "tokens_per_second", "mfu", "expert_load", "global_batch"), np.float32
)
_COLUMN_TYPES: dict[str, Any] = {**_INTEGER_COLUMNS, **_FLOAT64_COLUMNS, **_FLOAT32_COLUMNS}


class Save(NamedTuple):
    """A checkpoint that was written."""

    step: int
    time: float
    stall: float  # The seconds for which training waited for it.


class RunHistory:
    """A run's metrics as numpy columns with a row for each record (about 70 bytes a step), and its events.

    A value that a record lacks is NaN, or 0 in an integer column. The `POSTTRAINING_METRICS`, and those of
    `_RL_PREFIXES`, get a column only in a run that has them.

    A step can have several rows, since restarts and rollbacks run steps again. The column ``attempt`` numbers the run's
    starts, ``branch`` counts the rollbacks so far, and ``stage`` is the training phase, not a pipeline stage.
    """

    def __init__(self, run: RunDir) -> None:
        self.run = run
        self.columns = {name: np.empty(0, dtype) for name, dtype in _COLUMN_TYPES.items()}
        # The rows and values of each dataset's validation metrics. Few steps have them, so they get no columns.
        self.validations: dict[str, tuple[list[int], list[float]]] = {}
        self.events: list[Event] = []  # All but saves, which can come every few steps.
        self.saves: dict[int, list[Save]] = {}  # By attempt. Uploads are left out, since no step waits for them.
        self._metrics_offset = 0
        self._events_offset = 0

    def update(self) -> RunHistory:
        """Reads what both logs have gained since the last call, and returns self."""
        self._read_metrics()
        self._read_events()
        return self

    def _read_metrics(self) -> None:
        chunks = {name: [column] for name, column in self.columns.items()}
        rows = len(self.columns["step"])
        for records, offset in _read_blocks(self.run.metrics, self._metrics_offset):
            self._metrics_offset = offset
            self._add_validations(records, rows)
            rows += len(records)
            for name in _optional_metrics_in(records) - chunks.keys():
                self.columns[name] = np.full(sum(map(len, chunks["step"])), np.nan, np.float32)
                chunks[name] = [self.columns[name]]
            with np.errstate(over="ignore"):
                for name, column_chunks in chunks.items():
                    column = _column(records, name)
                    if name in _INTEGER_COLUMNS:
                        column = np.nan_to_num(column)
                    column_chunks.append(column.astype(self.columns[name].dtype))
        for name in self.columns:
            column_chunks = chunks.pop(name)  # Frees each column's chunks before the next is joined.
            if len(column_chunks) > 1:
                self.columns[name] = np.concatenate(column_chunks)

    def _add_validations(self, records: list[Entry], first_row: int) -> None:
        validated = [(row, record) for row, record in enumerate(records, first_row) if "val_loss" in record]
        for row, record in validated:
            for key, value in record.items():
                if key.startswith(_BY_DATASET) and type(value) in (int, float):
                    rows, values = self.validations.setdefault(key, ([], []))
                    rows.append(row)
                    values.append(value)

    def _read_events(self) -> None:
        for event, offset in self.run.events.read(self._events_offset):
            self._events_offset = offset
            if not isinstance(event, Saved):
                self.events.append(event)
            elif event.tier != "remote":
                save = Save(event.step, event.time, event.stall_seconds or 0.0)
                self.saves.setdefault(event.attempt, []).append(save)

    def rollback_targets(self) -> dict[int, int]:
        """Returns, for each course that a rollback began, the step that the rollback went back to."""
        course = self.columns["branch"]
        step = self.columns["step"]
        # The first row begins no course: a run that was taken over from S3 can start on any.
        first_rows = np.flatnonzero(np.diff(course, prepend=course[:1]) > 0)
        from_metrics = {int(course[row]): int(step[row]) - 1 for row in first_rows}
        from_events = {event.branch: event.step for event in self.events if isinstance(event, RolledBack)}
        return from_metrics | from_events

    def rerun_and_undone(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns two masks over the rows: the steps that their course had already run, and those a rollback undid."""
        course = self.columns["branch"]
        step = self.columns["step"]
        targets = self.rollback_targets()
        rerun = np.zeros(len(step), bool)
        undone = np.zeros(len(step), bool)
        for number in np.unique(course).tolist():
            rows = np.flatnonzero(course == number)
            steps = step[rows]
            # For each row, the highest step that its course had reached before it, starting from the rollback's target.
            highest_before = np.maximum.accumulate(np.concatenate([[targets.get(number, 0)], steps]))[:-1]
            rerun[rows] = steps <= highest_before
            later_targets = [target for later, target in targets.items() if later > number]
            undone[rows] = steps > min(later_targets, default=np.inf)
        return rerun, undone


def _optional_metrics_in(records: list[Entry]) -> set[str]:
    """Returns the names of the post-training metrics in a block of records.

    Pre-training has millions of records, so the first and the last decide whether the rest are looked at.
    """
    if not any(has_rollouts(record) or "accepted_length" in record for record in records[:1] + records[-1:]):
        return set()
    keys = set[str]().union(*records)
    return {key for key in keys if key in POSTTRAINING_METRICS or key.startswith(_RL_PREFIXES)}


def _read_blocks(metrics_log: Journal[Entry], offset: int) -> Iterator[tuple[list[Entry], int]]:
    """Yields the records from byte `offset` in blocks, each with the offset after it."""
    block = []
    end = offset
    for line, end in metrics_log.lines(offset):
        block.append(line)
        if end - offset >= _BLOCK_BYTES:
            yield _parse_block(block), end
            block = []
            offset = end
    if block:
        yield _parse_block(block), end


def _parse_block(lines: list[bytes]) -> list[Entry]:
    """Returns the usable records among `lines`.

    orjson is several times as fast as the log's own parser, which is needed only if a line is damaged.
    """
    try:
        entries = list(map(orjson.loads, lines))
    except ValueError:
        entries = list(map(parse_line, lines))
    return list(filter(_is_usable, entries))


def _is_usable(entry: Any) -> bool:
    """Returns whether a parsed line describes a step, and names the attempt that ran it."""
    return type(entry) is dict and "attempt" in entry and is_metrics_record(entry)


def _column(records: list[Entry], name: str) -> np.ndarray:
    """Returns each record's value for `name` as float64, with NaN where it has no number."""
    values = [record.get(name) for record in records]
    if values.count(None) == len(values):
        return np.full(len(values), np.nan)
    if not set(map(type, values)) <= {int, float}:
        values = [value if type(value) in (int, float) else np.nan for value in values]
    return np.array(values, np.float64)
