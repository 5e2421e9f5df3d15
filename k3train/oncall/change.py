"""``k3 change``: checks new settings for a live or queued run, and leaves them for its next save."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from k3train.checkpoint.store.tiers import newest_run_state
from k3train.config import Config
from k3train.config.lengths import recounted
from k3train.config.private import FREE_FORM_KEYS, URI_KEYS, is_sensitive, without_indices
from k3train.config.token_counts import batches_until
from k3train.errors import EXIT_BAD_INPUT, InputError, K3Error
from k3train.launch.activity import RunActivity, quick_activity
from k3train.launch.change_checks import NeedsNewJob, changed_keys, check_change, fit_to_job
from k3train.launch.slurm.code_snapshot import CodeSnapshot
from k3train.monitoring.shared_database import database_warnings
from k3train.oncall.polling import poll
from k3train.oncall.run_warnings import RECENT_EVENTS
from k3train.oncall.user import user_name
from k3train.rundir import RunDir, changes
from k3train.rundir.events import ChangeFailed, ConfigChanged, Start
from k3train.rundir.group import advice_for_refusal, apply_group
from k3train.rundir.rollbacks import current_metrics_record
from k3train.storage.sharing import restoring_umask

Notify = Callable[[str], None]
Resolve = Callable[[RunDir, Sequence[str]], Config]  # Gives the config with which a run would resume with overrides.


def request(
    run: RunDir,
    overrides: Sequence[str],
    resolve: Resolve,
    warn: Notify,
    *,
    now: bool = False,
    gpu: str | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Checks a change and stores it. Returns `describe_pending`, with the change's id under ``id``.

    With `now`, the ranks save for it at the end of their step, and without `overrides` for those that are pending.
    `gpu` and `force` are as for a submission.
    """
    _check_access(run)
    activity = quick_activity(run)
    old = changes.planned_config(run)
    new = resolve(run, overrides) if overrides else old
    keys = changed_keys(old, new)
    code = CodeSnapshot.of_last_job(run) if activity.job else None
    if code and code.takes_changes and code.has_other_k3train:
        flags = [*(["--now"] if now else []), *(["--force"] if force else []), *([f"--gpu={gpu}"] if gpu else [])]
        return _hand_over(run, code, [*overrides, *flags], warn)
    if not activity.is_active:
        answer = _change_idle_run(run, overrides, new, keys, activity, warn)
        if code and not code.takes_changes:
            warn("the run's own k3train has no run.group, so its next k3 resume needs --new-code")
        return answer
    if not (code.takes_changes if code else _supervisor_takes_changes(run, activity)):
        resume = _resume_command(run, overrides, *(["--new-code"] if code else []))
        raise InputError(f"the run's own k3train has no k3 change. {_stop_and(run, resume)}")
    if activity.state != "queued" and new.train.steps != old.train.steps:
        new = _counted_from_now(run, new)
    try:
        new = fit_to_job(old, new)
        keys = changed_keys(old, new)
        for warning in check_change(old, new, activity, gpu=gpu, force=force) if keys else ():
            warn(warning)
    except NeedsNewJob as error:
        raise InputError(f"{error}. {_stop_and(run, _resume_command(run, overrides))}") from None
    if "run.group" in keys or new.was_typed("run.group"):
        _set_group(new, warn)
    if not (keys or (now and changes.pending(run))):
        return describe_pending(run, activity)
    # A run that is cut short must not pass its new last step while the change waits for a save.
    latest_step = 0 if now else new.train.steps if new.train.steps < old.train.steps else None
    change = changes.add(run, old, new, user_name(), latest_step)
    return describe_pending(run) | {"id": change.id}


def _counted_from_now(run: RunDir, config: Config) -> Config:
    """Returns the config with its lengths in tokens counted from the live run's step, and not from its checkpoint."""
    step = current_metrics_record(run).get("step", 0)
    return recounted(config, batches_until(run.config(), newest_run_state(run), step))


def describe_pending(run: RunDir, activity: RunActivity | None = None) -> dict[str, Any]:
    """Returns the run's state, and under ``pending`` its changes that wait or are on trial."""
    pending = [changes.summary(change) for change in changes.pending(run)]
    return {"dir": str(run), "state": (activity or quick_activity(run)).state, "id": None, "pending": pending}


