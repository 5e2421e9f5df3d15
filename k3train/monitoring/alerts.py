"""The process that wakes someone. It reads the journals, and keeps in ``alerts.json`` how far it has told them."""

from __future__ import annotations

import itertools
import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace

from k3train.checkpoint.store.tiers import LOCAL, REMOTE, SHARED
from k3train.errors import InputError
from k3train.monitoring.format import duration, headline_words
from k3train.monitoring.mlflow.url import mlflow_link
from k3train.monitoring.primary_metric import headline
from k3train.monitoring.report.incidents import in_words
from k3train.monitoring.sidecar import Sidecar
from k3train.monitoring.state import KILLED, state_of
from k3train.monitoring.webhook import Undelivered, post
from k3train.rundir import RunDir
from k3train.rundir.events import (
    AlertFailed,
    Divergence,
    EnvironmentFailed,
    Event,
    Failed,
    Faulted,
    Finished,
    JobHeld,
    JobRevived,
    RequeueFailed,
    RollbackFailed,
    RolledBack,
    Saved,
    SaveFailed,
    Spike,
    Stopped,
    Synced,
    UploadAbandoned,
    UploadsRecovered,
    UploadUnderWay,
    VerdictsLost,
)
from k3train.rundir.lease import latest_attempt
from k3train.rundir.records import UNREADABLE, Count, as_record
from k3train.rundir.salvage import last_known_config
from k3train.storage import locate

VERSION = 1
_POLL_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60.0
# At most this many messages in this long, apart from a run's last. What has to wait goes out together.
_MESSAGES = 5
_WINDOW_SECONDS = 600.0
_MOST_LINES = 6
_STALE_SECONDS = 86400.0
# The shares of a step's rollouts or verdicts whose loss wakes someone, and under which that is over.
_MANY_LOST = 0.1
_FEW_LOST = 0.02
_EVENTS_SEARCHED = 100
_TIERS = {LOCAL: "saves on the nodes", SHARED: "saves in the run directory", REMOTE: "uploads to checkpoint.remote"}
_LOSSES = {EnvironmentFailed.kind: "rollouts", VerdictsLost.kind: "verdicts"}


@dataclass(frozen=True)
class AlertState:
    offset: Count  # In the journal of events.
    stalled_at: float | None = None  # The last sign of life before a stall that has been told, and is not over.
    killed: int = 0  # The last attempt whose death has been told.
    times: list[float] = field(default_factory=list)  # Of the last few messages.
    losing: list[str] = field(default_factory=list)  # The kinds of loss that have been told, and are not over.
    failing: dict[str, float] = field(default_factory=dict)  # Since when each tier's saves have failed.
    outages: list[str] = field(default_factory=list)  # Those of these tiers that have been told.


