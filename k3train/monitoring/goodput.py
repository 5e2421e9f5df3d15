"""Where a run's time went. Each stretch lies between two records of the run, and what those are gives its cause.

The steps' own times come from another clock than the records. So the stretches need not add up to the wall clock,
and what they miss it by is shown, and given to no cause.
"""

from __future__ import annotations

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from k3train.monitoring.history import RunHistory
from k3train.monitoring.provenance import read_origin
from k3train.monitoring.state import RunState
from k3train.rundir.events import Ended, Event, Faulted, Profiled, Ready, Start
from k3train.rundir.jobs import JobRecord
from k3train.rundir.lease import latest_attempt, read_attempt
from k3train.rundir.records import UNREADABLE, Moment, as_record, read_record
from k3train.storage import locate

LOSSES = {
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
    "overhead": "between steps: the journal, checks and traces",
    "shutdown": "leaving, after the last save",
}
USES = ("training", *LOSSES, "stopped")
_CODE = {name: code for code, name in enumerate(USES)}
_FAULTS = {"hang": "hang", "spike": "rollback"}  # Any other class is a crash.
# A step is slow at this many usual ones, and only if that is more than jitter.
_SLOW_RATIO = 5
_JITTER_SECONDS = 2.0
_CATCHING_SECONDS = 10.0  # From asking for the stacks to the decision, at most.


@dataclass
class AttemptSpan:
    """One attempt."""

    number: int
    job: str | None
    began: float
    ended: float
    end: str  # One of the four ends, or restarted, killed or running.
    steps: tuple[int, int] | None = None
    fault: Faulted | None = None
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # With the wait before it.


