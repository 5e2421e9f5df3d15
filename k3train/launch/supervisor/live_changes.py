"""Applies the changes of ``k3 change`` between two attempts, and undoes those with which the ranks cannot make a step.

`k3train.rundir.changes` describes their files. An attempt is one start of the ranks.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from k3train.checkpoint.store.tiers import newest_run_state
from k3train.config import Config
from k3train.config.lengths import recounted
from k3train.config.secrets import redact
from k3train.errors import InputError, K3Error
from k3train.launch.common.faults import FailureKind
from k3train.launch.prepare_run import claiming
from k3train.launch.supervisor.restart_policy import Decision, JobSnapshot, RestartAction
from k3train.launch.validate import check_run
from k3train.rundir import RunDir, changes
from k3train.rundir.changes import Change
from k3train.rundir.events import ChangeFailed, Event
from k3train.rundir.experiment import Intent
from k3train.rundir.group import apply_group


class LiveChanges:
    """One supervisor's part in ``k3 change``. `record` writes an event."""

    def __init__(self, run: RunDir, record: Callable[[Event], None]) -> None:
        self._run = run
        self._record = record
        self._trial: list[Change] = []  # Applied, with no step made since.
        self._first_attempt = 0  # The first that has them.
        self._failure: str | None = None  # Set when they are to be undone.
        self.is_due = False  # Whether the ranks have said that they exit for a change.

    @property
    def on_trial(self) -> list[Change]:
        return list(self._trial)

    def are_waiting(self) -> bool:
        return bool(changes.waiting_names(self._run.requests()))

    def next_config(self, config: Config, attempt: int) -> Config:
        """Returns the config for `attempt`, and saves it. No rank may be running.

        It raises `OSError` while the disk is full, and may then be called again with the same `config`.
        """
        self.is_due = False
        found = changes.pending(self._run)
        if not found:
            self._failure = None
            return config
        # Those that are on trial already, as after a requeue, are first taken out, and then treated like the others.
        layers = [change.old for change in reversed(found) if change.on_trial]
        config = changes.with_settings(config, *layers)
        undone = {change.id for change in self._trial} if self._failure else set()
        failures = [(self._trial, self._failure)] if self._failure else []
        applied = []
        for change in filter(None, [changes.begin_trial(self._run, change) for change in found]):
            if change.id in undone:
                continue
            try:
                changed = self._checked(config, change)
            except (K3Error, OSError) as error:
                failures.append(([change], str(error)))
                continue
            # It may be built on a change that has failed since, so what it alters is known only now.
            old, new = changes.differing_settings(config, changed)
            applied.append(replace(change, old=old, new=new))
            changes.write(self._run, applied[-1])
            config = changed
        self._save(config, [*layers, *(change.new for change in applied)])
        for failed, reason in failures:
            self._drop(config, failed, reason)
        self._trial = applied
        self._first_attempt = attempt
        self._failure = None
        return config

    def end_trial_after_step(self) -> None:
        """Makes the changes on trial final, if the ranks have made a step with them."""
        with suppress(OSError):
            if self._trial and next(self._run.metrics.backward(), {}).get("attempt", 0) >= self._first_attempt:
                self.end_trial()

    def end_trial(self) -> None:
        """Makes the changes on trial final. One whose file cannot be removed is applied again, to no effect."""
        with suppress(OSError):
            while self._trial:
                changes.remove(self._run, self._trial[0])
                self._trial.pop(0)

    def overrule(self, decision: Decision, now: JobSnapshot) -> Decision:
        """Returns a restart without the changes on trial, in place of a decision to fail or to retry a hang."""
        self.end_trial_after_step()
        hangs = decision.kind == FailureKind.HANG and decision.action == RestartAction.RESTART
        has_nodes = now.viable and now.spares >= 0 and not decision.exclude
        if not (self._trial and decision.cause and has_nodes and (hangs or decision.action == RestartAction.FAIL)):
            return decision
        self._failure = f"the ranks made no step with it: {decision.cause}"
        return replace(decision, action=RestartAction.RESTART, reason=str(decision.cause), counts=False, backoff=0.0)

    @property
    def is_undoing(self) -> bool:
        return self._failure is not None

    def _checked(self, config: Config, change: Change) -> Config:
        """Returns the config with one change. It is checked once more, since much can happen while it waits."""
        if change.damage:
            raise InputError(change.damage)
        changed = changes.with_settings(config, change.new)
        if state := newest_run_state(self._run):  # Lengths in tokens were counted from an earlier checkpoint.
            changed = recounted(changed, state)
        check_run(changed, Intent.RESUME, in_job=True)
        _claim(changed, [change])
        return changed

    def _save(self, config: Config, layers: list[dict[str, Any]]) -> None:
        """Writes these settings into ``config.yaml``. What a person has edited there stays, for the next requeue."""
        with suppress(InputError, FileNotFoundError):
            config = changes.with_settings(self._run.config(), *layers)
        self._run.save_config(config)

    def _drop(self, config: Config, failed: list[Change], reason: str) -> None:
        """Reports and removes changes without which the run goes on, under `config`."""
        with suppress(K3Error, OSError):  # The ranks report whatever they then lack.
            _claim(config, failed)
        ids = [change.id for change in failed]
        self._record(ChangeFailed(ids=ids, changes=changes.differences_of(failed), reason=redact(reason)))
        for change in failed:
            changes.remove(self._run, change)


def _claim(config: Config, changed: list[Change]) -> None:
    """Brings the run's remote folder, its holds on other runs' checkpoints and its group up to date with `config`."""
    with claiming(config, Intent.RESUME, sets_group=False):
        if any(key in change.new for change in changed for key in ("run.group", "checkpoint.remote")):
            apply_group(config, again=True)