class Alerts:
    """A run that has never had a webhook is told from `offset` on."""

    def __init__(self, run: RunDir, offset: int) -> None:
        self._run = run
        self._config = last_known_config(run)
        self._file = locate(run.path / "alerts.json")
        self._told = AlertState(offset)
        with suppress(*UNREADABLE):
            if (stored := self._file.read_json()).pop("version", None) == VERSION:
                self._told = as_record(stored, AlertState, self._file)
        self._keep(self._told)

    def _keep(self, told: AlertState) -> None:
        self._told = told
        stored = {"version": VERSION, **asdict(told)}
        for key in ("losing", "failing", "outages"):  # They are optional in this version of the format.
            if not stored[key]:
                del stored[key]
        with suppress(OSError):  # A full disk is a reason to be woken, and no reason to be woken twice.
            self._file.write_json(stored)

    def send(self, *, last: bool) -> None:
        """One message with all that is new, if there is any. If that raises `Undelivered`, it all stays new."""
        now = time.time()
        told = self._told
        recent = [moment for moment in told.times if 0 <= now - moment < _WINDOW_SECONDS]
        if len(recent) >= _MESSAGES and not last:
            return
        news: list[tuple[str | None, str]] = []
        for event, offset in self._run.events.read(told.offset):
            told = replace(told, offset=offset)
            if now - event.time < _STALE_SECONDS and (topic := _topic(event)):
                news.append((topic, self._words(event, topic)))
            if now - event.time < _STALE_SECONDS:
                told = self._follow_tiers(event, told, news)
        told = self._look(self._count_losses(told, news), news)
        if not (lines := [words for topic, words in news if topic in self._config.alerts.topics]):
            self._told = told
            return
        if (beyond := len(lines) - _MOST_LINES) > 0:
            lines[2 : 2 + beyond] = [f"... and {beyond} more"]
        trouble = any(topic != "finish" for topic, _ in news)
        lines[0] = f"{self._config.run.name}: {lines[0]}"
        lines += [f"k3 {'why' if trouble else 'report'} {shlex.quote(str(self._run))}"]
        post(self._config.alerts.url(), [*lines, *filter(None, [mlflow_link(self._run)])])
        self._keep(replace(told, times=[*recent, now]))

    def _words(self, event: Event, topic: str) -> str:
        words = in_words(event) or event.kind
        if isinstance(event, Faulted):
            return f"{'stalled' if topic == 'stall' else 'failure'} after step {event.step}, {words}"
        if isinstance(event, Finished) and (line := next(self._run.metrics.backward(), None)):
            return f"{words}, with a {headline_words(line, headline(self._config)).replace(' ', ' of ', 1)}"
        return words

    def _follow_tiers(self, event: Event, told: AlertState, news: list[tuple[str | None, str]]) -> AlertState:
        """Tells of a tier whose saves have failed for ``alerts.storage_minutes``, and of its return."""
        if isinstance(event, SaveFailed) and event.tier in _TIERS:
            since = told.failing.get(event.tier, event.time)
            told = replace(told, failing=told.failing | {event.tier: since})
            if event.time - since >= 60 * self._config.alerts.storage_minutes and event.tier not in told.outages:
                words = f"{_TIERS[event.tier]} have failed for {duration(event.time - since)}: {event.reason}"
                news.append(("failure", words))
                return replace(told, outages=[*told.outages, event.tier])
        elif isinstance(event, Stopped | Failed | Finished):
            return replace(told, failing={}, outages=[])
        elif isinstance(event, Saved | UploadsRecovered | Synced) or (
            isinstance(event, UploadUnderWay) and event.has_advanced
        ):
            tier = event.tier if isinstance(event, Saved) else REMOTE
            if tier in told.outages:
                news.append(("failure", f"{_TIERS[tier]} work again"))
            failing = {name: since for name, since in told.failing.items() if name != tier}
            return replace(told, failing=failing, outages=[name for name in told.outages if name != tier])
        elif isinstance(event, UploadAbandoned) and event.step >= self._config.train.steps:
            news.append(("failure", in_words(event) or event.kind))
        return told

    def _count_losses(self, told: AlertState, news: list[tuple[str | None, str]]) -> AlertState:
        """A broken environment or judge ends no run while others still give rewards, so nothing else would tell."""
        line = next(self._run.metrics.backward(), {})
        losing = list(told.losing)
        current = time.time() - line.get("time", 0.0) < _STALE_SECONDS
        failed, trained, unjudged, asked = (
            line.get(name) or 0 for name in ("failed", "rollouts", "judge_lost", "judge_asked")
        )
        # The failures are those of all rounds of sampling, and a step trains on the last.
        sampled = failed + trained * (line.get("sampling_rounds") or 1)
        counts = (failed, sampled), (unjudged, asked)
        for (kind, name), (lost, count) in zip(_LOSSES.items(), counts, strict=True):
            if current and lost and kind not in losing and lost >= _MANY_LOST * count:
                recent = itertools.islice(self._run.events.backward(), _EVENTS_SEARCHED)
                cause = next((in_words(event) for event in recent if event.kind == kind), None)
                words = f"step {line['step']} lost {lost} of its {count} {name}"
                news.append(("failure", f"{words}. The latest: {cause}" if cause else words))
                losing.append(kind)
            elif kind in losing and lost < _FEW_LOST * count:
                news.append(("failure", f"{name} are coming in again, at step {line['step']}"))
                losing.remove(kind)
        return replace(told, losing=losing)

    def _look(self, told: AlertState, news: list[tuple[str | None, str]]) -> AlertState:
        """For what no event tells: that nothing happens."""
        state = state_of(self._run)
        attempt = latest_attempt(self._run)
        if attempt is None:
            return told
        line = next(self._run.metrics.backward(), {})
        step = line.get("step", 0)
        stepped = line.get("time", 0.0)
        if state.reason == KILLED and told.killed != attempt.number:
            news.append(("failure", f"failed after step {step}: its launcher on {attempt.host} was killed"))
            return replace(told, killed=attempt.number)
        if not state.is_live:
            return replace(told, stalled_at=None)
        if told.stalled_at is not None:
            if stepped > told.stalled_at:
                news.append(("stall", f"advancing again, at step {step}"))
                return replace(told, stalled_at=None)
            return told
        allowed = 60 * self._config.alerts.stall_minutes
        sign = max(stepped, attempt.started)
        if line.get("attempt") != attempt.number:
            allowed = max(allowed, self._config.resilience.start_timeout_seconds)
        elif step >= self._config.train.steps:  # Its last checkpoint may be on its way to S3.
            sign = max(sign, *(event.time for event in itertools.islice(self._run.events.backward(), 1)), 0)
        if (idle := time.time() - sign) > allowed:
            news.append(("stall", f"stalled: no step for {duration(idle)}, after step {step}"))
            return replace(told, stalled_at=sign)
        return told


def _topic(event: Event) -> str | None:
    """Which of ``alerts.topics`` the event belongs to, if any."""
    match event:
        # A fault that ends the run is told by that end, and a spike's by the spike.
        case Faulted(action="restart" | "requeue") if event.fault_class != "spike":
            return "stall" if event.fault_class == "hang" else "failure"
        case Failed() | Divergence() | RequeueFailed() | JobHeld() | JobRevived():
            return "failure"
        case Spike() | RolledBack(automatic=True) | RollbackFailed():
            return "spike"
        case Finished():
            return "finish"
    return None


def follow(alerts: Alerts, wait: Callable[[float], bool], report: Callable[[str], None]) -> bool:
    """Sends until `wait` says that it is over, and then until all is delivered. `report` hears of each outage once."""
    over = False
    pause = _POLL_SECONDS
    while True:
        try:
            alerts.send(last=over)
            pause = _POLL_SECONDS
            if over:
                return True
        except (Undelivered, InputError, OSError) as error:
            if pause == _POLL_SECONDS:
                report(str(error))
            if over and not (isinstance(error, Undelivered) and error.passing):
                return False
            pause = max(2.0 if over else min(2 * pause, _LONGEST_PAUSE_SECONDS), getattr(error, "pause", 0))
            if over:
                time.sleep(pause)
        over = wait(pause)


def main(sidecar: Sidecar, offset: str) -> int:
    def report(reason: str) -> None:
        sidecar.record(AlertFailed(reason=reason))

    try:
        last_known_config(sidecar.run).alerts.url()
    except InputError as error:  # Now, and not on the night that it is needed.
        report(str(error))
    return 0 if follow(Alerts(sidecar.run, int(offset)), sidecar.wait, report) else 1
