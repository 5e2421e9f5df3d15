"""Opens a run with damaged files, for the commands that must always work, such as ``k3 status`` and ``k3 stop``."""

from __future__ import annotations

import os
from contextlib import suppress

from k3train.config import Config
from k3train.config.loader import from_dict
from k3train.rundir.lease import attempt_folder, latest_number
from k3train.rundir.run_dir import RunDir
from k3train.storage import locate
from k3train.storage.records import UNREADABLE


def find_run(path: str | os.PathLike[str]) -> RunDir:
    """Returns the run at `path`. Unlike `RunDir.open`, it reads no file if the run has been started or submitted."""
    run = RunDir(path)
    has_attempts = any(run.path.glob("attempts/*/lease.json"))
    has_jobs = run.exists() and bool(locate(run.path / "jobs").names())
    return run if has_attempts or has_jobs else RunDir.open(path)


def last_known_config(run: RunDir) -> Config:
    """Returns the run's config. If ``config.yaml`` cannot be read, it falls back on the newest attempt's copy."""
    try:
        return run.config()
    except UNREADABLE:
        for number in range(latest_number(run), 0, -1):
            with suppress(*UNREADABLE):
                return from_dict(locate(attempt_folder(run, number) / "config.json").read_json())
        raise
