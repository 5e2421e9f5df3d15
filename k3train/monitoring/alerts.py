"""The sidecar process that sends alerts to a webhook: for failures, stalls, loss spikes and the end of the run.

It reads the event log and the metrics log. ``alerts.json`` holds what it has already sent, so that a restart repeats no
alert.
"""

from __future__ import annotations

import itertools
import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

from k3train.checkpoint.store.tiers import LOCAL, REMOTE, SHARED
from k3train.errors import InputError
from k3train.monitoring.event_text import safe_event_text
from k3train.monitoring.format import duration, primary_metric_text
from k3train.monitoring.mlflow.url import mlflow_link
from k3train.monitoring.primary_metric import has_rollouts, primary_metric_key
from k3train.monitoring.sidecar import Sidecar
from k3train.monitoring.state import KILLED, state_of
from k3train.monitoring.webhook import Undelivered, post
from k3train.rundir import RunDir, events
from k3train.rundir.events import Event
from k3train.rundir.lease import latest_attempt
from k3train.rundir.salvage import last_known_config
from k3train.storage import locate
from k3train.storage.records import Count, RecordFormat

_FORMAT = RecordFormat(version=1)
_POLL_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 60.0
_BACKOFF_AFTER_END_SECONDS = 2.0
# The rate limit, which a run's last message ignores. Alerts that have to wait go out together in one message.
_MAX_MESSAGES = 5
_RATE_WINDOW_SECONDS = 600.0
_MAX_ALERTS_SHOWN = 6  # In one message.
_STALE_SECONDS = 86400.0  # Anything older raises no alert.
# An RL step that loses the first share of its rollouts or verdicts raises an alert. Less than the second clears it.
_LOST_SHARE_TO_ALERT = 0.1
_LOST_SHARE_TO_CLEAR = 0.02
_EVENTS_SEARCHED_FOR_CAUSE = 100
_TIERS = {LOCAL: "saves on the nodes", SHARED: "saves in the run directory", REMOTE: "uploads to checkpoint.remote"}


@dataclass(frozen=True)
class AlertState:
    """What has been sent so far. It is stored in ``alerts.json``, so the fields' names must not change."""

    offset: Count
    """The byte of the event log up to which events have been handled."""
    stalled_at: float | None = None
    """While a reported stall lasts, the time of the last sign of life before it."""
    killed: int = 0
    """The last attempt whose launcher was reported as killed."""
    times: list[float] = field(default_factory=list)
    """When the recent messages were sent, for the rate limit."""
    losing: list[str] = field(default_factory=list)
    """The event kinds of lost rollouts or verdicts that have been reported, and have not cleared."""
    failing: dict[str, float] = field(default_factory=dict)
    """For each checkpoint tier whose saves are failing, the time of the first failure."""
    outages: list[str] = field(default_factory=list)
    """The tiers in `failing` for which an alert has been sent."""


class _Alert(NamedTuple):
    topic: str  # One of ``alerts.topics``.
    text: str


class _LostWork(NamedTuple):
    """How many of an RL step's rollouts failed, or how many verdicts of its judge model never came back."""

    event_kind: str
    noun: str
    lost: int
    total: int


