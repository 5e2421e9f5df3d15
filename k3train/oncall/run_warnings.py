"""What the newest events say that is still worth knowing. They are given newest first."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from k3train.checkpoint.store.remote import Remote
from k3train.checkpoint.store.tiers import REMOTE, Tier
from k3train.config import Config
from k3train.monitoring.event_text import event_line, topic_of
from k3train.oncall.next_steps import Advice, advise
from k3train.rundir import RunDir, events
from k3train.rundir.anomalies import open_anomalies
from k3train.rundir.events import Event

RECENT_EVENTS = 10_000
_RECENT_SECONDS = 24 * 3600  # Before the newest event.
_MOST = 6
_UNDONE_BY_ROLLBACK = (events.Spike, events.Divergence, events.ExpertCollapse, events.StepSkipped)
_WORTH_KNOWING = (
    *_UNDONE_BY_ROLLBACK,
    *(events.RolledBack, events.RollbackFailed, events.SlowHostFound, events.Faulted, events.KernelFailed),
    *(events.SaveFailed, events.CheckpointDamaged, events.CheckpointSkipped, events.UploadAbandoned),
    *(events.Recurring, events.RolloutsRestarted, events.AlertFailed, events.JobRevived),
)
Topic = tuple[str, str | None]


def uploads(run: RunDir, config: Config, recent: Sequence[Event]) -> tuple[int | None, list[int] | None]:
    """The newest step in ``checkpoint.remote``, and the steps that it lacks. S3 may be down, and is not asked."""
    if not config.checkpoint.remote:
        return None, None
    sent: set[int] = set()
    ceiling = math.inf  # Later steps have been rolled back.
    oldest = 0
    for event in recent:
        steps = []
        if isinstance(event, events.RolledBack):
            ceiling = min(ceiling, event.step)
        elif isinstance(event, events.Synced):
            steps = event.steps
        elif isinstance(event, events.Saved | events.Resumed) and event.tier == REMOTE:
            steps = [event.step]
        elif isinstance(event, events.ConfigChanged) and "checkpoint.remote" in event.changes:
            break  # Earlier uploads went to another folder.
        if isinstance(event, events.Saved):
            oldest = event.step
        sent.update(step for step in steps if step <= ceiling)
    known_from = oldest if len(recent) == RECENT_EVENTS else 0
    wanted = (checkpoint.step for checkpoint in Remote(run, config.checkpoint.remote).wanted(config.checkpoint)[0])
    return max(sent, default=None), sorted(step for step in wanted if step > known_from and step not in sent)


def findings(run: RunDir, recent: Sequence[Event], bad: Collection[str], uploading: bool) -> list[dict[str, Any]]:
    """The newest of each kind that nothing has put right since. Of divergences the first, which spoils the rest."""
    found: dict[Topic, Event] = {}
    counts: Counter[Topic] = Counter()
    mended: set[Topic] = {(events.SlowHostFound.kind, node) for node in bad}
    if not uploading:
        mended |= {(events.UploadAbandoned.kind, None), (events.SaveFailed.kind, REMOTE)}
    ceiling = math.inf  # Later steps have been rolled back.
    for event in recent:
        if recent[0].time - event.time > _RECENT_SECONDS:
            break
        if isinstance(event, events.Saved):
            mended.add((events.SaveFailed.kind, event.tier))
        elif isinstance(event, events.RolledBack):
            ceiling = min(ceiling, event.step)
            mended.add((events.RollbackFailed.kind, None))
        topic = topic_of(event)
        is_undone = isinstance(event, _UNDONE_BY_ROLLBACK) and event.step > ceiling
        is_rollback = isinstance(event, events.Faulted) and event.fault_class == "spike"
        if not isinstance(event, _WORTH_KNOWING) or topic in mended or is_undone or is_rollback:
            continue
        counts[topic] += 1
        if topic not in found or isinstance(event, events.Divergence):
            found[topic] = event
    worst_first = sorted(found.items(), key=lambda item: not isinstance(item[1], events.Divergence))
    return [_finding(run, event, counts[topic], bad) for topic, event in worst_first[:_MOST]]


def _finding(run: RunDir, event: Event, count: int, bad: Collection[str]) -> dict[str, Any]:
    entry = events.as_entry(event)
    facts = {key: entry.get(key) for key in ("kind", "time", "attempt", "step", "node", "rank")}
    text = event_line(event) or entry["reason"]  # A fault that ended the run has no line.
    return facts | {"text": text.removeprefix("warning: "), "count": count, "next": _advice(run, event, bad)}


def _advice(run: RunDir, event: Event, bad: Collection[str]) -> list[Advice]:
    if isinstance(event, events.SlowHostFound | events.Divergence) and event.node and event.node not in bad:
        return [advise(run, f"Leave {event.node} out", "exclude", event.node)]
    if not isinstance(event, events.Spike):
        return []
    steps = [advise(run, f"See the batch of step {event.step}", "data show", "--step", event.step)]
    if before := [checkpoint.step for checkpoint in Tier.shared(run).committed() if checkpoint.step < event.step]:
        arguments = "--to", before[-1], "--skip", f"{event.step}:{event.step}"
        steps.append(advise(run, "If the loss stays high, go back", "rollback", *arguments))
    return steps


def anomalies(run: RunDir, *, is_active: bool) -> list[dict[str, Any]]:
    """The open anomalies, however old, each with the shared checkpoints that it holds."""
    found = open_anomalies(run)
    saved = [checkpoint.step for checkpoint in Tier.shared(run).committed()] if found else []
    rows = []
    for anomaly in found:
        held = sorted(anomaly.way_back(saved))
        steps = []
        if anomaly.cause != "spike" or not is_active:  # A spike may yet end by itself.
            if held and anomaly is found[0] and anomaly.cause != "unknown":
                steps.append(advise(run, "Go back to before it", "rollback", "--to", held[0]))
            steps.append(advise(run, "Or accept the later checkpoints", "checkpoint release"))
        facts = {"cause": anomaly.cause, "step": anomaly.step, "time": anomaly.time, "text": anomaly.reason}
        rows.append(facts | {"held_steps": held, "next": steps})
    return rows
