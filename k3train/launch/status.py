"""A run's state, from its directory and, where there is one, from Slurm."""

from __future__ import annotations

import time
from typing import Any

from k3train.errors import InputError
from k3train.launch.slurm.scheduler import JobState, job_is_over, job_state
from k3train.rundir import RunDir
from k3train.rundir.bad_nodes import bad_nodes
from k3train.rundir.checkpoints import Tier
from k3train.rundir.jobs import Job, current_job
from k3train.rundir.lease import Attempt, latest_attempt

ACTIVE = ("queued", "running", "stalled")
# A run is stalled after this long without a step or an event, or after this many usual steps if that is longer.
_STALL_SECONDS, _STALL_STEPS = 1800, 20


def status(run: RunDir) -> dict[str, Any]:
    config, attempt = run.config(), latest_attempt(run)
    job = current_job(run, attempt)
    slurm = job_state(job.id) if job else None
    if attempt and attempt.state == "running":
        attempt = latest_attempt(run)  # It may have ended while Slurm was asked.
    line = next(run.metrics.backward(), {})
    saved = {tier.name: tier.newest_step() for tier in (Tier.local(run), Tier.shared(run))}
    state, reason = _state(run, attempt, job, slurm)
    if state == "running" and attempt and attempt.state == "running":
        last_sign = max(attempt.started, line.get("time", 0), next(run.events.backward(), {}).get("time", 0))
        if attempt.is_silent():
            state, reason = "stalled", "its launcher has stopped beating"
        elif time.time() - last_sign > max(_STALL_SECONDS, _STALL_STEPS * line.get("seconds", 0)):
            state, reason = "stalled", "no step has finished for a long time"
    return {
        "name": config.run.name,
        "dir": str(run),
        "state": state,
        "reason": reason,
        "step": line.get("step", 0),
        "steps": config.train.steps,
        "loss": line.get("loss"),
        "tokens_per_second": line.get("tokens_per_second"),
        "step_seconds": line.get("seconds"),
        "step_age_seconds": time.time() - line["time"] if "time" in line else None,
        "attempt": attempt.number if attempt else 0,
        "host": attempt and attempt.host,
        "checkpoint_step": max(filter(None, saved.values()), default=None),
        "shared_checkpoint_step": saved["shared"],
        "bad_nodes": bad_nodes(run),
        "job_id": job.id if job else attempt and attempt.job,
        "slurm_state": slurm and slurm.state,
    }


def _state(run: RunDir, attempt: Attempt | None, job: Job | None, slurm: JobState | None) -> tuple[str, str | None]:
    if job and attempt and attempt.job != job.id:
        attempt = None  # It was before this job.
    if attempt and attempt.state == "finished":
        return "finished", None
    if job and slurm:
        this_start = attempt is not None and attempt.restarts == slurm.restarts
        if slurm.is_waiting or (slurm.is_ending and slurm.restarts > (attempt.restarts if attempt else 0)):
            return "queued", slurm.reason
        if slurm.is_running and not this_start:
            return "running", "starting"
    if job and (attempt is None or attempt.state == "requeued"):
        if slurm is None or not slurm.is_over:
            return "queued", None if slurm else "Slurm cannot be asked from here"
        if attempt or run.requested("stop") or slurm.state == "CANCELLED":
            return "stopped", "its job was cancelled in the queue"
        return "failed", f"job {job.id} ended before the trainer started; see k3 logs"
    if attempt is None:
        return "stopped", "it has not started"
    if attempt.state not in ("running", "restarted"):
        return attempt.state.replace("requeued", "stopped"), attempt.reason
    if attempt.is_live() and not (
        slurm.is_over if slurm else attempt.process_exists() is None and job_is_over(attempt)
    ):
        return "running", None
    if slurm and slurm.is_running:
        return "running", None
    if slurm and slurm.state == "CANCELLED":
        return "stopped", "scancel"
    return "failed", f"it was killed{f' ({slurm.state})' if slurm else ''}, and can be resumed"


def refuse_if_queued(run: RunDir) -> None:
    """The lease keeps out a second trainer. This keeps out one that a waiting job would run into."""
    if (job := current_job(run)) and (now := status(run))["state"] in ACTIVE and now["slurm_state"]:
        raise InputError(
            f"run.dir={run} is in use: it is {now['state']} as Slurm job {job.id}. "
            f"Stop it with 'k3 stop {run}', or choose another run.dir."
        )
