"""The supervisor's sidecar that starts a run's side jobs, and records in the event log what becomes of them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from k3train.checkpoint.store.tiers import SHARED
from k3train.config.secrets import redact
from k3train.errors import K3Error
from k3train.launch.benchmarks.scheduler import advance
from k3train.monitoring.sidecar import Sidecar
from k3train.rundir import RunDir
from k3train.rundir.events import BenchmarksFailed, BenchmarksScored, BenchmarksStarted, Event, RolledBack, Saved
from k3train.rundir.side_jobs import SideJob, side_jobs

_POLL_SECONDS = 1.0  # Between two reads of the event log.
# Between two looks at the side jobs, unless a save comes first. On Slurm, each asks squeue about every job under way.
_SECONDS_BETWEEN_LOOKS = {"slurm": 20.0, "local": 3.0}


class SideJobEvents:
    """Follows the event log, and adds the side jobs' starts and ends that it lacks.

    A side job cannot add them while the run trains, since only one machine may write the log.
    """

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._offset = 0
        self._started: set[tuple[int | None, int, int]] = set()
        self._ended: set[tuple[int | None, int, int]] = set()

    def read(self) -> bool:
        """Reads the new events, and returns whether they have changed the run's checkpoints."""
        has_changed = False
        for event, self._offset in self._run.events.read(self._offset):  # noqa: B020
            if isinstance(event, BenchmarksStarted):
                self._started.add((event.step, event.branch, event.number))
            elif isinstance(event, BenchmarksScored | BenchmarksFailed):
                self._ended.add((event.step, event.branch, event.number))
            has_changed |= isinstance(event, RolledBack) or (isinstance(event, Saved) and event.tier == SHARED)
        return has_changed

    def record_missing(self, record: Callable[[Event], None]) -> None:
        for job in side_jobs(self._run):
            for event in self._missing(job):
                record(event)

    def _missing(self, job: SideJob) -> Iterator[Event]:
        key = step, course, number = job.step, job.course, job.number
        if key in self._ended:
            return
        start = None if key in self._started else job.start()
        if start and start.name:
            self._started.add(key)
            yield BenchmarksStarted(step=step, branch=course, number=number, job=start.name)
        if end := job.end():
            self._ended.add(key)
            if end.reason is None:
                yield BenchmarksScored(step=step, branch=course, number=number, scores=end.scores)
            elif not end.called_off:
                yield BenchmarksFailed(step=step, branch=course, number=number, reason=end.reason, gave_up=end.gave_up)


def main(sidecar: Sidecar, where: str) -> int:
    """Runs the sidecar, with side jobs `where` the run is: "slurm" or "local". Returns its exit status."""
    events = SideJobEvents(sidecar.run)
    next_look = 0.0
    has_ended = False
    is_failing = False
    while True:
        try:
            if events.read() or has_ended or time.monotonic() > next_look:
                next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS[where]
                advance(sidecar.run, on_slurm=where == "slurm")
                events.record_missing(sidecar.record)
                is_failing = False
        except (K3Error, OSError) as error:  # The holds stay, so the next look starts what this one could not.
            if not is_failing:
                sidecar.record(BenchmarksFailed(reason=redact(str(error))))
            is_failing = True
        if has_ended:
            return int(is_failing)
        has_ended = sidecar.wait(_POLL_SECONDS)
