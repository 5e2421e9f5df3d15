"""All runs under a folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from k3train.errors import InputError, K3Error
from k3train.launch.slurm.client import job_states
from k3train.oncall.status import status
from k3train.rundir import RunDir
from k3train.rundir.jobs import likely_job
from k3train.rundir.records import UNREADABLE
from k3train.rundir.salvage import find_run

_ORDER = ("stalled", "failed", "unreadable", "running", "queued", "stopped", "finished")


def list_runs(folder: str, depth: int) -> list[dict[str, Any]]:
    """The status of each, those that need a person first. Slurm is asked once."""
    root = Path(os.path.abspath(os.path.expanduser(folder)))
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give one that holds run directories.")
    os.listdir(root)  # To be refused here is an error, and further down it is not.
    runs = [RunDir(path) for path in _find(root, depth)]
    jobs = set()
    for run in runs:
        with suppress(OSError):
            jobs |= {job.id} if (job := likely_job(run)) else set()
    known = job_states(sorted(jobs)) if jobs else {}
    rows = []
    for run in runs:
        try:
            rows.append(status(find_run(run.path), known.get))
        except (K3Error, *UNREADABLE) as error:
            rows.append({"name": run.path.name, "dir": str(run), "state": "unreadable", "reason": str(error)})
    return sorted(rows, key=lambda row: (_ORDER.index(row["state"]), row.get("step_age_seconds") or 0))


def _is_run(folder: Path) -> bool:
    """Any two of a run's marks will do, since one may have been lost."""
    marks = [name for name in ("run.json", "config.yaml", "attempts/0001/lease.json") if (folder / name).is_file()]
    return len(marks) >= 2


def _find(root: Path, depth: int) -> Iterator[Path]:
    """Level by level, and never into a run or a dataset, which may have millions of files."""
    level = [root]
    seen = set()
    for _ in range(depth + 1):
        below = []
        for folder in level:
            with suppress(OSError):
                if (real := folder.resolve()) in seen:
                    continue
                seen.add(real)
                if _is_run(folder):
                    yield folder
                elif not (folder / "zarr.json").exists():
                    below += sorted(e.path for e in os.scandir(folder) if e.is_dir() and not e.name.startswith("."))
        level = [Path(path) for path in below]