class Alerts:
    """Finds a run's new alerts and sends them. Without an ``alerts.json``, it starts at byte `offset` of the event log.

    Each ``_check`` method appends to a list of alerts and returns the next state, which is kept only once the alerts
    have been delivered.
    """

    def __init__(self, run: RunDir, offset: int) -> None:
        self._run = run
        self._config = last_known_config(run)
        self._file = locate(run.path / "alerts.json")
        self._state = _FORMAT.read_informational(self._file, AlertState) or AlertState(offset)
        self._save_state()

    def send(self, *, last: bool) -> None:
        """Sends all new alerts in one message. If that raises `Undelivered`, the next call finds them again.

        `last` says that the run has ended, so the rate limit does not apply.
        """
        now = time.time()
        state = self._state
        recent_times = [sent for sent in state.times if 0 <= now - sent < _RATE_WINDOW_SECONDS]
        if len(recent_times) >= _MAX_MESSAGES and not last:
            return
        alerts: list[_Alert] = []
        for event, offset in self._run.events.read(state.offset):
            state = replace(state, offset=offset)
            if now - event.time >= _STALE_SECONDS:
                continue
            if topic := _alert_topic(event):
                alerts.append(_Alert(topic, self._describe(event, topic)))
            state = self._check_storage(event, state, alerts)
        state = self._check_lost_work(state, alerts)
        state = self._check_progress(state, alerts)
        if not any(alert.topic in self._config.alerts.topics for alert in alerts):
            self._state = state
            return
        post(self._config.alerts.url(), self._message(alerts))
        self._state = replace(state, times=[*recent_times, now])
        self._save_state()

    def _save_state(self) -> None:
        stored = asdict(self._state)
        for key in ("losing", "failing", "outages"):  # They are optional in this version of the format.
            if not stored[key]:
                del stored[key]
        with suppress(OSError):  # Alerts must go on when the disk is full. The state in memory prevents repeats.
            _FORMAT.write(self._file, stored)

    def _message(self, alerts: list[_Alert]) -> list[str]:
        """Returns the lines of a message: the alerts of the wanted topics, a command to run, and the MLflow page."""
        lines = [alert.text for alert in alerts if alert.topic in self._config.alerts.topics]
        excess = len(lines) - _MAX_ALERTS_SHOWN
        if excess > 0:
            lines[2 : 2 + excess] = [f"... and {excess} more"]  # The first two and the newest stay.
        lines[0] = f"{self._config.run.name}: {lines[0]}"
        command = "report" if all(alert.topic == "finish" for alert in alerts) else "why"
        lines.append(f"k3 {command} {shlex.quote(str(self._run))}")
        if url := mlflow_link(self._run):
            lines.append(url)
        return lines

    def _describe(self, event: Event, topic: str) -> str:
        text = safe_event_text(event) or event.kind
        if isinstance(event, events.Faulted):
            return f"{'stalled' if topic == 'stall' else 'failure'} after step {event.step}, {text}"
        if isinstance(event, events.Finished) and (record := next(self._run.metrics.backward(), None)):
            name, _, value = primary_metric_text(record, primary_metric_key(self._config)).partition(" ")
            return f"{text}, with a {name} of {value}"
        return text

    def _check_storage(self, event: Event, state: AlertState, alerts: list[_Alert]) -> AlertState:
        """Alerts when a checkpoint tier has failed for ``alerts.storage_minutes``, and when it works again."""
        if isinstance(event, events.SaveFailed) and event.tier in _TIERS:
            since = state.failing.get(event.tier, event.time)
            state = replace(state, failing=state.failing | {event.tier: since})
            if event.time - since >= 60 * self._config.alerts.storage_minutes and event.tier not in state.outages:
                text = f"{_TIERS[event.tier]} have failed for {duration(event.time - since)}: {event.reason}"
                alerts.append(_Alert("failure", text))
                return replace(state, outages=[*state.outages, event.tier])
        elif isinstance(event, events.Stopped | events.Failed | events.Finished):
            return replace(state, failing={}, outages=[])
        elif tier := _tier_that_works(event):
            if tier in state.outages:
                alerts.append(_Alert("failure", f"{_TIERS[tier]} work again"))
            failing = {name: since for name, since in state.failing.items() if name != tier}
            return replace(state, failing=failing, outages=[name for name in state.outages if name != tier])
        # The final checkpoint did not reach the remote tier, and no later save will retry it.
        elif isinstance(event, events.UploadAbandoned) and event.step >= self._config.train.steps:
            alerts.append(_Alert("failure", safe_event_text(event) or event.kind))
        return state

    def _check_lost_work(self, state: AlertState, alerts: list[_Alert]) -> AlertState:
        """Alerts when the newest RL step has lost many rollouts or verdicts, and when that clears.

        A broken environment or judge does not end the run while others still give rewards, so it would go unnoticed.
        """
        record = next(self._run.metrics.backward(), {})
        if not has_rollouts(record):
            return state
        is_recent = time.time() - record["time"] < _STALE_SECONDS
        losing = list(state.losing)
        for kind, noun, lost, total in _lost_work(record):
            is_losing = lost > 0 and lost >= _LOST_SHARE_TO_ALERT * total
            if is_recent and is_losing and kind not in losing:
                newest_events = itertools.islice(self._run.events.backward(), _EVENTS_SEARCHED_FOR_CAUSE)
                cause = next((safe_event_text(event) for event in newest_events if event.kind == kind), None)
                text = f"step {record['step']} lost {lost} of its {total} {noun}"
                alerts.append(_Alert("failure", f"{text}. The latest: {cause}" if cause else text))
                losing.append(kind)
            elif kind in losing and lost < _LOST_SHARE_TO_CLEAR * total:
                alerts.append(_Alert("failure", f"{noun} are coming in again, at step {record['step']}"))
                losing.remove(kind)
        return replace(state, losing=losing)

    def _check_progress(self, state: AlertState, alerts: list[_Alert]) -> AlertState:
        """Alerts about what writes no event to the log: a launcher that was killed, a stall, and the end of a stall."""
        run_state = state_of(self._run)
        attempt = latest_attempt(self._run)
        if attempt is None:
            return state
        record = next(self._run.metrics.backward(), {})
        step = record.get("step", 0)
        stepped_at = record.get("time", 0.0)
        if run_state.reason == KILLED and state.killed != attempt.number:
            alerts.append(_Alert("failure", f"failed after step {step}: its launcher on {attempt.host} was killed"))
            return replace(state, killed=attempt.number)
        if not run_state.is_live:
            return replace(state, stalled_at=None)
        if state.stalled_at is not None:
            if stepped_at > state.stalled_at:
                alerts.append(_Alert("stall", f"advancing again, at step {step}"))
                return replace(state, stalled_at=None)
            return state

        timeout = 60 * self._config.alerts.stall_minutes
        last_sign_of_life = max(stepped_at, attempt.started)
        if record.get("attempt") != attempt.number:  # The attempt is still starting.
            timeout = max(timeout, self._config.resilience.start_timeout_seconds)
        elif step >= self._config.train.steps:  # Its last checkpoint may be uploading, which only events show.
            newest_event = next(self._run.events.backward(), None)
            last_sign_of_life = max(last_sign_of_life, newest_event.time if newest_event else 0)
        if time.time() - last_sign_of_life > timeout:  # It may be in a long validation, which records its progress.
            recent = takewhile(lambda event: event.time > last_sign_of_life, self._run.events.backward())
            progress = (event.time for event in recent if isinstance(event, events.Evaluating))
            last_sign_of_life = next(progress, last_sign_of_life)
        idle_seconds = time.time() - last_sign_of_life
        if idle_seconds > timeout:
            alerts.append(_Alert("stall", f"stalled: no step for {duration(idle_seconds)}, after step {step}"))
            return replace(state, stalled_at=last_sign_of_life)
        return state


