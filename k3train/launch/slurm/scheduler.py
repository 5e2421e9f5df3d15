"""Questions and orders to Slurm. They go to `squeue`, which is current, and not to `sacct`, which can lag or be off."""

from __future__ import annotations

import subprocess
from dataclasses import dataclass

from k3train.errors import K3Error
from k3train.launch.children import signals_held
from k3train.rundir.lease import Attempt

_TIMEOUT_SECONDS = 20
_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_RUNNING = {"RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING"}
_ENDING = {"COMPLETING", "STAGE_OUT"}


@dataclass(frozen=True)
class JobState:
    state: str
    reason: str | None = None
    restarts: int = 0

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def is_running(self) -> bool:
        return self.state in _RUNNING

    @property
    def is_ending(self) -> bool:
        return self.state in _ENDING

    @property
    def is_over(self) -> bool:
        return not (self.is_waiting or self.is_running or self.is_ending)


def _call(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS, stdin=subprocess.DEVNULL
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def job_state(job: str) -> JobState | None:
    """Nothing, if Slurm cannot be asked. A job that it has forgotten is over."""
    answer = _call("squeue", "--noheader", "--states=all", f"--jobs={job}", "--Format=State:|,RestartCnt:|,Reason:")
    if answer.returncode and "Invalid job id" not in answer.stderr:
        return None
    if answer.stdout.count("|") < 2:
        return JobState("GONE")
    state, restarts, reason = (field.strip() for field in answer.stdout.splitlines()[0].split("|", 2))
    return JobState(state, None if reason == "None" else reason, int(restarts) if restarts.isdigit() else 0)


def job_is_over(attempt: Attempt) -> bool:
    """Whether Slurm vouches that the attempt's processes are gone."""
    now = job_state(attempt.job) if attempt.job else None
    return now is not None and (now.is_over or now.is_waiting or now.restarts > attempt.restarts)


def _order(*command: str) -> None:
    if (answer := _call(*command)).returncode:
        raise K3Error(f"{' '.join(command)} failed: {answer.stderr.strip()}")


def requeue(job: str) -> None:
    # Slurm signals all of the job's processes at once, and that includes this command.
    with signals_held():
        _order("scontrol", "requeue", job)


def cancel(job: str) -> None:
    _order("scancel", job)
