"""Computes goodput: the share of a run's wall-clock time that went to useful training steps.

The time is divided into intervals. Each lies between two records of the run (steps in the metrics log, or events), and
the kinds of those records decide its category. An attempt is one start of the run; each restart begins another.

The durations of steps come from another clock than the records' timestamps, so the intervals need not add up to the
wall-clock time. The report shows the difference as unexplained, and gives it to no category.

An interval's GPU-hours are its length times the GPUs that the run held in it.
"""

from __future__ import annotations

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from k3train.config.parallel_checks import world_size
from k3train.monitoring.budget.gpus import HOUR_SECONDS, attempt_config, gpus_held
from k3train.monitoring.history import RunHistory
from k3train.monitoring.metric_names import GOODPUT
from k3train.monitoring.provenance import read_origin
from k3train.monitoring.state import RunState
from k3train.rundir.events import Ended, Event, Faulted, Profiled, Ready, Start
from k3train.rundir.jobs import JobRecord
from k3train.rundir.lease import latest_attempt, read_attempt
from k3train.storage import locate
from k3train.storage.records import UNREADABLE, Moment, as_record, read_record

# The categories that count against goodput, with the report's description of each.
LOST_TIME_CAUSES = {
    "queue": "waiting for Slurm",
    "startup": "starting, loading and warming up",
    "save": "waiting for checkpoints",
    "replay": "doing steps again after a restart",
    "hang": "from the last step until a hang was caught",
    "crash": "from the last step until a crash was dealt with",
    "down": "failed, and waiting for a person",
    "rollback": "steps that a rollback undid",
    "slow_steps": "what steps took beyond the usual, if five times as long",
    "validation": "validating on held-out data",
    "overhead": "between steps: logging, checks and traces",
    "shutdown": "leaving, after the last save",
}
CATEGORIES = ("training", *LOST_TIME_CAUSES, "stopped")
_WITHOUT_GPUS = ("queue", "down", "stopped")  # The categories in which the run holds none.
_INDEX = {name: index for index, name in enumerate(CATEGORIES)}
_FAULT_CATEGORIES = {"hang": "hang", "spike": "rollback"}  # Any other class of fault is a crash.
# A step is slow if it takes this many times the usual, and the excess is more than jitter.
_SLOW_RATIO = 5
_JITTER_SECONDS = 2.0
_MOST_RANKS = 1 << 24  # An event with more is damaged.
_OVERDUE_SECONDS = 30.0  # The least time without a step that can count as a hang.
_STACK_DUMP_SECONDS = 10.0  # The longest time from asking the ranks for their stacks to declaring a hang.