def _alert_topic(event: Event) -> str | None:
    """Returns the entry of ``alerts.topics`` that the event belongs to, or None if it raises no alert."""
    match event:
        # A fault that ends the run is reported by the Failed event, and a spike's fault by the Spike event.
        case events.Faulted(action="restart" | "requeue") if event.fault_class != "spike":
            return "stall" if event.fault_class == "hang" else "failure"
        case events.Failed() | events.Divergence() | events.RequeueFailed() | events.JobHeld() | events.JobRevived():
            return "failure"
        case events.EngineFailed(action="give_up" | "wait"):
            return "failure"
        case events.Spike() | events.RolledBack(automatic=True) | events.RollbackFailed():
            return "spike"
        case events.Finished():
            return "finish"
    return None


def _tier_that_works(event: Event) -> str | None:
    """Returns the checkpoint tier that the event shows to be working, if there is one."""
    match event:
        case events.Saved():
            return event.tier
        case events.UploadsRecovered() | events.Synced() | events.UploadUnderWay(has_advanced=True):
            return REMOTE
    return None


def _lost_work(record: dict[str, int | None]) -> list[_LostWork]:
    """Returns the lost rollouts and the lost verdicts of an RL step's metrics record."""
    failed = record.get("failed") or 0
    # "failed" counts all rounds of sampling, but "rollouts" only the last, on which the step trains.
    sampled = failed + (record.get("rollouts") or 0) * (record.get("sampling_rounds") or 1)
    return [
        _LostWork(events.EnvironmentFailed.kind, "rollouts", failed, sampled),
        _LostWork(events.VerdictsLost.kind, "verdicts", record.get("judge_lost") or 0, record.get("judge_asked") or 0),
    ]


def follow(alerts: Alerts, wait: Callable[[float], bool], report: Callable[[str], None]) -> bool:
    """Sends alerts until the run ends, and then until all are delivered. Returns False if that cannot succeed.

    `wait(seconds)` sleeps, and returns whether the run has ended. `report` gets the reason for each outage once.
    """
    has_ended = False
    is_failing = False
    delay = _POLL_SECONDS
    while True:
        try:
            alerts.send(last=has_ended)
            if has_ended:
                return True
            is_failing = False
            delay = _POLL_SECONDS
        except (Undelivered, InputError, OSError) as error:
            if not is_failing:
                report(str(error))
            is_failing = True
            retry_after = error.retry_after if isinstance(error, Undelivered) else 0
            if not has_ended:  # The delay doubles from the server's Retry-After, if that is longer.
                delay = max(min(2 * delay, _MAX_BACKOFF_SECONDS), retry_after)
            elif isinstance(error, Undelivered) and error.is_transient:
                delay = max(_BACKOFF_AFTER_END_SECONDS, retry_after)
                time.sleep(delay)  # After the end, `wait` returns at once.
            else:
                return False
        has_ended = wait(delay)


def main(sidecar: Sidecar, offset: str) -> int:
    """Runs the sidecar, and returns its exit status. `offset` is the event log's size when the supervisor began."""

    def report(reason: str) -> None:
        sidecar.record(events.AlertFailed(reason=reason))

    try:
        last_known_config(sidecar.run).alerts.url()
    except InputError as error:  # A missing URL is reported at the start, not when the first alert is due.
        report(str(error))
    return 0 if follow(Alerts(sidecar.run, int(offset)), sidecar.wait, report) else 1
