"""A run's journals in memory: the steps as columns, of some 70 bytes a step, and the events that are not routine."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import orjson

from k3train.monitoring.primary_metric import FIGURES, has_rollouts
from k3train.rundir import RunDir
from k3train.rundir.events import Event, RolledBack, Saved
from k3train.rundir.journal import Entry, Journal, parse_line
from k3train.rundir.metrics_records import is_step_line

_BLOCK_BYTES = 1 << 18
_WHOLE = {"attempt": np.int32, "branch": np.int32, "stage": np.int32, "step": np.int64}
_EXACT = ("time", "seconds", "loss")
_ROUGH = ("val_loss", "grad_norm", "lr", "tokens_per_second", "mfu", "expert_load")
_TYPES: dict[str, Any] = _WHOLE | dict.fromkeys(_EXACT, np.float64) | dict.fromkeys(_ROUGH, np.float32)


class Save(NamedTuple):
    step: int
    time: float
    stall: float


class RunHistory:
    """A value that a line lacks is NaN, or 0 in a column of whole numbers. Only a run that has one of the
    `FIGURES`, or a domain's reward, gets its column."""

    def __init__(self, run: RunDir) -> None:
        self.run = run
        self.columns = {name: np.empty(0, kind) for name, kind in _TYPES.items()}
        self.events: list[Event] = []  # All but saves, which can come every few steps.
        self.saves: dict[int, list[Save]] = {}  # By attempt. An upload is none: no step waits for it.
        self._metrics_read = self._events_read = 0

    def update(self) -> RunHistory:
        """Reads what the journals have gained."""
        parts = {name: [column] for name, column in self.columns.items()}
        for lines, self._metrics_read in _blocks(self.run.metrics, self._metrics_read):  # noqa: B020
            for name in _figures_in(lines) - parts.keys():
                self.columns[name] = np.full(sum(map(len, parts["step"])), np.nan, np.float32)
                parts[name] = [self.columns[name]]
            with np.errstate(over="ignore"):
                for name, pieces in parts.items():
                    column = np.nan_to_num(_column(lines, name)) if name in _WHOLE else _column(lines, name)
                    pieces.append(column.astype(self.columns[name].dtype))
        for name in self.columns:
            if len(pieces := parts.pop(name)) > 1:
                self.columns[name] = np.concatenate(pieces)
        for event, self._events_read in self.run.events.read(self._events_read):  # noqa: B020
            if not isinstance(event, Saved):
                self.events.append(event)
            elif event.tier != "remote":
                save = Save(event.step, event.time, event.stall_seconds or 0.0)
                self.saves.setdefault(event.attempt, []).append(save)
        return self

    def forks(self) -> dict[int, int]:
        """For each branch that a rollback began, the step that it went back to."""
        branch = self.columns["branch"]
        step = self.columns["step"]
        # A run that was taken over from S3 can begin on any branch.
        firsts = np.flatnonzero(np.diff(branch, prepend=branch[:1]) > 0)
        seen = {int(branch[at]): int(step[at]) - 1 for at in firsts}
        return seen | {event.branch: event.step for event in self.events if isinstance(event, RolledBack)}

    def fates(self) -> tuple[np.ndarray, np.ndarray]:
        """For each line: whether it repeats a step of its branch, and whether a rollback has undone it."""
        branch = self.columns["branch"]
        step = self.columns["step"]
        forks = self.forks()
        replayed = np.zeros(len(step), bool)
        undone = np.zeros(len(step), bool)
        for number in np.unique(branch).tolist():
            rows = np.flatnonzero(branch == number)
            steps = step[rows]
            replayed[rows] = steps <= np.maximum.accumulate(np.concatenate([[forks.get(number, 0)], steps]))[:-1]
            undone[rows] = steps > min((to for later, to in forks.items() if later > number), default=np.inf)
        return replayed, undone


def _figures_in(lines: list[Entry]) -> set[str]:
    """Pre-training has millions of lines, so the ends of a block say whether all its keys are worth a look."""
    if not any(has_rollouts(line) or "accepted_length" in line for line in lines[:1] + lines[-1:]):
        return set()
    return {name for name in set[str]().union(*lines) if name in FIGURES or name.startswith(("reward/", "val_reward/"))}


def _blocks(journal: Journal[Entry], offset: int) -> Iterator[tuple[list[Entry], int]]:
    """The lines of steps, a block at a time, each with the offset after it."""
    block = []
    end = offset
    for line, end in journal.lines(offset):
        block.append(line)
        if end - offset >= _BLOCK_BYTES:
            yield _steps_in(block), end
            block = []
            offset = end
    if block:
        yield _steps_in(block), end


def _steps_in(block: list[bytes]) -> list[Entry]:
    """orjson is several times as fast as the journal's own reader, which is needed only where a line is damaged."""
    try:
        entries = list(map(orjson.loads, block))
    except ValueError:
        entries = list(map(parse_line, block))
    return list(filter(_has_a_place, entries))


def _has_a_place(entry: Any) -> bool:
    """Whether a line tells of a step, and of the attempt whose time that took."""
    return type(entry) is dict and "attempt" in entry and is_step_line(entry)


def _column(lines: list[Entry], name: str) -> np.ndarray:
    values = [line.get(name) for line in lines]
    if values.count(None) == len(values):
        return np.full(len(values), np.nan)
    if not set(map(type, values)) <= {int, float}:
        values = [value if type(value) in (int, float) else np.nan for value in values]
    return np.array(values, np.float64)
