"""Rolls a run back, wherever it is: a live run does it at its restart, and for any other it is done here."""

from __future__ import annotations

import functools
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from k3train.checkpoint.store.catalog import Catalog
from k3train.checkpoint.store.holds import hold
from k3train.checkpoint.store.rollback import abandoned, carry_out, new_rollback
from k3train.checkpoint.store.tiers import FOLDER_NAME, REMOTE, SHARED, Checkpoint, committed
from k3train.config import Config
from k3train.config.serialize import as_dict, changes_since, describe
from k3train.errors import InputError, K3Error, some
from k3train.launch.activity import RunActivity, activity
from k3train.oncall.control import pauses
from k3train.oncall.offline import offline_attempt, tell_remote
from k3train.rundir import RunDir
from k3train.rundir.events import RollbackFailed
from k3train.rundir.rollbacks import (
    REQUEST,
    Rollback,
    RollbackHistory,
    ask_for,
    asked_for,
    last_line,
    requested_rollback,
)
from k3train.storage import locate

Skip = tuple[int, int] | None
_DATA_KEYS = ("data.sources", "data.seq_len", "train.global_batch", "run.seed", "stages")


def roll_back(
    run: RunDir, to: int, skip: Skip, reason: str, timeout: float, warn: Callable[[str], None]
) -> dict[str, Any]:
    """A timeout of 0 only asks a live run. The same call again finishes one that was cut short, and begins no other.

    A rollback that has begun is always finished. One that has not is called off if this call crashes or is interrupted.
    If it is killed, only the supervisor that was running then may begin it. Only a request that this call has reported
    as waiting is left for a later start.
    """
    config = run.config()
    under_way = _under_way(run, to, skip)
    wanted = under_way or _checked_rollback(run, config, to, skip, reason, warn)
    try:
        outcome = _wait_for_outcome(run, config, wanted, timeout, warn, is_asked_for=under_way is not None)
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
    run: RunDir, config: Config, to: int, skip: Skip, reason: str, warn: Callable[[str], None]
) -> Rollback:
    _check_skip(config, to, skip)
    target = _target(run, to, warn) if to else None
    if not skip and to == last_line(run).get("step", 0):
        raise InputError(f"{run} is at step {to}, and with no --skip there is nothing to roll back")
    if to == 0:
        _hold_first_weights(config, warn)
    if skip and target:
        _warn_of_other_data(config, target, warn)
    return new_rollback(to, skip, reason, automatic=False, in_remote=bool(target and target.tier == REMOTE))


def _wait_for_outcome(
    run: RunDir, config: Config, wanted: Rollback, timeout: float, warn: Callable[[str], None], *, is_asked_for: bool
) -> dict[str, Any] | None:
    """The outcome, unless the time runs out."""
    for _ in pauses(timeout):
        now = activity(run)
        if is_asked_for and _is_over(run, wanted):
            return _outcome(run, wanted, now.state)
        if not now.is_active and _carry_out_here(run, config, wanted, warn):
            return _outcome(run, wanted, activity(run).state)
        if now.state == "queued" or timeout == 0:
            if now.state == "queued" or not is_asked_for:
                ask_for(run, wanted)
            return _outcome(run, wanted, now.state)
        if not is_asked_for:
            ask_for(run, wanted, _live_holder(now))
            is_asked_for = True
    return None


def _live_holder(now: RunActivity) -> str | None:
    """None for a job whose supervisor is yet to take the lease, and will find the request as it starts."""
    return now.attempt.holder if now.attempt and now.attempt.pid and now.attempt.is_live() else None


def _call_off(run: RunDir, wanted: Rollback) -> None:
    with suppress(OSError):
        if (pending := requested_rollback(run)) and pending.id == wanted.id:
            run.withdraw(REQUEST)


def _under_way(run: RunDir, to: int, skip: Skip) -> Rollback | None:
    """The very same rollback, if it has been asked for and no step has followed it."""
    lineage = RollbackHistory.of(run)
    same = (to, list(skip) if skip else None)
    pending = None
    with suppress(InputError):  # A request that is damaged or has lapsed gives way.
        pending = asked_for(run)
    if pending and (pending.to, pending.skip) != same:
        flags = f"--to {pending.to}" + (" --skip {}:{}".format(*pending.skip) if pending.skip else "")
        raise InputError(
            f"another rollback of {run} is under way ({pending.reason}). To see it through: k3 rollback {run} {flags}. "
            f"If it has not begun, deleting {run.request_file(REQUEST)} calls it off."
        )
    untried = next(run.metrics.backward(), {}).get("branch", 0) < lineage.branch
    return pending or next((r for r in lineage.rollbacks[-1:] if untried and (r.to, r.skip) == same), None)


