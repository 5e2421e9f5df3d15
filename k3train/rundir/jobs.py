"""The Slurm jobs that were submitted for a run. A login node writes these."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Annotated

from pydantic import Field

from k3train.errors import InputError
from k3train.rundir.lease import Attempt, latest_attempt
from k3train.rundir.records import UNREADABLE, Count, Moment, read_record
from k3train.rundir.run_dir import RunDir
from k3train.storage import locate


@dataclass(frozen=True)
class JobRecord:
    id: Annotated[str, Field(pattern=r"^\w[\w+.-]*$")]
    time: Moment
    after_attempt: Count  # The last attempt before it.


def record_job(run: RunDir, job_id: str, after_attempt: int) -> None:
    folder = locate(run.path / "jobs")
    (folder / f"{len(folder.names()) + 1:04d}.json").write_json(asdict(JobRecord(job_id, time.time(), after_attempt)))


def newest_record(run: RunDir) -> JobRecord | None:
    """The job that was submitted last. Raises `InputError` if its record is damaged."""
    names = _record_names(run)
    return read_record(locate(run.path / "jobs" / names[-1]), JobRecord) if names else None


def last_job(run: RunDir, attempt: Attempt | None = None) -> JobRecord | None:
    """The last job, unless the run has since been started in another way. A copy's may be its original's."""
    if not _record_names(run):
        return None
    attempt = attempt or latest_attempt(run)
    try:
        job = newest_record(run)
    except InputError as error:
        if not (attempt and attempt.job):
            raise InputError(f"{error}. Cancel the run's job if squeue shows one, and delete that file.") from None
        job = JobRecord(attempt.job, attempt.started, attempt.number - 1)
    is_current = job is None or attempt is None or attempt.number <= job.after_attempt or attempt.job == job.id
    return job if is_current else None


def current_job(run: RunDir, attempt: Attempt | None = None) -> JobRecord | None:
    """The last job, if it is this directory's own. A copy must neither wait for its original's job nor cancel it."""
    job = last_job(run, attempt)
    original = run.identity().copied_from if job else None
    return None if original and len(_record_names(run)) <= original.jobs else job


def likely_job(run: RunDir, attempt: Attempt | None = None) -> JobRecord | None:
    """`current_job` as far as damaged files tell it. It is for showing: only that one may be cancelled or changed."""
    for find in (current_job, last_job):
        with suppress(*UNREADABLE):
            return find(run, attempt)
    return None


def _record_names(run: RunDir) -> list[str]:
    return [name for name in locate(run.path / "jobs").names() if name.removesuffix(".json").isdigit()]
