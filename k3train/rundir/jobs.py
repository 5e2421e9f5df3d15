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


def current_job(run: RunDir, attempt: Attempt | None = None) -> Job | None:
    """The last job, unless the run has since been started in another way."""
    folder, attempt = locate(run.path / "jobs"), attempt or latest_attempt(run)
    if not (names := [name for name in folder.names() if name.removesuffix(".json").isdigit()]):
        return None
    job = Job(**(folder / names[-1]).read_json())
    return job if attempt is None or attempt.number <= job.after_attempt or attempt.job == job.id else None