def _check_skip(config: Config, to: int, skip: Skip) -> None:
    if skip and skip[0] <= to:
        raise InputError(
            f"--skip {skip[0]}:{skip[1]} begins within the checkpoint of step {to}, which has learnt from that batch. "
            f"Go back to before step {skip[0]}, or skip from step {to + 1}."
        )
    if skip and skip[0] > config.train.steps:
        raise InputError(f"--skip {skip[0]}:{skip[1]} begins after the run's last step, {config.train.steps}")


def _target(run: RunDir, to: int, warn: Callable[[str], None]) -> Checkpoint:
    """One that is only on the nodes would not last until it is needed. S3 is asked only if it has to be."""
    copies = committed(run)
    if not any(checkpoint.step == to and checkpoint.has_all_files() for checkpoint in copies):
        copies = Catalog(str(run), warn).copies(on_nodes=False)
    steps = sorted({checkpoint.step for checkpoint in copies})
    if to not in steps:
        before = max((step for step in steps if step < to), default=0)
        others = f", only of {some(map(str, reversed(steps)), 12)}" if steps else ""
        raise InputError(
            f"{run} has no checkpoint of step {to} on the shared file system or in checkpoint.remote{others}. "
            f"The nearest before it is --to {before}" + ("." if before else ", the start.")
        )
    if (whole := next((c for c in copies if c.step == to and c.has_all_files()), None)) is None:
        raise InputError(f"the checkpoint of step {to} is damaged: see k3 checkpoint verify {run}. Choose another.")
    return whole


def _hold_first_weights(config: Config, warn: Callable[[str], None]) -> None:
    """A run that goes back to its start needs ``model.pretrained`` again."""
    path = config.model.pretrained
    if path and FOLDER_NAME.fullmatch(locate(path).name) and (warning := hold(config, path)):
        warn(f"warning: {warning}")


def _warn_of_other_data(config: Config, target: Checkpoint, warn: Callable[[str], None]) -> None:
    changes = changes_since(target.state()["config"], as_dict(config))
    if changes := {key: change for key, change in changes.items() if key in _DATA_KEYS}:
        warn(
            f"warning: the data's settings have changed since step {target.step} ({describe(changes)}). "
            "--skip counts in the batches that today's settings give, which may not be those that the steps had."
        )


def _is_over(run: RunDir, wanted: Rollback) -> bool:
    pending = requested_rollback(run)
    return (pending is None or pending.id != wanted.id) and all(r.settled for r in RollbackHistory.of(run).rollbacks)


def _carry_out_here(run: RunDir, config: Config, wanted: Rollback, warn: Callable[[str], None]) -> bool:
    """Gives False if the run has been started just now, and has to be asked."""
    if (lease := offline_attempt(run)) is None:
        return False
    reason = "a rollback was cut short; if it had begun, the next start finishes it"
    try:
        ask_for(run, wanted, lease.holder)
        carry_out(run, config, lease.number, functools.partial(run.record, lease.number))
        is_made = any(rollback.id == wanted.id for rollback in RollbackHistory.of(run).rollbacks)
        reason = f"rolled back to step {wanted.to}" if is_made else "its rollback failed"
        with suppress(OSError):
            log = locate(run.attempt_logs(lease.number) / f"{socket.gethostname()}.log")
            log.write_bytes(f"{reason}. The log before that: k3 logs --attempt {lease.number - 1}\n".encode())
    finally:
        lease.release("stopped", reason)
    tell_remote(run, "the rollback", warn)
    return True


def _outcome(run: RunDir, wanted: Rollback, state: str) -> dict[str, Any]:
    is_over = _is_over(run, wanted)
    rollbacks = RollbackHistory.of(run).rollbacks
    branch = next((number for number, rollback in enumerate(rollbacks, 1) if rollback.id == wanted.id), None)
    if is_over and branch is None:
        # The failure of a request that could not be read has neither an id nor a step.
        failures = (e.reason for e in run.events_of(RollbackFailed) if e.id == wanted.id or e.step is None)
        raise K3Error(f"{run} was not rolled back: {next(failures, 'the request was withdrawn')}")
    kept = abandoned(run, branch).committed() if branch else []
    return {
        "dir": str(run),
        "state": state,
        "done": is_over,
        "branch": branch,
        "step": wanted.to,
        "from_step": rollbacks[branch - 1].from_step if branch else None,
        "skip": wanted.skip,
        "reason": wanted.reason,
        "kept": [{"step": checkpoint.step, "tier": SHARED, "path": str(checkpoint.folder)} for checkpoint in kept],
    }