class TimeBreakdown:
    """`ends`, `lengths` and `uses` describe every stretch, the last as an index into `USES`."""

    def __init__(self, history: RunHistory, state: RunState, total_steps: int) -> None:
        self._history = history
        self._total_steps = total_steps
        self._now = time.time()
        self._parts: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self.replayed, self.undone = history.fates()
        self.lives: list[AttemptSpan] = []
        by_attempt: dict[int, list[Event]] = defaultdict(list)
        for event in history.events:
            by_attempt[event.attempt].append(event)
        attempts = history.columns["attempt"]
        self._jobs = _submissions(history)
        order = np.argsort(attempts, kind="stable")
        ordered = attempts[order]
        starts = {event.attempt: event.time for event in history.events if isinstance(event, Start)}
        holder = latest_attempt(history.run) if state.is_live else None
        live = holder.number if holder and (holder.is_live() or state.name == "stalled") else None
        for number in sorted({*starts, *np.unique(attempts).tolist()}):
            rows = order[slice(*np.searchsorted(ordered, [number, number + 1]))]
            self._add_attempt(number, by_attempt[number], rows, starts.get(number + 1), live=number == live)
        self.ended = self.lives[-1].ended if self.lives else self._now
        if state.name == "queued":
            last_job = next(reversed(self._jobs), None)
            self._add_wait(AttemptSpan(0, last_job, self._now, self._now, "running"))
            self.ended = max(self.ended, self._now)

        empty = np.empty(0), np.empty(0), np.empty(0, np.int8)
        self.ends, self.lengths, self.uses = map(np.concatenate, zip(empty, *self._parts, strict=True))
        self._parts = []
        first_job = self.lives[0].job if self.lives else next(reversed(self._jobs), None)
        began = self.lives[0].began if self.lives else self.ended
        self.began = min(began, self._jobs.get(first_job or "", began)) if self.lives or len(self.ends) else began
        totals = np.bincount(self.uses, self.lengths, len(USES))
        self.seconds = {name: float(total) for name, total in zip(USES, totals, strict=True)}

    @property
    def wall_seconds(self) -> float:
        return max(self.ended - self.began, 0.0)

    @property
    def goodput(self) -> float:
        """A run that its owner has stopped loses nothing by that."""
        meant = self.wall_seconds - self.seconds["stopped"]
        return min(self.seconds["training"] / meant, 1.0) if meant > 0 else 0.0

    def until(self, moments: np.ndarray) -> dict[str, np.ndarray]:
        """The seconds of each use up to each of `moments`."""
        totals = {}
        for name, code in _CODE.items():
            mine = np.flatnonzero(self.uses == code)
            mine = mine[np.argsort(self.ends[mine], kind="stable")]
            ends = np.append(self.ends[mine], np.inf)
            lengths = np.append(self.lengths[mine], 0)
            open_one = np.searchsorted(ends, moments, side="right")
            part = np.clip(moments - ends[open_one] + lengths[open_one], 0, None)
            totals[name] = (np.cumsum(lengths) - lengths)[open_one] + part
        return totals

    def _add(self, life: AttemptSpan, use: str, start: float, end: float) -> None:
        self._add_many(life, np.array([end]), np.array([end - start]), np.array([_CODE[use]]))

    def _add_many(self, life: AttemptSpan, ends: np.ndarray, lengths: np.ndarray, uses: np.ndarray) -> None:
        real = lengths > 0
        self._parts.append((ends[real], lengths[real], uses[real].astype(np.int8)))
        for name, total in zip(USES, np.bincount(uses[real], lengths[real], len(USES)), strict=True):
            life.seconds[name] += float(total)

    def _add_wait(self, life: AttemptSpan) -> None:
        """From the last attempt's end, or from the first submission, to the beginning of `life`."""
        submitted = min(self._jobs.get(life.job or "", life.began), life.began)
        if not self.lives:
            self._add(life, "queue", submitted, life.began)
            return
        last = self.lives[-1]
        if last.end == "restarted":
            self._add(life, "startup", last.ended, life.began)
        elif life.job and life.job == last.job and life.job in self._jobs:
            self._add(life, "queue", last.ended, life.began)
        else:
            submitted = max(submitted, last.ended)
            self._add(life, "down" if last.end in ("failed", "killed") else "stopped", last.ended, submitted)
            self._add(life, "queue", submitted, life.began)

    def _add_attempt(
        self, number: int, events: list[Event], rows: np.ndarray, next_start: float | None, *, live: bool
    ) -> None:
        columns = self._history.columns
        launcher = _launcher(self._history, number)
        stepped = float(columns["time"][rows[0]] - np.nan_to_num(columns["seconds"][rows[0]])) if len(rows) else None
        start = next((event for event in events if isinstance(event, Start)), None)
        ready = next((event.time for event in events if isinstance(event, Ready)), stepped)
        started = start.time if start else stepped
        assert started is not None  # An attempt is known by its start or by its steps.
        began = min(launcher.launched or started, started)
        began = max(began, self.lives[-1].ended) if self.lives else began
        last = float(columns["time"][rows[-1]]) if len(rows) else ready or began
        faults = [event for event in events if isinstance(event, Faulted)]
        # A fault from before the last step was outlived, or is an earlier attempt's that this one found.
        fault = faults[-1] if faults and faults[-1].time >= last - (_JITTER_SECONDS if len(rows) else 0) else None
        life = AttemptSpan(number, start.job if start else None, began, last, "running", fault=fault)
        if end := next((event for event in reversed(events) if isinstance(event, Ended)), None):
            life.end = end.kind
            life.ended = max(end.time, launcher.left)
        elif live:
            life.ended = self._now
        else:
            life.end, life.ended = self._lease_end(number, fault, last)
        life.ended = min(life.ended, max(next_start or life.ended, last))
        self._add_wait(life)
        usual = 0.0
        if ready is not None:
            self._add(life, "startup", began, ready)
        if len(rows):
            assert ready is not None
            usual = self._add_steps(life, rows, ready, [event for event in events if isinstance(event, Profiled)])
        self._add_tail(life, last, usual, ready is not None)
        self.lives.append(life)

    def _lease_end(self, number: int, fault: Faulted | None, last_step: float) -> tuple[str, float]:
        """For an attempt whose end is not in the journal."""
        last_sign = fault.time if fault else last_step
        with suppress(*UNREADABLE):
            lease = read_attempt(self._history.run, number)
            return "killed" if lease.state == "running" else lease.state, max(lease.heartbeat, last_sign)
        return "restarted" if fault and fault.action == "restart" else "killed", last_sign

    def _add_steps(self, life: AttemptSpan, rows: np.ndarray, ready: float, profiles: list[Profiled]) -> float:
        """Gives the time of a usual step at the attempt's end."""
        columns = self._history.columns
        step, ends, stage = (columns[name][rows] for name in ("step", "time", "stage"))
        seconds = np.nan_to_num(columns["seconds"][rows])
        life.steps = int(step[0]), int(step[-1])
        # The first step at new shapes also connects, compiles and allocates.
        firsts = np.flatnonzero(np.diff(stage, prepend=-1))
        usual = seconds.copy()
        warming = np.zeros(len(rows), bool)
        warming[firsts] = True
        for first, stop in zip(firsts, [*firsts[1:], len(rows)], strict=True):
            if stop - first > 1:
                usual[first:stop] = np.quantile(seconds[first + 1 : stop], 0.5, method="lower")
        traced = np.zeros(len(rows), bool)
        for profile in profiles:
            traced |= (step >= profile.step) & (step <= profile.step + profile.steps)

        beyond = seconds - usual
        beyond *= (beyond > _JITTER_SECONDS) & (warming | (seconds > _SLOW_RATIO * usual))
        # A frozen rank is woken for its stack, and may finish the very step in which it hung.
        hung_at = life.fault.time if life.fault and life.fault.fault_class == "hang" else np.inf
        caught = ends > hung_at - _CATCHING_SECONDS
        beyond = np.where(hung := caught & (beyond > 0) & ~warming, seconds, beyond)
        use = np.select([self.undone[rows], self.replayed[rows]], [_CODE["rollback"], _CODE["replay"]], 0)
        self._add_many(life, ends, seconds - beyond, use)
        causes = {"hang": hung, "startup": warming, "overhead": traced}
        use = np.select(list(causes.values()), [_CODE[name] for name in causes], _CODE["slow_steps"])
        self._add_many(life, ends - seconds + beyond, beyond, use)

        gaps = ends - seconds - np.concatenate([[ready], ends[:-1]])
        stalls = {save.step + 1: save.stall for save in self._history.saves.get(life.number, ())}
        after_save = np.isin(step, list(stalls))
        validated = np.any([~np.isnan(column[rows]) for name, column in columns.items() if name.startswith("val_")], 0)
        stall = np.zeros(len(rows))
        both = np.flatnonzero(after_save & validated)
        stall[both] = np.minimum(gaps[both], [stalls[number] for number in step[both].tolist()])
        self._add_many(life, ends - seconds - gaps + stall, stall, np.full(len(rows), _CODE["save"]))
        causes = {
            "rollback": np.diff(columns["branch"][rows], prepend=columns["branch"][rows[0]]) != 0,
            "validation": validated,
            "hang": caught & (gaps > np.maximum(_SLOW_RATIO * usual, _JITTER_SECONDS)),
            "save": after_save,
            "slow_steps": ~traced & (gaps > np.maximum(_SLOW_RATIO * usual, _JITTER_SECONDS)),
        }
        use = np.select(list(causes.values()), [_CODE[name] for name in causes], _CODE["overhead"])
        self._add_many(life, ends - seconds, gaps - stall, use)
        return float(usual[-1])

    def _add_tail(self, life: AttemptSpan, last: float, usual: float, was_ready: bool) -> None:
        """From the attempt's last step to its end."""
        saved = max((save.time for save in self._history.saves.get(life.number, ())), default=0.0)
        overdue = life.ended - last > max(_SLOW_RATIO * usual, 30.0)
        if life.fault:
            use = _FAULTS.get(life.fault.fault_class, "crash")
            until = life.fault.time
            use = use if was_ready or use == "hang" else "startup"
        elif life.end == "running" and life.steps and not overdue:
            life.ended = last  # A step is under way, and counts once it is done.
            return
        elif life.end == "running" and life.steps:
            use = "save" if life.steps[1] >= self._total_steps else "hang"
            until = life.ended
        elif life.end == "running" or not was_ready:
            use = "startup"
            until = life.ended
        elif life.end in ("killed", "failed"):
            use = "crash"
            until = life.ended
        elif saved > last:
            use = "save"
            until = saved
        else:  # It was told to leave, and did not save.
            use = "hang" if overdue and life.end != "finished" else "shutdown"
            until = life.ended
        until = min(max(until, last), life.ended)
        self._add(life, use, last, until)
        self._add(life, "startup" if life.end in ("restarted", "running") else "shutdown", until, life.ended)


def _submissions(history: RunHistory) -> dict[str, float]:
    """When each job was submitted, in that order."""
    folder = locate(history.run.path / "jobs")
    times = {}
    for name in folder.names():
        with suppress(*UNREADABLE):
            job = read_record(folder / name, JobRecord)
            times[job.id] = job.time
    return times


@dataclass(frozen=True)
class _Launcher:
    """When an attempt's launcher began and left, as far as that is on record."""

    launched: Moment | None = None
    left: Moment = 0.0


def _launcher(history: RunHistory, attempt: int) -> _Launcher:
    with suppress(*UNREADABLE):
        return as_record(read_origin(history.run, attempt), _Launcher, "origin.json")
    return _Launcher()
