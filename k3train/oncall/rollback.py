"""``k3 rollback``: takes a run back to a checkpoint.

A live or queued run gets a request file, and rolls back when its ranks next start. For any other run, this process
takes the run's lease (the lock on its directory) and does the rollback itself. Each rollback begins a new course of the
run, and the abandoned course's checkpoints are moved aside and kept.
"""

from __future__ import annotations

import functools
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from k3train.checkpoint.store.catalog import Catalog
from k3train.checkpoint.store.holds import hold
from k3train.checkpoint.store.rollback import abandoned, carry_out_rollback, new_rollback
from k3train.checkpoint.store.tiers import FOLDER_NAME, REMOTE, SHARED, Checkpoint, committed
from k3train.config import Config
from k3train.config.serialize import as_dict, changes_since, describe
from k3train.errors import InputError, K3Error, some
from k3train.launch.activity import RunActivity, activity
from k3train.oncall.offline import begin_offline_attempt, update_remote
from k3train.oncall.polling import poll
from k3train.rundir import RunDir
from k3train.rundir.events import RollbackFailed
from k3train.rundir.rollbacks import (
    REQUEST,
    Rollback,
    RollbackHistory,
    current_metrics_record,
    pending_rollback,
    request_rollback,
    requested_rollback,
)
from k3train.storage import locate

Skip = tuple[int, int] | None  # The first and the last step whose batches are left out.
# The settings that decide which batch a step gets.
_DATA_KEYS = ("data.sources", "data.seq_len", "train.global_batch", "train.batch_ramp_", "run.seed", "stages")


def roll_back(
    run: RunDir, to: int, skip: Skip, reason: str, timeout: float, inform: Callable[[str], None]
) -> dict[str, Any]:
    """Rolls a run back to step `to`, and returns the outcome. A `timeout` of 0 does not wait for a live run.

    Repeating an interrupted call finishes that rollback, and does not begin another. A rollback that has begun is
    always finished. One that has not is called off if this call crashes or is interrupted.

    A forgotten request must not roll the run back long afterwards. So it is addressed to the supervisor that is
    running, and if this process is killed, only that supervisor may begin it. A request is left for a later start only
    if this call has told the user that it is waiting.
    """
    config = run.config()
    under_way = _same_rollback_under_way(run, to, skip)
    wanted = under_way or _checked_rollback(run, config, to, skip, reason, inform)
    try:
        outcome = _wait_for_outcome(run, config, wanted, timeout, inform, is_asked_for=under_way is not None)
    except BaseException:
        if under_way is None:
            _call_off(run, wanted)
        raise
    if outcome is None:
        raise K3Error(
            f"{run} has not gone back after {timeout:g} s. It will at the end of its step. If the run ends before "
            "that, give this command again."
        )
    return outcome


def _checked_rollback(
    run: RunDir, config: Config, to: int, skip: Skip, reason: str, inform: Callable[[str], None]
) -> Rollback:
    """Checks the target and the skipped steps, and returns the record of a new rollback."""
    _check_skip(config, to, skip)
    target = _find_target(run, to, inform) if to else None
    if not skip and to == current_metrics_record(run).get("step", 0):
        raise InputError(f"{run} is at step {to}, and with no --skip there is nothing to roll back")
    if to == 0:
        _hold_first_weights(config, inform)
    if skip and target:
        _warn_of_other_data(config, target, inform)
    return new_rollback(to, skip, reason, automatic=False, in_remote=bool(target and target.tier == REMOTE))


def _wait_for_outcome(
    run: RunDir, config: Config, wanted: Rollback, timeout: float, inform: Callable[[str], None], *, is_asked_for: bool
) -> dict[str, Any] | None:
    """Does the rollback here, or asks the run for it and waits. Returns None if the time runs out.

    The run may start or end meanwhile, so its state is looked at in each poll. `is_asked_for` says that an earlier call
    has made the request.
    """
    for _ in poll(timeout):
        now = activity(run)
        if is_asked_for and _has_ended(run, wanted):
            return _outcome(run, wanted, now.state)
        if not now.is_active and _roll_back_offline(run, config, wanted, inform):
            return _outcome(run, wanted, activity(run).state)
        if now.state == "queued" or timeout == 0:
            if now.state == "queued" or not is_asked_for:
                request_rollback(run, wanted)
            return _outcome(run, wanted, now.state)
        if not is_asked_for:
            request_rollback(run, wanted, _live_holder(now))
            is_asked_for = True
    return None


def _live_holder(now: RunActivity) -> str | None:
    """Returns the live supervisor's id in the lease, to which a request is addressed.

    Returns None if the job's supervisor has yet to take the lease. It will find the request as it starts.
    """
    return now.attempt.holder if now.attempt and now.attempt.pid and now.attempt.is_live() else None


def _call_off(run: RunDir, wanted: Rollback) -> None:
    """Withdraws the request for this rollback, if it is still waiting."""
    with suppress(OSError):
        if (pending := requested_rollback(run)) and pending.id == wanted.id:
            run.clear_request(REQUEST)


def _same_rollback_under_way(run: RunDir, to: int, skip: Skip) -> Rollback | None:
    """Returns the rollback with these arguments, if it has been requested or done and no step has followed it.

    Raises `InputError` if a different one is waiting.
    """
    history = RollbackHistory.of(run)
    same = (to, list(skip) if skip else None)
    pending = None
    with suppress(InputError):  # A request that is damaged or has lapsed does not block a new one.
        pending = pending_rollback(run)
    if pending and (pending.to, pending.skip) != same:
        flags = f"--to {pending.to}" + (" --skip {}:{}".format(*pending.skip) if pending.skip else "")
        raise InputError(
            f"another rollback of {run} is under way ({pending.reason}). To see it through: k3 rollback {run} {flags}. "
            f"If it has not begun, deleting {run.request_file(REQUEST)} calls it off."
        )
    if pending:
        return pending
    if not history.rollbacks:
        return None
    last = history.rollbacks[-1]
    has_stepped_since = next(run.metrics.backward(), {}).get("branch", 0) >= history.course
    return last if not has_stepped_since and (last.to, last.skip) == same else None