@dataclass
class AttemptSpan:
    """When one attempt ran, how it ended, and where its time went."""

    number: int
    job: str | None
    began: float
    ended: float
    end: str
    """One of finished, failed, stopped, requeued, restarted, killed and running."""
    steps: tuple[int, int] | None = None
    """Its first and last step."""
    fault: Faulted | None = None
    """The fault that ended it."""
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The time in each category, including the wait before the attempt."""
    gpus: int = 0
    """The GPUs that it held, with those of spare nodes."""

    def gpu_hours(self, category: str) -> float:
        return 0.0 if category in _WITHOUT_GPUS else self.seconds[category] * self.gpus / HOUR_SECONDS


class _Intervals(NamedTuple):
    """Intervals of time, as arrays of equal length."""

    ends: np.ndarray
    lengths: np.ndarray
    categories: np.ndarray  # Indices into CATEGORIES.
    gpus: np.ndarray  # Those of the attempt that the interval belongs to, or comes before.


class TimeBreakdown:
    """A run's wall-clock time by category and by attempt.

    `seconds` has the total of each category, between the timestamps `began` and `ended`. `rerun` and `undone` are
    masks over the rows of the history: the steps that were run again after a restart, and those that a rollback undid.
    """

    def __init__(self, history: RunHistory, state: RunState, total_steps: int) -> None:
        self._history = history
        self._total_steps = total_steps
        self._now = time.time()
        self._submitted_at = _submission_times(history)
        self._chunks = [_Intervals(np.empty(0), np.empty(0), np.empty(0, np.int8), np.empty(0, np.int32))]
        self._gpus_of_job: dict[tuple[str, int], int] = {}  # By its id and its number of ranks.
        self.rerun, self.undone = history.rerun_and_undone()
        self.attempts: list[AttemptSpan] = []
        self._add_attempts(state)

        last_job = next(reversed(self._submitted_at), None)
        self.ended = self.attempts[-1].ended if self.attempts else self._now
        if state.name == "queued":
            self._add_wait_before(AttemptSpan(0, last_job, self._now, self._now, "running"))
            self.ended = max(self.ended, self._now)
        self._intervals = _Intervals(*map(np.concatenate, zip(*self._chunks, strict=True)))
        self._chunks = []

        self.began = self.attempts[0].began if self.attempts else self.ended
        first_job = self.attempts[0].job if self.attempts else last_job
        if first_job in self._submitted_at and (self.attempts or len(self._intervals.ends)):
            self.began = min(self.began, self._submitted_at[first_job])
        totals = np.bincount(self._intervals.categories, self._intervals.lengths, len(CATEGORIES))
        self.seconds = {name: float(total) for name, total in zip(CATEGORIES, totals, strict=True)}

    @property
    def wall_seconds(self) -> float:
        return max(self.ended - self.began, 0.0)

    @property
    def goodput(self) -> float:
        """The share of the wall-clock time that went to training. Time stopped on purpose does not count."""
        intended = self.wall_seconds - self.seconds["stopped"]
        return min(self.seconds["training"] / intended, 1.0) if intended > 0 else 0.0

    @property
    def gpu_hours(self) -> dict[str, float]:
        """The GPU-hours of each category in which the run holds GPUs."""
        held = (name for name in CATEGORIES if name not in _WITHOUT_GPUS)
        return {name: sum((span.gpu_hours(name) for span in self.attempts), 0.0) for name in held}

    def seconds_until(self, timestamps: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the cumulative seconds of each category at each of `timestamps`."""
        return self._cumulative(timestamps, np.ones(len(self._intervals.ends), np.int8))

    def gpu_hours_until(self, timestamps: np.ndarray) -> dict[str, np.ndarray]:
        """Returns what `gpu_hours` had come to at each of `timestamps`."""
        totals = self._cumulative(timestamps, self._intervals.gpus)
        return {name: total / HOUR_SECONDS for name, total in totals.items() if name not in _WITHOUT_GPUS}

    def _cumulative(self, timestamps: np.ndarray, interval_weights: np.ndarray) -> dict[str, np.ndarray]:
        """Returns each category's sum of seconds up to each of `timestamps`, with a weight for each interval."""
        intervals = self._intervals
        totals = {}
        for name, index in _INDEX.items():
            chosen = np.flatnonzero(intervals.categories == index)
            chosen = chosen[np.argsort(intervals.ends[chosen], kind="stable")]
            ends = np.append(intervals.ends[chosen], np.inf)
            lengths = np.append(intervals.lengths[chosen], 0)
            weights = np.append(interval_weights[chosen], 0)
            # All intervals before the first unfinished one count in full, and that one as far as it has got.
            unfinished = np.searchsorted(ends, timestamps, side="right")
            elapsed = np.clip(timestamps - ends[unfinished] + lengths[unfinished], 0, None)
            weighted = weights * lengths
            totals[name] = (np.cumsum(weighted) - weighted)[unfinished] + weights[unfinished] * elapsed
        return totals

    def _add_interval(self, span: AttemptSpan, category: str, start: float, end: float) -> None:
        self._add_intervals(span, np.array([end]), np.array([end - start]), np.array([_INDEX[category]]))

    def _add_intervals(self, span: AttemptSpan, ends: np.ndarray, lengths: np.ndarray, categories: np.ndarray) -> None:
        kept = lengths > 0
        gpus = np.full(np.count_nonzero(kept), span.gpus, np.int32)
        self._chunks.append(_Intervals(ends[kept], lengths[kept], categories[kept].astype(np.int8), gpus))
        totals = np.bincount(categories[kept], lengths[kept], len(CATEGORIES))
        for name, total in zip(CATEGORIES, totals, strict=True):
            span.seconds[name] += float(total)

    def _add_attempts(self, state: RunState) -> None:
        history = self._history
        events: dict[int, list[Event]] = defaultdict(list)
        for event in history.events:
            events[event.attempt].append(event)
        start_times = {event.attempt: event.time for event in history.events if isinstance(event, Start)}
        latest = latest_attempt(history.run) if state.is_live else None
        live_number = latest.number if latest and (latest.is_live() or state.name == "stalled") else None

        attempt_column = history.columns["attempt"]
        order = np.argsort(attempt_column, kind="stable")
        sorted_attempts = attempt_column[order]
        for number in sorted({*start_times, *np.unique(attempt_column).tolist()}):
            first, stop = np.searchsorted(sorted_attempts, [number, number + 1])
            next_start = start_times.get(number + 1)
            self._add_attempt(number, events[number], order[first:stop], next_start, is_live=number == live_number)

    def _add_attempt(
        self, number: int, events: list[Event], rows: np.ndarray, next_start: float | None, *, is_live: bool
    ) -> None:
        """Adds one attempt from its events and its `rows` of the history. `next_start` is when the next one began."""
        columns = self._history.columns
        launcher = _launcher_times(self._history, number)
        has_steps = len(rows) > 0
        first_step_began = None
        if has_steps:
            first_step_began = float(columns["time"][rows[0]] - np.nan_to_num(columns["seconds"][rows[0]]))
        start = next((event for event in events if isinstance(event, Start)), None)
        ready_at = next((event.time for event in events if isinstance(event, Ready)), first_step_began)
        started_at = start.time if start else first_step_began
        assert started_at is not None  # An attempt is known by its start or by its steps.
        began = min(launcher.launched or started_at, started_at)
        if self.attempts:
            began = max(began, self.attempts[-1].ended)
        last_progress = float(columns["time"][rows[-1]]) if has_steps else ready_at or began

        # A fault from before the last step does not count: either the attempt survived it, or it is an earlier
        # attempt's fault that this one recorded.
        faults = [event for event in events if isinstance(event, Faulted)]
        tolerance = _JITTER_SECONDS if has_steps else 0
        fault = faults[-1] if faults and faults[-1].time >= last_progress - tolerance else None
        span = AttemptSpan(number, start.job if start else None, began, last_progress, "running", fault=fault)
        span.gpus = self._gpus_of(number, start)
        if end := next((event for event in reversed(events) if isinstance(event, Ended)), None):
            span.end = end.kind
            span.ended = max(end.time, launcher.left)
        elif is_live:
            span.ended = self._now
        else:
            span.end, span.ended = self._end_from_lease(number, fault, last_progress)
        # An attempt must not overlap the next one, nor end before its own last step.
        span.ended = min(span.ended, max(next_start or span.ended, last_progress))

        self._add_wait_before(span)
        usual_step_seconds = 0.0
        if ready_at is not None:
            self._add_interval(span, "startup", began, ready_at)
            if has_steps:
                profiles = [event for event in events if isinstance(event, Profiled)]
                usual_step_seconds = self._add_steps(span, rows, ready_at, profiles)
        self._add_tail(span, last_progress, usual_step_seconds, was_ready=ready_at is not None)
        self.attempts.append(span)

    def _gpus_of(self, number: int, start: Start | None) -> int:
        """Returns the GPUs that an attempt held. All attempts of one job hold the same, so its config is read once."""
        run = self._history.run
        if start is None:
            config = attempt_config(run, number)
            return world_size(config) if config else 1
        ranks = min(max(start.ranks, 1), _MOST_RANKS)
        if start.job is None or start.job not in self._submitted_at:
            return ranks
        key = (start.job, ranks)
        if key not in self._gpus_of_job and (config := attempt_config(run, number)):
            self._gpus_of_job[key] = gpus_held(config, ranks, submitted=True)
        return self._gpus_of_job.get(key, ranks)

    def _end_from_lease(self, number: int, fault: Faulted | None, last_progress: float) -> tuple[str, float]:
        """Returns how and when an attempt ended, from the state and heartbeat in its lease, if no event says."""
        last_sign_of_life = fault.time if fault else last_progress
        with suppress(*UNREADABLE):
            lease = read_attempt(self._history.run, number)
            end = "killed" if lease.state == "running" else lease.state
            return end, max(lease.heartbeat, last_sign_of_life)
        end = "restarted" if fault and fault.action == "restart" else "killed"
        return end, last_sign_of_life

    def _add_wait_before(self, span: AttemptSpan) -> None:
        """Adds the time from the previous attempt's end, or from the first submission, to the beginning of `span`."""
        submitted = min(self._submitted_at.get(span.job or "", span.began), span.began)
        if not self.attempts:
            self._add_interval(span, "queue", submitted, span.began)
            return
        previous = self.attempts[-1]
        was_requeued = span.job == previous.job and span.job in self._submitted_at
        if previous.end == "restarted":
            self._add_interval(span, "startup", previous.ended, span.began)
        elif was_requeued:
            self._add_interval(span, "queue", previous.ended, span.began)
        else:
            submitted = max(submitted, previous.ended)
            category = "down" if previous.end in ("failed", "killed") else "stopped"
            self._add_interval(span, category, previous.ended, submitted)
            self._add_interval(span, "queue", submitted, span.began)

    def _add_steps(self, span: AttemptSpan, rows: np.ndarray, ready_at: float, profiles: list[Profiled]) -> float:
        """Adds an attempt's steps and the gaps between them. Returns the usual duration of its last steps.

        All arrays here have one value for each of `rows`. A record's time is the end of its step, so the time since the
        previous record is laid out as: a stall for a save, the rest of the gap, the step's excess over the usual
        duration, and the step itself.
        """
        columns = self._history.columns
        step = columns["step"][rows]
        ends = columns["time"][rows]
        seconds = np.nan_to_num(columns["seconds"][rows])
        span.steps = (int(step[0]), int(step[-1]))
        usual, is_warmup = _usual_durations(seconds, columns["stage"][rows], columns["global_batch"][rows])
        is_profiled = np.zeros(len(rows), bool)
        for profile in profiles:
            is_profiled |= (step >= profile.step) & (step <= profile.step + profile.steps)
        # A frozen rank is woken to dump its stack, and may then finish the very step in which it hung.
        hang_time = span.fault.time if span.fault and span.fault.fault_class == "hang" else np.inf
        is_near_hang = ends > hang_time - _STACK_DUMP_SECONDS

        # The steps. What an unusually long one took beyond the usual has a category of its own.
        excess = seconds - usual
        is_long = (excess > _JITTER_SECONDS) & (is_warmup | (seconds > _SLOW_RATIO * usual))
        is_hung = is_near_hang & is_long & ~is_warmup
        excess = np.select([is_hung, is_long], [seconds, excess], 0.0)
        categories = _first_match({"rollback": self.undone[rows], "replay": self.rerun[rows]}, "training")
        self._add_intervals(span, ends, seconds - excess, categories)
        categories = _first_match({"hang": is_hung, "startup": is_warmup, "overhead": is_profiled}, "slow_steps")
        self._add_intervals(span, ends - seconds + excess, excess, categories)

        # The gap before each step. If it holds both a save and a validation, the save gets its recorded stall.
        gaps = ends - seconds - np.concatenate([[ready_at], ends[:-1]])
        stall_before = {save.step + 1: save.stall for save in self._history.saves.get(span.number, ())}
        is_after_save = np.isin(step, list(stall_before))
        validation_columns = [column for name, column in columns.items() if name.startswith("val_")]
        is_validated = np.any([~np.isnan(column[rows]) for column in validation_columns], 0)
        stalls = np.zeros(len(rows))
        both = np.flatnonzero(is_after_save & is_validated)
        stalls[both] = np.minimum(gaps[both], [stall_before[number] for number in step[both].tolist()])
        self._add_intervals(span, ends - seconds - gaps + stalls, stalls, np.full(len(rows), _INDEX["save"]))
        is_long_gap = gaps > np.maximum(_SLOW_RATIO * usual, _JITTER_SECONDS)
        course = columns["branch"][rows]
        conditions = {
            # The course's number goes up at each rollback. The first condition that holds decides the category.
            "rollback": np.diff(course, prepend=course[0]) != 0,
            "validation": is_validated,
            "hang": is_near_hang & is_long_gap,
            "save": is_after_save,
            "slow_steps": ~is_profiled & is_long_gap,
        }
        self._add_intervals(span, ends - seconds, gaps - stalls, _first_match(conditions, "overhead"))
        return float(usual[-1])

    def _add_tail(self, span: AttemptSpan, last_progress: float, usual_step_seconds: float, *, was_ready: bool) -> None:
        """Adds the time from an attempt's last step to its end."""
        last_save = max((save.time for save in self._history.saves.get(span.number, ())), default=0.0)
        is_overdue = span.ended - last_progress > max(_SLOW_RATIO * usual_step_seconds, _OVERDUE_SECONDS)
        until = span.ended
        if span.fault:
            category = _FAULT_CATEGORIES.get(span.fault.fault_class, "crash")
            if not was_ready and category != "hang":
                category = "startup"
            until = span.fault.time
        elif span.end == "running" and span.steps and not is_overdue:
            span.ended = last_progress  # A step is under way, and counts once it is done.
            return
        elif span.end == "running" and span.steps:
            category = "save" if span.steps[1] >= self._total_steps else "hang"
        elif span.end == "running" or not was_ready:
            category = "startup"
        elif span.end in ("killed", "failed"):
            category = "crash"
        elif last_save > last_progress:
            category = "save"
            until = last_save
        else:  # It was told to exit, and did not save.
            category = "hang" if is_overdue and span.end != "finished" else "shutdown"
        until = min(max(until, last_progress), span.ended)
        self._add_interval(span, category, last_progress, until)
        self._add_interval(span, "startup" if span.end in ("restarted", "running") else "shutdown", until, span.ended)


