"""Asks a run to save or to stop, waits for it, and uploads the checkpoints that it left behind.

A request is an empty file in the run's ``requests/`` folder. It is made before anything else is read, so that it works
even if the run's other files are damaged. The watchdog is a small Slurm job that queues the run again if its own job is
killed.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from k3train.checkpoint.store.remote import Remote
from k3train.checkpoint.store.tiers import Tier
from k3train.config.slurm import SlurmConfig
from k3train.errors import InputError, K3Error
from k3train.launch.activity import ACTIVE, RunActivity, activity, quick_activity
from k3train.launch.slurm.client import cancel
from k3train.launch.slurm.watchdog_job import WatchdogJob
from k3train.oncall.polling import poll
from k3train.oncall.status import status
from k3train.rundir import RunDir
from k3train.rundir.events import Synced
from k3train.rundir.group import advice_for_refusal
from k3train.rundir.jobs import cancel_request, current_job, newest_record
from k3train.rundir.lease import check_record
from k3train.rundir.salvage import find_run
from k3train.storage.records import UNREADABLE
from k3train.storage.sharing import shared_gid
from k3train.storage.timeouts import within

_REMOTE_TIMEOUT_SECONDS = 15


def wait(run: RunDir, timeout: float | None) -> dict[str, Any]:
    """Waits until the run has finished, stopped or failed, and returns its status."""
    for _ in poll(timeout):
        now = status(run)
        if now["state"] not in ACTIVE:
            return now
    raise TimeoutError(f"{run} is still {now['state']} after {timeout:g} s")


def watch_status(run: RunDir, interval: float, warn: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """Yields the status every `interval` seconds until the run has ended. A file system error skips one update."""
    while True:
        try:
            now = status(run)
        except OSError as error:
            if isinstance(error, FileNotFoundError):
                find_run(run.path)  # Raises if the run directory itself is gone.
            warn(str(error))
        else:
            yield now
            if now["state"] not in ACTIVE:
                return
        time.sleep(interval)


def stop(run: RunDir, timeout: float | None) -> dict[str, Any]:
    """Asks the run to save and stop, waits for that, and returns its status. A `timeout` of 0 does not wait.

    The request stays until the user starts the run again, so no requeue can undo it. A queued job is cancelled. If that
    fails it stays queued, and ends as soon as it starts, without making a step.
    """
    was_requested = run.requested("stop")
    write_error = _request(run, "stop")
    first = quick_activity(run)
    if write_error and first.is_active:
        raise write_error
    if not first.is_active:
        # There is nothing to stop. Withdraw the request that this call made, unless the run may yet restart itself.
        is_our_request = not write_error and not was_requested
        if is_our_request and _is_surely_over(run, first):
            run.clear_request("stop")
        return _best_status(run, first)
    for now in _poll_activity(run, first, timeout):
        if now.state == "queued" and not _cancel_waiting_job(run, now):
            return _best_status(run, now)
        if not now.is_active:
            return _best_status(run, now)
        # A supervisor that is starting takes the run's lease (its lock) and then clears old stop requests, perhaps
        # this one too. So repeat the request for as long as the same supervisor holds the lease.
        if now.attempt and first.attempt and now.attempt.holder == first.attempt.holder and now.attempt.is_live():
            _request(run, "stop")
    if timeout == 0:
        return _best_status(run, now)
    raise K3Error(
        f"{run} is still {now.state} after {timeout:g} s. It will stop at the end of its step"
        + (f"; scancel {now.job.id} ends it without waiting." if now.job else ".")
    )


def save(run: RunDir, timeout: float | None) -> dict[str, Any]:
    """Asks the run to save a checkpoint, waits for that, and returns its status. A `timeout` of 0 does not wait."""
    if write_error := _request(run, "save"):
        raise write_error
    first = quick_activity(run)
    if first.state != "running":
        run.clear_request("save")
        raise InputError(f"{run} is {first.state}, so there is nothing new to save")
    for now in _poll_activity(run, first, timeout):
        if timeout == 0 or not run.requested("save"):
            return _best_status(run, now)
        if not now.is_active:
            run.clear_request("save")
            raise K3Error(f"{run} {now.state} before it could save")
    raise K3Error(f"{run} has not saved after {timeout:g} s. It will at the end of its step.")


def _request(run: RunDir, name: str) -> InputError | None:
    """Creates a request file, and returns the error if it cannot. The file is empty, so a full disk has room for it."""
    file = run.path / "requests" / name
    try:
        if not run.requested(name):
            file.parent.mkdir(exist_ok=True)
            file.touch()
    except OSError as error:
        problem = f"k3 {name} needs write access to {file.parent} ({error.strerror})."
        return InputError(problem + advice_for_refusal(file.parent))
    return None


def _poll_activity(run: RunDir, first: RunActivity, timeout: float | None) -> Iterator[RunActivity]:
    """Yields `first`, and then the run's activity at each poll. A file system error skips one poll."""
    polls = poll(timeout, max_delay=2)
    next(polls)
    yield first
    for _ in polls:
        try:
            now = quick_activity(run)
        except OSError:
            continue
        yield now


def _is_surely_over(run: RunDir, now: RunActivity) -> bool:
    """Returns whether the run stays down until a person starts it: no requeue or watchdog will."""
    try:
        check_record(run)  # These two raise if the lease or the job's record is damaged.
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
    """Cancels the run's queued job and its watchdog.

    Returns False if the job will stay in the queue: Slurm refuses or does not answer, or the job may belong to another
    run directory, of which this one is a copy. In a run with ``run.group``, a job that Slurm does not let this user
    cancel is told to end as it starts, whatever has become of the run by then. The run can so be resumed at once.
    """
    if now.slurm is None:
        return False
    if now.slurm.is_running:  # It has saved, and is about to go back into the queue.
        return True
    with suppress(K3Error, *UNREADABLE):
        if job := current_job(run, now.attempt):
            WatchdogJob(run, SlurmConfig(), job.id).cancel()
            try:
                cancel(job.id)
            except K3Error:
                if shared_gid(run.path) is None:
                    raise
                return _request(run, cancel_request(job.id)) is None
            return True
    return False


def _best_status(run: RunDir, now: RunActivity) -> dict[str, Any]:
    """Returns the status without asking Slurm again; or, if even that fails, the few keys that stop and save need."""
    try:
        return status(run, lambda _: now.slurm)
    except Exception as error:
        shared = Tier.shared(run)
        step = Tier(shared.name, shared.root).newest_step()  # Without the rollback history, which may be damaged.
        facts = {"dir": str(run), "state": now.state, "reason": now.reason, "job_id": now.job and now.job.id}
        return facts | {"checkpoint_step": step, "shared_checkpoint_step": step, "unreadable": [str(error)]}


def upload(run: RunDir) -> list[int] | None:
    """Uploads the checkpoints that ``checkpoint.remote`` lacks, and returns their steps.

    Returns None if the run has no remote folder, or is running and so uploads them itself.
    """
    settings = run.config().checkpoint
    if not settings.remote:
        return None
    now = activity(run)
    if now.state == "running":
        return None
    remote = Remote(run, settings.remote)
    within(_REMOTE_TIMEOUT_SECONDS, remote, remote.check_owner)
    if steps := sorted(remote.catch_up(settings)):
        with suppress(OSError):  # It may be a colleague's run.
            run.events.drop_torn_line()
        run.record(now.attempt.number if now.attempt else 0, Synced(steps=steps))
    return steps
