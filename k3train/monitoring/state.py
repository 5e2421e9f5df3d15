"""Works out a run's state from its directory alone. ``k3 status`` also asks Slurm.

Each start of a run is an attempt, and has a lease: a file with its state, and a heartbeat that it renews while it is
alive.
"""

from __future__ import annotations

from typing import NamedTuple

from k3train.rundir import RunDir
from k3train.rundir.jobs import likely_job
from k3train.rundir.lease import latest_attempt

KILLED = "it was killed, and can be resumed"


class RunState(NamedTuple):
    """A run's state, and the reason for it if it is not running."""

    name: str  # One of queued, running, stalled, finished, stopped and failed, as in ``k3 status``.
    reason: str | None = None

    @property
    def is_live(self) -> bool:
        return self.name in ("running", "stalled")


def state_of(run: RunDir) -> RunState:
    """Returns the state that the run's newest lease and job record imply."""
    attempt = latest_attempt(run)
    job = likely_job(run, attempt)
    if job and (attempt is None or attempt.number <= job.after_attempt):  # The job has not begun an attempt.
        return RunState("queued")
    if attempt is None:
        return RunState("stopped", "it has not started")
    if attempt.state == "requeued":
        return RunState("queued", attempt.reason)
    if attempt.state not in ("running", "restarted"):
        return RunState(attempt.state, attempt.reason)
    if attempt.state == "restarted" or attempt.is_live():
        return RunState("running")
    # The lease says "running", but its holder is gone. It may have ended normally just after the lease was read,
    # so it counts as killed only if the lease is still the same.
    return RunState("failed", KILLED) if latest_attempt(run) == attempt else state_of(run)
