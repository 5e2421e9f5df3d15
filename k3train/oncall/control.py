"""Asking a run, wherever it runs, to save or to stop. The request comes first, and needs no other file of the run."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from k3train.checkpoint.store.remote import Remote
from k3train.checkpoint.store.tiers import Tier
from k3train.config.slurm import SlurmConfig
from k3train.errors import InputError, K3Error
from k3train.launch.activity import ACTIVE, RunActivity, activity, quick_activity
from k3train.launch.slurm.client import cancel
from k3train.launch.slurm.watchdog_job import WatchdogJob
from k3train.oncall.status import status
from k3train.rundir import RunDir
from k3train.rundir.events import Start, Synced
from k3train.rundir.jobs import current_job, newest_record
from k3train.rundir.lease import check_record
from k3train.rundir.records import UNREADABLE
from k3train.storage.timeouts import within

_ANSWER_SECONDS = 15


def pauses(seconds: float | None, longest: float = 5.0) -> Iterator[None]:
    """Yields at once, and then after ever longer pauses, for `seconds`."""
    deadline = None if seconds is None else time.monotonic() + seconds
    pause = 0.1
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
    """The request stays until the user starts the run again, so no requeue can undo it. A timeout of 0 only asks.

    A job that cannot be cancelled stays queued. It ends as it starts, without a step.
    """
    was_requested = run.requested("stop")
    refusal = _request(run, "stop")
    first = quick_activity(run)
    if refusal and first.is_active:
        raise refusal
    if not first.is_active:
        if not (refusal or was_requested) and _is_surely_over(run, first):
            run.withdraw("stop")
        return _summary(run, first)
    for now in _watch(run, first, timeout):
        if now.state == "queued" and not _cancel_waiting_job(run, now):
            return _summary(run, now)
        if not now.is_active:
            return _summary(run, now)
        if now.attempt and first.attempt and now.attempt.holder == first.attempt.holder and now.attempt.is_live():
            _request(run, "stop")  # A start takes the lease, and then clears the request of the stop before it.
    if timeout == 0:
        return _summary(run, now)
    raise K3Error(
        f"{run} is still {now.state} after {timeout:g} s. It will stop at the end of its step"
        + (f"; scancel {now.job.id} ends it without waiting." if now.job else ".")
    )


def save(run: RunDir, timeout: float | None) -> dict[str, Any]:
    """A timeout of 0 only asks."""
    if refusal := _request(run, "save"):
        raise refusal
    first = quick_activity(run)
    if first.state != "running":
        run.withdraw("save")
        raise InputError(f"{run} is {first.state}, so there is nothing new to save")
    for now in _watch(run, first, timeout):
        if timeout == 0 or not run.requested("save"):
            return _summary(run, now)
        if not now.is_active:
            run.withdraw("save")
            raise K3Error(f"{run} {now.state} before it could save")
    raise K3Error(f"{run} has not saved after {timeout:g} s. It will at the end of its step.")


def _request(run: RunDir, name: str) -> InputError | None:
    """Makes the request as an empty file, which a full disk has room for. Gives the error if it cannot."""
    file = run.path / "requests" / name
    try:
        if not run.requested(name):
            file.parent.mkdir(exist_ok=True)
            file.touch()
    except OSError as error:
        return InputError(f"k3 {name} needs write access to {file.parent} ({error.strerror}). Run it as its owner.")
    return None


def _watch(run: RunDir, first: RunActivity, timeout: float | None) -> Iterator[RunActivity]:
    """Yields `first`, and then a new look after each pause. A file system that is away for a moment costs one."""
    looks = pauses(timeout, longest=2)
    next(looks)
    yield first
    for _ in looks:
        try:
            now = quick_activity(run)
        except OSError:
            continue
        yield now


def _is_surely_over(run: RunDir, now: RunActivity) -> bool:
    """Whether nothing but a person can start the run again."""
    try:
        check_record(run)
        newest_record(run)
    except UNREADABLE:
        return False
    if now.job and not (now.slurm and now.slurm.is_over):
        return False
    attempt = now.attempt
    if now.job and now.state == "failed" and not (attempt and attempt.job == now.job.id):
        return False  # Its watchdog may yet revive a job that was killed before the trainer started.
    return attempt is None or attempt.state in ("finished", "stopped", "failed") or attempt.process_exists() is False


def _cancel_waiting_job(run: RunDir, now: RunActivity) -> bool:
    """Gives False if the job will stay in the queue: Slurm does not obey, or the job may be another directory's."""
    if now.slurm is None:
        return False
    if now.slurm.is_running:  # It has saved, and is about to go back into the queue.
        return True
    with suppress(K3Error, *UNREADABLE):
        if job := current_job(run, now.attempt):
            WatchdogJob(run, SlurmConfig(), job.id).cancel()
            cancel(job.id)
            return True
    return False


def _summary(run: RunDir, now: RunActivity) -> dict[str, Any]:
    """The status, with no new question to Slurm; or, if there is none to be had, the little that is known."""
    try:
        return status(run, lambda _: now.slurm)
    except Exception as error:
        shared = Tier.shared(run)
        step = Tier(shared.name, shared.root).newest_step()
        facts = {"dir": str(run), "state": now.state, "reason": now.reason, "job_id": now.job and now.job.id}
        return facts | {"checkpoint_step": step, "shared_checkpoint_step": step, "unreadable": [str(error)]}


def upload(run: RunDir) -> list[int] | None:
    """Gives the steps that it sent to ``checkpoint.remote``. Nothing if there is none, or while the run does so."""
    settings = run.config().checkpoint
    if not settings.remote or (now := activity(run)).state == "running":
        return None
    remote = Remote(run, settings.remote)
    within(_ANSWER_SECONDS, remote, remote.check_owner)
    if steps := sorted(remote.catch_up(settings)):
        with suppress(OSError):  # It may be a colleague's run.
            run.events.drop_torn_line()
        run.record(now.attempt.number if now.attempt else 0, Synced(steps=steps))
    return steps