def cancel(run: RunDir, warn: Notify) -> dict[str, Any]:
    """Withdraws the changes that wait. Returns `describe_pending`, with those under ``cancelled``."""
    _check_access(run)
    is_active = quick_activity(run).is_active
    cancelled: list[changes.Change] = []
    for change in reversed(changes.pending(run)):
        if change.on_trial and is_active:
            continue
        if change.on_trial:  # The job ended before it had made a step with it.
            run.save_config(changes.with_settings(run.config(), change.old))
        if changes.remove(run, change):
            cancelled.insert(0, change)
    if any("run.group" in change.new for change in cancelled):
        _set_group(changes.planned_config(run), warn)
    return describe_pending(run) | {"cancelled": [changes.summary(change) for change in cancelled]}


def wait(run: RunDir, change_id: str, timeout: float | None) -> dict[str, Any]:
    """Waits until the ranks have made a step with a change. Returns `describe_pending`, with the save's ``step``.

    Raises `K3Error` if the run goes on without it, or ends first.
    """
    for _ in poll(timeout, max_delay=2):
        activity = quick_activity(run)
        if all(change.id != change_id for change in changes.pending(run)):
            return describe_pending(run) | {"id": change_id, "step": _step_of(run, change_id)}
        if not activity.is_active:
            raise K3Error(f"{run} {activity.state} before it made a step with the change. k3 resume applies it")
    raise K3Error(f"{run} has made no step with the change after {timeout:g} s. It is still pending")


def _step_of(run: RunDir, change_id: str) -> int | None:
    """Returns the step after which a change that is no longer pending was applied. Raises `K3Error` if it was not."""
    for event in islice(run.events.backward(), RECENT_EVENTS):
        if isinstance(event, ChangeFailed) and change_id in event.ids:
            raise K3Error(f"the run goes on without the change: {event.reason}")
        if isinstance(event, ConfigChanged) and change_id in (event.ids or ()):
            return event.step
    return None  # It was cancelled, or it and the others altered nothing.


def _check_access(run: RunDir) -> None:
    folder = run.path / "requests"
    if not os.access(folder if folder.exists() else run.path, os.W_OK):
        raise InputError(f"k3 change needs write access to {folder}.{advice_for_refusal(folder)}")


def _change_idle_run(
    run: RunDir, overrides: Sequence[str], new: Config, keys: list[str], activity: RunActivity, warn: Notify
) -> dict[str, Any]:
    """Sets ``run.group`` of a run that has no job, so that it can be handed over as it is. Refuses anything else."""
    if not (new.was_typed("run.group") and set(keys) <= {"run.group"}):
        raise InputError(f"{run} is {activity.state}. To go on with other settings: {_resume_command(run, overrides)}")
    _set_group(new, warn)
    run.save_config(run.config().replace(run={"group": new.run.group}))
    return describe_pending(run, activity) | {"group": new.run.group}


@restoring_umask()
def _set_group(config: Config, warn: Notify) -> None:
    """Applies ``run.group`` at once, since a colleague may be waiting for it."""
    for warning in apply_group(config, again=True) + database_warnings(config):
        warn(warning)


def _supervisor_takes_changes(run: RunDir, activity: RunActivity) -> bool:
    start = next(run.events_of(Start), None)
    is_this_attempts = start is not None and activity.attempt is not None and start.attempt == activity.attempt.number
    return start.takes_changes if start and is_this_attempts else True


def _hand_over(run: RunDir, code: CodeSnapshot, arguments: Sequence[str], warn: Notify) -> dict[str, Any]:
    """Has the job's own copy of k3train check and store the change. Only that knows what the job can do."""
    done = code.call(["change", str(run), *arguments, "--no-wait", "--json"], os.environ)
    if done.returncode:
        problem = done.stderr.strip().rpartition("error: ")[2][-2000:]
        error_class = InputError if done.returncode == EXIT_BAD_INPUT else K3Error
        raise error_class(f"the run's own copy of k3train ({code}) refused the change: {problem}")
    for line in done.stderr.splitlines():
        warn(line.removeprefix("warning: "))
    return json.loads(done.stdout)


def _stop_and(run: RunDir, resume: str) -> str:
    return f"That needs a new job: {shlex.join(['k3', 'stop', str(run)])} && {resume}"


def _resume_command(run: RunDir, overrides: Sequence[str], *flags: str) -> str:
    """Returns the ``k3 resume`` with these overrides. A value that may be a secret is left for the user to repeat."""
    keys = [override.partition("=")[0] for override in overrides]
    shown = [f"{key}=VALUE" if _may_hold_secret(key) else text for key, text in zip(keys, overrides, strict=True)]
    return shlex.join(["k3", "resume", str(run), *shown, *flags])


def _may_hold_secret(key: str) -> bool:
    """Whether a setting is sensitive, or has one that is inside it."""
    return is_sensitive(key) or any(each.startswith(f"{without_indices(key)}.") for each in FREE_FORM_KEYS + URI_KEYS)
