"""``benchmarks/jobs/``: a folder for each try to score a checkpoint in a side job.

Whoever makes a try's folder starts its job and writes ``job.json``. The job writes ``end.json``. For a job that could
not, whoever finds that out writes ``lost.json``.
"""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from k3train.rundir.run_dir import RunDir
from k3train.storage import locate
from k3train.storage.records import Moment, RecordFormat

_FORMAT = RecordFormat(version=1, name="k3train-side-job")
_FOLDER_NAME = re.compile(r"step-(\d+)-branch-(\d+)-try-(\d+)")
_START = "job.json"
_END = "end.json"
_LOST = "lost.json"


@dataclass(frozen=True)
class SideJobStart:
    """How a try was started. It has neither `job` nor `pid` until that has succeeded."""

    time: Moment
    on_slurm: bool
    is_last_try: bool
    job: str | None = None  # Slurm's id.
    host: str | None = None  # With `pid` and `process_began`, a local run's process.
    pid: int | None = None
    process_began: float | None = None

    @property
    def name(self) -> str | None:
        """The job or process, as messages name it."""
        if self.job:
            return f"job {self.job}"
        return f"process {self.pid} on {self.host}" if self.pid else None


@dataclass(frozen=True)
class SideJobEnd:
    """How a try ended: with `scores`, or else for a `reason`."""

    time: Moment
    reason: str | None = None
    scores: dict[str, float] = field(default_factory=dict)
    gave_up: bool = False  # Whether no further try follows a failure.
    called_off: bool = False  # Whether the scores were no longer wanted, as after a rollback or a release.


@dataclass(frozen=True)
class SideJob:
    """Try `number`, from 1, to score the checkpoint that `course` made at `step`."""

    run: RunDir
    step: int
    course: int
    number: int

    @property
    def folder(self) -> Path:
        return _jobs_folder(self.run) / f"step-{self.step:08d}-branch-{self.course}-try-{self.number}"

    @property
    def log(self) -> Path:
        return self.folder / "job.log"

    @property
    def slurm_name(self) -> str:
        """The name by which its Slurm job is found. Unlike an id it is never reused, nor shared by a run's copy."""
        return f"k3-eval-{self.step}-{self.course}-{self.number}-{self.run.identity().id[:8]}"

    def claim(self) -> bool:
        """Makes the try's folder, and returns whether this call did. Only one caller does, also on NFS."""
        self.run.check_mounted()
        try:
            self.folder.mkdir(parents=True)
        except FileExistsError:
            return False
        return True

    def write_start(self, start: SideJobStart) -> None:
        _FORMAT.write(locate(self.folder / _START), asdict(start))

    def write_end(self, end: SideJobEnd, *, by_the_job: bool) -> None:
        _FORMAT.write(locate(self.folder / (_END if by_the_job else _LOST)), asdict(end))

    def start(self) -> SideJobStart | None:
        return _FORMAT.read_informational(locate(self.folder / _START), SideJobStart)

    def end(self) -> SideJobEnd | None:
        """Returns how the try ended, if it has. Scores count first, and then why someone else has ended it."""
        # Listing, unlike a look-up, is not answered from NFS's cache of missing names.
        names = locate(self.folder).names()
        own, lost = (
            _FORMAT.read_informational(locate(self.folder / name), SideJobEnd) if name in names else None
            for name in (_END, _LOST)
        )
        return own if own and own.reason is None else lost or own


def _jobs_folder(run: RunDir) -> Path:
    return run.path / "benchmarks" / "jobs"


def side_jobs(run: RunDir) -> list[SideJob]:
    """Returns all tries, by step, course and number."""
    matches = filter(None, map(_FOLDER_NAME.fullmatch, locate(_jobs_folder(run)).names()))
    return [SideJob(run, *key) for key in sorted((int(m[1]), int(m[2]), int(m[3])) for m in matches)]


def last_side_jobs(run: RunDir) -> dict[tuple[int, int], SideJob]:
    """Returns the last try for each checkpoint, by its step and course."""
    return {(job.step, job.course): job for job in side_jobs(run)}
