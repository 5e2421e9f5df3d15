"""Finds out whether a side job that has recorded no end is still alive, and ends it on request."""

from __future__ import annotations

import socket
import time
from contextlib import suppress

import psutil

from k3train.errors import K3Error
from k3train.launch.slurm import client
from k3train.rundir.side_jobs import SideJob, SideJobStart

HEARTBEAT_SECONDS = 10.0  # How often a local side job touches its folder.
# How long a try may be silent: until its start is recorded, or if it is a process on another machine.
_SILENT_SECONDS = 120.0
_SAME_TIME_SECONDS = 5.0  # A process's start time moves a little when the clock is set.


def cause_of_death(job: SideJob) -> str | None:
    """Returns what has become of a try whose job is gone. None if it is alive, or if Slurm cannot be asked."""
    start = job.start()
    is_silent = time.time() - job.folder.stat().st_mtime > _SILENT_SECONDS
    if start is None or start.name is None:
        if not is_silent or (start and start.on_slurm and _may_be_in_slurm(job)):
            return None
        return "whoever was starting it was killed"
    if start.job:
        if _may_be_in_slurm(job):
            return None
        state = client.job_state(start.job)
        return f"{start.name} has ended" + (f" as {state.state}" if state and state.state != "GONE" else "")
    is_alive = _process_of(start) is not None if start.host == socket.gethostname() else not is_silent
    return None if is_alive else f"{start.name} was killed"


def cancel(job: SideJob) -> None:
    """Ends a try's job, if it can. One that stays ends by itself once it finds that it is not wanted."""
    start = job.start()
    with suppress(K3Error, psutil.Error):
        if start and start.on_slurm:
            for job_id in client.jobs_named(job.slurm_name):
                client.cancel(job_id)
        elif start and start.host == socket.gethostname():
            process = _process_of(start)
            # A copy of the run has the original's records, and must not end its process.
            if process and str(job.run) in process.cmdline():
                process.terminate()


def _may_be_in_slurm(job: SideJob) -> bool:
    try:
        return bool(client.jobs_named(job.slurm_name))
    except K3Error:
        return True


def _process_of(start: SideJobStart) -> psutil.Process | None:
    """Returns the process of a local side job on this machine, unless it has ended."""
    if start.pid is None or start.process_began is None:
        return None
    with suppress(psutil.Error):
        process = psutil.Process(start.pid)
        is_same = abs(process.create_time() - start.process_began) < _SAME_TIME_SECONDS
        return process if is_same and process.status() != psutil.STATUS_ZOMBIE else None
    return None
