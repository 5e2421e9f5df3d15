"""``k3 logs``: finds a run's log file and follows it, from one attempt to the next."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

from k3train.errors import InputError
from k3train.launch.activity import quick_activity
from k3train.rundir import RunDir
from k3train.rundir.events import Start
from k3train.rundir.jobs import likely_job
from k3train.rundir.lease import latest_attempt

_TAIL_BYTES = 1 << 20
_POLL_SECONDS = 0.5
_POLLS_PER_STATUS = 10


def log_path(run: RunDir, attempt: int | None, node: str | None) -> Path | None:
    """Returns the log file of a node in an attempt, or None if there is none yet.

    The default is the supervisor's node in the last attempt; or Slurm's own log, if the newest job has not begun an
    attempt.
    """
    latest = latest_attempt(run)
    job = likely_job(run, latest)
    wants_default = attempt is None and node is None
    if wants_default and job and (latest is None or latest.job != job.id):
        return next(iter(sorted((run.logs / "slurm").glob(f"{job.id}_0_log.out"))), None)
    number = attempt or (latest.number if latest else 0)
    logs = {file.stem: file for file in sorted(run.attempt_logs(number).glob("*.log"))}
    if (node and node not in logs) or (attempt and not logs):
        raise InputError(f"attempt {number} of {run} has logs of {', '.join(list(logs)[:8]) or 'no node'}")
    hosts = (start.host for start in run.events_of(Start) if start.attempt == number)
    return logs.get(node or next(hosts, "")) or next(iter(logs.values()), None)


def read_log(run: RunDir, attempt: int | None, node: str | None, lines: int, follow: bool) -> Iterator[str]:
    """Yields the last `lines` lines of a log; and then, with `follow`, all new text until the run has ended."""
    path = log_path(run, attempt, node)
    offset = 0
    polls = 0
    if path:
        offset = max(0, path.stat().st_size - _TAIL_BYTES)
        text, offset = _read_from(path, offset)
        yield "".join(text.splitlines(keepends=True)[-lines:])
    while follow:
        newest = path
        if polls % _POLLS_PER_STATUS == 0:
            follow = quick_activity(run).is_active
            newest = log_path(run, attempt, node)
        time.sleep(_POLL_SECONDS)
        polls += 1
        if path:
            text, offset = _read_from(path, offset)
            yield text
        if newest and newest != path:
            path = newest
            text, offset = _read_from(newest, 0)
            yield text


def _read_from(path: Path, offset: int) -> tuple[str, int]:
    """Returns the text from the byte `offset` to the end of the file, and the offset of that end."""
    with open(path, "rb") as stream:
        stream.seek(offset)
        return stream.read().decode(errors="replace"), stream.tell()
