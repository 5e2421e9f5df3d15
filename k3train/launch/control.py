"""Asking a run, wherever it runs, to save or to stop."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from k3train.errors import InputError, K3Error
from k3train.launch.slurm.scheduler import cancel
from k3train.launch.status import ACTIVE, status
from k3train.rundir import RunDir
from k3train.rundir.events import Start, Synced
from k3train.rundir.remote import Remote


def pauses(seconds: float | None, longest: float = 5.0) -> Iterator[None]:
    """Yields at once, and then after ever longer pauses, for `seconds`."""
    deadline, pause = None if seconds is None else time.monotonic() + seconds, 0.1
    yield
    while deadline is None or time.monotonic() < deadline:
        time.sleep(pause := min(1.3 * pause, longest))
        yield


def takes_requests(run: RunDir) -> bool:
    """Whether the newest supervisor answers requests for stacks and exclusions. One that is not up yet will."""
    start = next(run.events_of(Start), None)
    return start is None or start.answers


def wait(run: RunDir, timeout: float | None) -> dict[str, Any]:
    for _ in pauses(timeout):
        if (now := status(run))["state"] not in ACTIVE:
            return now
    raise TimeoutError(f"{run} is still {now['state']} after {timeout:g} s")


def stop(run: RunDir, timeout: float | None) -> dict[str, Any]:
    """The request stays until the user starts the run again, so no requeue can undo it. A timeout of 0 only asks."""
    if (now := status(run))["state"] not in ACTIVE:
        return now
    run.request("stop")
    for _ in pauses(timeout):
        now = status(run)
        if now["state"] == "queued" and now["slurm_state"] not in (None, "RUNNING"):
            cancel(now["job_id"])
        elif now["state"] not in ACTIVE:
            return now
    if timeout == 0:
        return now
    raise K3Error(
        f"{run} is still {now['state']} after {timeout:g} s. It will stop at the end of its step"
        + (f"; scancel {now['job_id']} ends it without waiting." if now["job_id"] else ".")
    )


def save(run: RunDir, timeout: float | None) -> dict[str, Any]:
    if (now := status(run))["state"] not in ("running", "stalled"):
        raise InputError(f"{run} is {now['state']}, so there is nothing new to save")
    run.request("save")
    for _ in pauses(timeout):
        done, now = not run.requested("save"), status(run)
        if done or timeout == 0:
            return now
        if now["state"] not in ACTIVE:
            run.withdraw("save")
            raise K3Error(f"{run} {now['state']} before it could save")
    raise K3Error(f"{run} has not saved after {timeout:g} s. It will at the end of its step.")


def upload(run: RunDir) -> list[int] | None:
    """Gives the steps that it sent to ``checkpoint.remote``. Nothing if there is none, or while the run does so."""
    settings = run.config().checkpoint
    if not settings.remote or (now := status(run))["state"] in ("running", "stalled"):
        return None
    if steps := sorted(Remote(run, settings.remote).catch_up(settings)):
        with suppress(OSError):  # It may be a colleague's run.
            run.events.drop_torn_line()
        run.record(now["attempt"], Synced(steps=steps))
    return steps
