"""``k3 list``: finds the runs under a folder, and gets the status of each."""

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
from k3train.rundir.salvage import find_run
from k3train.storage.records import UNREADABLE

_STATE_ORDER = ("stalled", "failed", "unreadable", "running", "queued", "stopped", "finished")


def list_runs(folder: str, depth: int) -> list[dict[str, Any]]:
    """Returns the status of each run within `depth` levels, those that need attention first. Slurm is asked once."""
    root = Path(os.path.abspath(os.path.expanduser(folder)))
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give one that holds run directories.")
    os.listdir(root)  # Raises if the folder itself cannot be read. Unreadable folders below it are skipped.
    runs = [RunDir(path) for path in find_runs(root, depth)]
    job_ids = set()
    for run in runs:
        with suppress(OSError):
            if job := likely_job(run):
                job_ids.add(job.id)
    slurm_states = job_states(sorted(job_ids)) if job_ids else {}
    rows = []
    for run in runs:
        try:
            rows.append(status(find_run(run.path), slurm_states.get, brief=True))
        except (K3Error, *UNREADABLE) as error:
            rows.append({"name": run.path.name, "dir": str(run), "state": "unreadable", "reason": str(error)})
    return sorted(rows, key=lambda row: (_STATE_ORDER.index(row["state"]), row.get("step_age_seconds") or 0))


def _is_run(folder: Path) -> bool:
    """Returns whether a folder has at least two of a run's three marker files. One may have been lost."""
    marks = [name for name in ("run.json", "config.yaml", "attempts/0001/lease.json") if (folder / name).is_file()]
    return len(marks) >= 2


def find_runs(root: Path, depth: int) -> Iterator[Path]:
    """Yields run directories, level by level. It never enters a run or a dataset, which may have millions of files."""
    level = [root]
    seen = set()
    for _ in range(depth + 1):
        below = []
        for folder in level:
            with suppress(OSError):
                real = folder.resolve()
                if real in seen:  # Reached before, through a symbolic link.
                    continue
                seen.add(real)
                if _is_run(folder):
                    yield folder
                elif not (folder / "zarr.json").exists():  # That file marks a prepared dataset.
                    below += sorted(
                        entry.path for entry in os.scandir(folder) if entry.is_dir() and not entry.name.startswith(".")
                    )
        level = [Path(path) for path in below]
