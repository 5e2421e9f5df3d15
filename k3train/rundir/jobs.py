"""The Slurm jobs that were submitted for a run. A login node writes these."""

from __future__ import annotations

import time
from dataclasses import asdict, dataclass

from k3train.rundir.layout import RunDir
from k3train.rundir.lease import Attempt, latest_attempt
from k3train.storage import locate


@dataclass(frozen=True)
class Job:
    id: str
    time: float
    after_attempt: int  # The last attempt before it.


def record_job(run: RunDir, job_id: str, after_attempt: int) -> None:
    folder = locate(run.path / "jobs")
    (folder / f"{len(folder.names()) + 1:04d}.json").write_json(asdict(Job(job_id, time.time(), after_attempt)))


def last_job(run: RunDir, attempt: Attempt | None = None) -> Job | None:
    """The last job, unless the run has since been started in another way. A copy's may be its original's."""
    if not (names := _record_names(run)):
        return None
    attempt = attempt or latest_attempt(run)
    job = Job(**locate(run.path / "jobs" / names[-1]).read_json())
    return job if attempt is None or attempt.number <= job.after_attempt or attempt.job == job.id else None


def current_job(run: RunDir, attempt: Attempt | None = None) -> Job | None:
    """The last job, if it is this directory's own. A copy must neither wait for its original's job nor cancel it."""
    job = last_job(run, attempt)
    original = run.identity().copied_from if job else None
    return None if original and len(_record_names(run)) <= original.jobs else job


def _record_names(run: RunDir) -> list[str]:
    return [name for name in locate(run.path / "jobs").names() if name.removesuffix(".json").isdigit()]
