"""Works out whether a run is queued, running or over, from its lease, its job record and Slurm.

The *lease* is the record in the run directory that the latest attempt (one start of the ranks) keeps alive with a
heartbeat. The *job record* names the Slurm job that was submitted for the run. No damaged file makes this fail.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from k3train.errors import InputError
from k3train.launch.slurm.client import JobState, job_is_over, job_state
from k3train.rundir import RunDir
from k3train.rundir.jobs import JobRecord, cancel_request, current_job, likely_job
from k3train.rundir.lease import HEARTBEAT_SECONDS, Attempt, latest_attempt

ACTIVE = ("queued", "running", "stalled")
AskSlurm = Callable[[str], JobState | None]


@dataclass(frozen=True)
class RunActivity:
    """A run's state and the reason for it, with the records that they follow from."""

    state: str  # As in ``k3 status``, where a run that is running may also be stalled.
    reason: str | None
    attempt: Attempt | None
    job: JobRecord | None
    slurm: JobState | None  # None if there is no job, or Slurm has not said.

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE


def activity(run: RunDir, ask_slurm: AskSlurm | None = None) -> RunActivity:
    """Returns the run's current state. `ask_slurm` replaces the call to squeue, for a caller that has the answer."""
    attempt = latest_attempt(run)
    job = likely_job(run, attempt)
    slurm = (ask_slurm or job_state)(job.id) if job else None
    if attempt and attempt.state == "running":
        attempt = latest_attempt(run)  # It may have ended while Slurm was asked.
    if slurm and slurm.state == "GONE" and attempt and _has_fresh_heartbeat(attempt):
        # The job may only seem gone: Slurm's PrivateData hides a colleague's job, and it may be on another cluster.
        return RunActivity("running", None, attempt, job, None)
    return judged(run, attempt, job, slurm)


def quick_activity(run: RunDir) -> RunActivity:
    """Like `activity`, but skips squeue, which can take 20 seconds to fail, if the heartbeat is fresh."""
    attempt = latest_attempt(run)
    if attempt and _has_fresh_heartbeat(attempt):
        return RunActivity("running", None, attempt, likely_job(run, attempt), None)
    return activity(run)


def judged(run: RunDir, attempt: Attempt | None, job: JobRecord | None, slurm: JobState | None) -> RunActivity:
    """Returns the state that follows from these records and this answer of Slurm's."""
    return RunActivity(*_state(run, attempt, job, slurm), attempt, job, slurm)


def refuse_if_queued(run: RunDir) -> None:
    """Refuses to start a run whose Slurm job is still queued or running. The lease only covers a running one."""
    job = current_job(run)
    if job is None:
        return
    now = activity(run)
    if now.is_active and now.slurm:
        raise InputError(
            f"run.dir={run} is in use: it is {now.state} as Slurm job {job.id}. "
            f"Stop it with 'k3 stop {run}', or choose another run.dir."
        )


def _has_fresh_heartbeat(attempt: Attempt) -> bool:
    return attempt.is_live() and time.time() - attempt.heartbeat < 5 * HEARTBEAT_SECONDS


def _state(
    run: RunDir, attempt: Attempt | None, job: JobRecord | None, slurm: JobState | None
) -> tuple[str, str | None]:
    """Returns the run's state, and the reason for it if there is one."""
    if job and attempt and attempt.job != job.id:
        attempt = None  # It was before this job.
    if attempt and attempt.state == "finished":
        return "finished", None
    if job and slurm and not slurm.is_over and run.requested(cancel_request(job.id)):
        return "stopped", f"k3 stop. Job {job.id} stays in the queue until its owner cancels it, or it starts and ends"
    if job and slurm:
        this_start = attempt is not None and attempt.restarts == slurm.restarts
        is_being_requeued = slurm.is_ending and slurm.restarts > (attempt.restarts if attempt else 0)
        if slurm.is_waiting or is_being_requeued:
            return "queued", slurm.reason
        if slurm.is_running and not this_start:
            return "running", "starting"
    if job and (attempt is None or attempt.state == "requeued"):
        if slurm is None or not slurm.is_over:
            return "queued", None if slurm else "Slurm cannot be asked from here"
        if attempt and slurm.has_failed and not run.requested("stop"):
            return "failed", f"job {job.id} ended ({slurm.state}) instead of starting again; see k3 logs"
        if attempt or run.requested("stop") or slurm.state == "CANCELLED":
            return "stopped", "its job was cancelled in the queue"
        return "failed", f"job {job.id} ended before the trainer started; see k3 logs"
    if attempt is None:
        return "stopped", "it has not started"
    if attempt.state not in ("running", "restarted"):
        return attempt.state.replace("requeued", "stopped"), attempt.reason
    # The lease says that the attempt is running. It may have been killed.
    if attempt.is_live() and not _slurm_says_over(attempt, job, slurm):
        return "running", None
    if slurm and slurm.is_running:
        return "running", None
    if slurm and slurm.state == "CANCELLED":
        return "stopped", "scancel"
    how = f" ({slurm.state})" if slurm and slurm.state != "GONE" else ""
    return "failed", f"it was killed{how}, and can be resumed"


def _slurm_says_over(attempt: Attempt, job: JobRecord | None, slurm: JobState | None) -> bool:
    """Whether Slurm knows the attempt to be over. An attempt under the user's own srun has a job but no job record."""
    if slurm:
        return slurm.is_over
    return job is None and attempt.process_exists() is None and job_is_over(attempt)