def goodput_metrics(history: RunHistory, breakdown: TimeBreakdown, rows: np.ndarray) -> list[dict[str, float]]:
    """Returns the ``goodput/`` metrics from the run's beginning up to each of these rows of the history.

    A cause of lost time appears once it has cost something.
    """
    times = history.columns["time"][rows]
    spent = breakdown.seconds_until(times)
    intended = np.maximum(times - breakdown.began - spent["stopped"], 1e-9)
    series = {f"goodput/lost_{cause}_seconds": spent[cause].round(1) for cause in LOST_TIME_CAUSES}
    series[GOODPUT] = np.minimum(spent["training"] / intended, 1).round(4)
    return [
        {name: float(values[index]) for name, values in series.items() if values[index] or name == GOODPUT}
        for index in range(len(rows))
    ]


def _usual_durations(seconds: np.ndarray, phases: np.ndarray, batches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each step, the median duration at its training phase and batch, and whether it begins a phase.

    The first step with new tensor shapes also opens connections, compiles kernels and allocates memory, so the median
    leaves it out. `batches` is NaN in a run without a batch ramp.
    """
    is_warmup = np.diff(phases, prepend=-1) != 0
    firsts = np.flatnonzero(is_warmup | (np.diff(np.nan_to_num(batches), prepend=-1) != 0))
    usual = seconds.copy()
    for first, stop in zip(firsts, [*firsts[1:], len(seconds)], strict=True):
        typical = seconds[first + int(is_warmup[first]) : stop]
        if len(typical):
            usual[first:stop] = np.quantile(typical, 0.5, method="lower")
    return usual, is_warmup


def _first_match(conditions: dict[str, np.ndarray], default: str) -> np.ndarray:
    """Returns, for each element, the index of the first category whose mask is true there."""
    return np.select(list(conditions.values()), [_INDEX[name] for name in conditions], _INDEX[default])


def _submission_times(history: RunHistory) -> dict[str, float]:
    """Returns when each Slurm job was submitted, by job id, oldest first."""
    folder = locate(history.run.path / "jobs")
    times = {}
    for name in folder.names():
        with suppress(*UNREADABLE):
            job = read_record(folder / name, JobRecord)
            times[job.id] = job.time
    return times


@dataclass(frozen=True)
class _LauncherTimes:
    """When an attempt's launcher started and exited, as far as ``origin.json`` says."""

    launched: Moment | None = None
    left: Moment = 0.0  # When it exited.


def _launcher_times(history: RunHistory, attempt: int) -> _LauncherTimes:
    with suppress(*UNREADABLE):
        return as_record(read_origin(history.run, attempt), _LauncherTimes, "origin.json")
    return _LauncherTimes()
