"""Lists a run's incidents, which are its failures, warnings and other unusual events, with the time that each cost."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from k3train.monitoring.event_text import safe_event_text, topic_of
from k3train.monitoring.format import one_line
from k3train.monitoring.goodput import TimeBreakdown
from k3train.monitoring.history import RunHistory
from k3train.rundir import events
from k3train.rundir.events import Event
from k3train.rundir.journal import Entry

Incident = dict[str, Any]  # As in the output of ``k3 report --json``.
_ROUTINE_EVENTS = (
    events.Start,
    events.Ready,
    events.Resumed,
    events.KernelsChosen,
    events.StageBegan,
    events.Signalled,
    events.StacksSaved,
    events.Profiled,
    events.Synced,
    events.ReplayAgrees,
    events.Finished,
    events.UploadUnderWay,
    events.UploadsRecovered,
    events.Evaluating,
    events.ChangeDue,  # The change itself follows.
    events.BenchmarksStarted,
    events.BenchmarksScored,
)


def list_incidents(history: RunHistory, breakdown: TimeBreakdown) -> list[Incident]:
    """Returns the incidents, oldest first. One that ended an attempt has its cost in ``lost_seconds``."""
    costs = _restart_costs(breakdown)
    incidents = []
    for span in breakdown.attempts:
        if span.end == "killed" and not span.fault:  # Nothing was left to record an event.
            last_step = span.steps[1] if span.steps else None
            entry = {"time": span.ended, "attempt": span.number, "kind": "killed", "step": last_step}
            incidents.append(_incident(entry, "the launcher was killed, or its machine was lost", costs[span.number]))
    fatal_faults = {span.number: span.fault for span in breakdown.attempts}
    for event in _merge_recurring(history.events):
        fault = fatal_faults.get(event.attempt)
        is_bad_end = isinstance(event, events.Failed | events.Requeued)
        # List each incident once. A failure or requeue is left out if its fault is listed. A "spike" fault only means
        # that the ranks exited for a rollback, which has an event of its own.
        is_duplicate = (is_bad_end and fault) or (isinstance(event, events.Faulted) and event.fault_class == "spike")
        if isinstance(event, _ROUTINE_EVENTS) or is_duplicate:
            continue
        if text := safe_event_text(event):
            cost = costs.get(event.attempt) if event is fault or is_bad_end else None
            incidents.append(_incident(events.as_entry(event), text, cost))
    return sorted(incidents, key=lambda incident: incident["time"])


def incident_label(incident: Incident) -> str:
    """Returns a word or two for the kind of incident, such as "hang"."""
    return one_line(incident["class"] or incident["kind"], 24).replace("_", " ")


def _restart_costs(breakdown: TimeBreakdown) -> dict[int, float]:
    """Returns, for each attempt, the seconds from its last step until the run had got that far again."""
    costs = {}
    for span, following in zip(breakdown.attempts, [*breakdown.attempts[1:], None], strict=False):
        costs[span.number] = span.seconds["hang"] + span.seconds["crash"] + span.seconds["shutdown"]
        if following:
            costs[span.number] += sum(following.seconds[cause] for cause in ("down", "queue", "startup", "replay"))
    return costs


def _merge_recurring(all_events: list[Event]) -> list[Event]:
    """Merges the events that can come in every step into one for each attempt and topic, with the first reason."""
    merged: dict[object, Event] = {}
    for index, event in enumerate(all_events):
        key = (topic_of(event), event.attempt) if isinstance(event, events.Recurring) else index
        earlier = merged.get(key)
        if isinstance(earlier, events.Recurring) and isinstance(event, events.Recurring):
            merged[key] = replace(earlier, count=earlier.count + event.count, last_step=event.step)
        else:
            merged[key] = event
    return list(merged.values())


def _incident(entry: Entry, text: str, cost: float | None) -> Incident:
    fields = {key: entry.get(key) for key in ("time", "attempt", "kind", "class", "step", "node", "rank")}
    return fields | {"text": text, "lost_seconds": cost}
