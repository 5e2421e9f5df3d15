"""A run's state as far as its directory tells it. ``k3 status`` also asks Slurm."""

from __future__ import annotations

from typing import NamedTuple

from k3train.rundir import RunDir
from k3train.rundir.jobs import likely_job
from k3train.rundir.lease import latest_attempt

KILLED = "it was killed, and can be resumed"


class RunState(NamedTuple):
    name: str  # As in ``k3 status``.
    reason: str | None = None

    @property
    def is_live(self) -> bool:
        return self.name in ("running", "stalled")


def state_of(run: RunDir) -> RunState:
    attempt = latest_attempt(run)
    job = likely_job(run, attempt)
    if attempt is None or (job and attempt.number <= job.after_attempt):
        return RunState("queued") if job else RunState("stopped", "it has not started")
    if attempt.state == "requeued":
        return RunState("queued", attempt.reason)
    if attempt.state not in ("running", "restarted"):
        return RunState(attempt.state, attempt.reason)
    if attempt.state == "restarted" or attempt.is_live():
        return RunState("running")
    # It may have ended in the moment since its record was read.
    return RunState("failed", KILLED) if latest_attempt(run) == attempt else state_of(run)
