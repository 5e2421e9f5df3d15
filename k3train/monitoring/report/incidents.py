"""What happened to a run besides its steps, with what each failure cost."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from k3train.config.secrets import redact
from k3train.monitoring.event_text import event_line, fault_words, topic_of
from k3train.monitoring.goodput import TimeBreakdown
from k3train.monitoring.history import RunHistory
from k3train.rundir import events
from k3train.rundir.events import Event
from k3train.rundir.journal import Entry

_ROUTINE = (
    *(events.Start, events.Ready, events.Resumed, events.KernelsChosen, events.StageBegan, events.Signalled),
    *(events.StacksSaved, events.Profiled, events.Synced, events.ReplayAgrees, events.Finished),
    events.UploadUnderWay,
    events.UploadsRecovered,
)
_LONGEST_TEXT = 600


def one_line(text: object, limit: int = _LONGEST_TEXT) -> str:
    """Text from a log or from data, with nothing left in it that moves a cursor, starts a line or turns the script."""
    words = redact(" ".join(str(text).split()))
    words = words if len(words) <= limit else words[: limit - 3] + "..."
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in words)


def in_words(event: Event) -> str | None:
    """The event's line, safe to show anywhere. Unlike `event_line`, it has words for a fault that ended the run."""
    if text := event_line(event):
        return one_line(text.removeprefix("warning: "))
    return one_line(fault_words(event)) if isinstance(event, events.Faulted) else None


def incidents(history: RunHistory, account: TimeBreakdown) -> list[dict[str, Any]]:
    """Oldest first. One that ended an attempt has the seconds until the run was as far again."""
    costs = {}
    found = []
    for life, following in zip(account.lives, [*account.lives[1:], None], strict=False):
        cost = life.seconds["hang"] + life.seconds["crash"] + life.seconds["shutdown"]
        if following:
            cost += sum(following.seconds[use] for use in ("down", "queue", "startup", "replay"))
        costs[life.number] = cost
        if life.end == "killed" and not life.fault:
            text = "the launcher was killed, or its machine was lost"
            killed = {
                "time": life.ended,
                "attempt": life.number,
                "kind": "killed",
                "step": life.steps and life.steps[1],
            }
            found.append(_incident(killed, text, cost))
    fatal = {life.number: life.fault for life in account.lives}
    for event in _merged(history.events):
        fault = fatal.get(event.attempt)
        is_failure = isinstance(event, events.Failed | events.Requeued)
        is_rollback = isinstance(event, events.Faulted) and event.fault_class == "spike"
        if isinstance(event, _ROUTINE) or (is_failure and fault) or is_rollback or not (words := in_words(event)):
            continue
        lost = costs.get(event.attempt) if event is fault or is_failure else None
        found.append(_incident(events.as_entry(event), words, lost))
    return sorted(found, key=lambda incident: incident["time"])


def _merged(journal: list[Event]) -> list[Event]:
    """What can come in every step is one incident for each attempt and domain, with its first reason."""
    merged: dict[object, Event] = {}
    for place, event in enumerate(journal):
        topic = (topic_of(event), event.attempt) if isinstance(event, events.Recurring) else place
        first = merged.setdefault(topic, event)
        if first is not event and isinstance(first, events.Recurring) and isinstance(event, events.Recurring):
            merged[topic] = replace(first, count=first.count + event.count, last_step=event.step)
    return list(merged.values())


def _incident(entry: Entry, text: str, cost: float | None) -> dict[str, Any]:
    facts = {key: entry.get(key) for key in ("time", "attempt", "kind", "class", "step", "node", "rank")}
    return facts | {"text": text, "lost_seconds": cost}


def label(incident: dict[str, Any]) -> str:
    return one_line(incident["class"] or incident["kind"], 24).replace("_", " ")
