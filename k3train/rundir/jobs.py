"""``jobs/``: a record of each Slurm job that was submitted for a run. The submitting machine writes them."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Annotated

from pydantic import Field

from k3train.errors import InputError
from k3train.rundir.lease import Attempt, latest_attempt
from k3train.rundir.run_dir import RunDir
from k3train.storage import locate
from k3train.storage.records import UNREADABLE, Count, Moment, read_record


@dataclass(frozen=True)
class JobRecord:
    """One submitted Slurm job."""

    # Slurm's job id: one word, which cannot begin with a dash.
    id: Annotated[str, Field(pattern=r"^\w[\w+.-]*$")]
    time: Moment
    after_attempt: Count  # The number of the run's last attempt (start of its ranks) before the submission.


def cancel_request(job_id: str) -> str:
    """Returns the name of the request that makes a queued job end as it starts. Only its owner can scancel it."""
    return f"cancel-{job_id}"


def record_job(run: RunDir, job_id: str, after_attempt: int) -> None:
    folder = locate(run.path / "jobs")
    (folder / f"{len(folder.names()) + 1:04d}.json").write_json(asdict(JobRecord(job_id, time.time(), after_attempt)))


def newest_record(run: RunDir) -> JobRecord | None:
    """Returns the job that was submitted last. Raises `InputError` if its record is damaged."""
    names = _record_names(run)
    return read_record(locate(run.path / "jobs" / names[-1]), JobRecord) if names else None


def last_job(run: RunDir, attempt: Attempt | None = None) -> JobRecord | None:
    """Returns the last job, or None if the run has since been started in another way.

    In a copy of a run directory, this may be the original's job. `attempt` is the run's latest attempt, if the caller
    has read it already.
    """
    if not _record_names(run):
        return None
    attempt = attempt or latest_attempt(run)
    try:
        job = newest_record(run)
    except InputError as error:
        if not (attempt and attempt.job):
            raise InputError(f"{error}. Cancel the run's job if squeue shows one, and delete that file.") from None
        job = JobRecord(attempt.job, attempt.started, attempt.number - 1)
    if job is None or attempt is None:
        return job
    has_not_started = attempt.number <= job.after_attempt
    return job if has_not_started or attempt.job == job.id else None


def current_job(run: RunDir, attempt: Attempt | None = None) -> JobRecord | None:
    """Returns the last job if it is this directory's own. A copy must neither await nor cancel its original's."""
    job = last_job(run, attempt)
    original = run.identity().copied_from if job else None
    return None if original and len(_record_names(run)) <= original.jobs else job


def likely_job(run: RunDir, attempt: Attempt | None = None) -> JobRecord | None:
    """Returns the best guess at `current_job` when files may be damaged.

    Use it only for display. Only what `current_job` returns may be cancelled or changed.
    """
    for find in (current_job, last_job):
        with suppress(*UNREADABLE):
            return find(run, attempt)
    return None


def _record_names(run: RunDir) -> list[str]:
    return [name for name in locate(run.path / "jobs").names() if name.removesuffix(".json").isdigit()]