def _check_skip(config: Config, to: int, skip: Skip) -> None:
    if skip and skip[0] <= to:
        raise InputError(
            f"--skip {skip[0]}:{skip[1]} begins within the checkpoint of step {to}, which has learnt from that batch. "
            f"Go back to before step {skip[0]}, or skip from step {to + 1}."
        )
    if skip and skip[0] > config.train.steps:
        raise InputError(f"--skip {skip[0]}:{skip[1]} begins after the run's last step, {config.train.steps}")


def _find_target(run: RunDir, to: int, inform: Callable[[str], None]) -> Checkpoint:
    """Returns an intact checkpoint of step `to`, on the shared file system or else in ``checkpoint.remote``.

    A node-local copy does not count, since it may be gone before it is needed. S3 is asked only if it has to be.
    """
    copies = committed(run)
    if not any(checkpoint.step == to and checkpoint.has_all_files() for checkpoint in copies):
        copies = Catalog(str(run), inform).copies(on_nodes=False)
    steps = sorted({checkpoint.step for checkpoint in copies})
    if to not in steps:
        before = max((step for step in steps if step < to), default=0)
        others = f", only of {some(map(str, reversed(steps)), 12)}" if steps else ""
        raise InputError(
            f"{run} has no checkpoint of step {to} on the shared file system or in checkpoint.remote{others}. "
            f"The nearest before it is --to {before}" + ("." if before else ", the start.")
        )
    for checkpoint in copies:
        if checkpoint.step == to and checkpoint.has_all_files():
            return checkpoint
    raise InputError(f"the checkpoint of step {to} is damaged: see k3 checkpoint verify {run}. Choose another.")


def _hold_first_weights(config: Config, inform: Callable[[str], None]) -> None:
    """Protects the checkpoint that ``model.pretrained`` names from pruning, since step 0 starts from it again."""
    path = config.model.pretrained
    if path and FOLDER_NAME.fullmatch(locate(path).name):
        warning = hold(config, path)
        if warning:
            inform(f"warning: {warning}")


def _warn_of_other_data(config: Config, target: Checkpoint, inform: Callable[[str], None]) -> None:
    changes = changes_since(target.state()["config"], as_dict(config))
    changes = {key: change for key, change in changes.items() if key.startswith(_DATA_KEYS)}
    if changes:
        inform(
            f"warning: the data's settings have changed since step {target.step} ({describe(changes)}). "
            "--skip counts in the batches that today's settings give, which may not be those that the steps had."
        )


def _has_ended(run: RunDir, wanted: Rollback) -> bool:
    """Returns whether the rollback is neither waiting nor half done. It has then succeeded or failed."""
    pending = requested_rollback(run)
    is_waiting = pending is not None and pending.id == wanted.id
    return not is_waiting and all(rollback.settled for rollback in RollbackHistory.of(run).rollbacks)


def _roll_back_offline(run: RunDir, config: Config, wanted: Rollback, inform: Callable[[str], None]) -> bool:
    """Does the rollback in this process. Returns False if the run has just been started, and so has to be asked."""
    lease = begin_offline_attempt(run)
    if lease is None:
        return False
    reason = "a rollback was cut short; if it had begun, the next start finishes it"
    try:
        request_rollback(run, wanted, lease.holder)
        carry_out_rollback(run, config, lease.number, functools.partial(run.record, lease.number))
        is_made = any(rollback.id == wanted.id for rollback in RollbackHistory.of(run).rollbacks)
        reason = f"rolled back to step {wanted.to}" if is_made else "its rollback failed"
        with suppress(OSError):
            log = locate(run.attempt_logs(lease.number) / f"{socket.gethostname()}.log")
            log.write_bytes(f"{reason}. The log before that: k3 logs --attempt {lease.number - 1}\n".encode())
    finally:
        lease.release("stopped", reason)
    update_remote(run, "the rollback", inform)
    return True


def _outcome(run: RunDir, wanted: Rollback, state: str) -> dict[str, Any]:
    """Returns what ``k3 rollback --json`` prints. Raises `K3Error` if the rollback has failed."""
    has_ended = _has_ended(run, wanted)
    rollbacks = RollbackHistory.of(run).rollbacks
    course = next((number for number, rollback in enumerate(rollbacks, 1) if rollback.id == wanted.id), None)
    if has_ended and course is None:
        # The failure of a request that could not be read has neither an id nor a step.
        failures = (
            event.reason for event in run.events_of(RollbackFailed) if event.id == wanted.id or event.step is None
        )
        raise K3Error(f"{run} was not rolled back: {next(failures, 'the request was withdrawn')}")
    kept = abandoned(run, course).committed() if course else []
    return {
        "dir": str(run),
        "state": state,
        "done": has_ended,
        "branch": course,
        "step": wanted.to,
        "from_step": rollbacks[course - 1].from_step if course else None,
        "skip": wanted.skip,
        "reason": wanted.reason,
        "kept": [{"step": checkpoint.step, "tier": SHARED, "path": str(checkpoint.folder)} for checkpoint in kept],
    }
