"""Works out the warnings in a run's status: uploads that are behind, recent findings, and open anomalies.

A finding is a recent event that deserves attention, such as a slow host or a failed save. An anomaly is a loss spike, a
divergence or a corruption, which makes later checkpoints suspect until it is closed. The argument `recent` is always
the end of the event log, newest first.
"""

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
from k3train.oncall.side_jobs import side_job_findings
from k3train.rundir import RunDir, events
from k3train.rundir.anomalies import open_anomalies
from k3train.rundir.events import Event

RECENT_EVENTS = 10_000  # How many events, from the end of the log, the on-call commands read.
_RECENT_SECONDS = 24 * 3600  # Findings this much older than the newest event are left out.
_MAX_FINDINGS = 6
_UNDONE_BY_ROLLBACK = (events.Spike, events.Divergence, events.ExpertCollapse, events.StepSkipped)
_REPORTED_EVENTS = (
    *_UNDONE_BY_ROLLBACK,
    events.RolledBack,
    events.RollbackFailed,
    events.SlowHostFound,
    events.Faulted,
    events.KernelFailed,
    events.SaveFailed,
    events.PruneFailed,
    events.ChangeFailed,
    events.CheckpointDamaged,
    events.CheckpointSkipped,
    events.UploadAbandoned,
    events.Recurring,
    events.RolloutsRestarted,
    events.EngineFailed,
    events.AlertFailed,
    events.SinkFailed,
    events.JobRevived,
)
Topic = tuple[str, str | None]  # An event's kind, and what it is about, such as a node or a checkpoint tier.


def upload_state(run: RunDir, config: Config, recent: Sequence[Event]) -> tuple[int | None, list[int] | None]:
    """Returns the newest step in ``checkpoint.remote``, and the steps that it still lacks.

    Both come from the event log, since S3 may be down. Both are None for a run that has no remote folder.
    """
    if not config.checkpoint.remote:
        return None, None
    sent: set[int] = set()
    last_valid_step = math.inf  # Later steps have been rolled back.
    oldest = 0
    for event in recent:
        steps = []
        if isinstance(event, events.RolledBack):
            last_valid_step = min(last_valid_step, event.step)
        elif isinstance(event, events.Synced):
            steps = event.steps
        elif isinstance(event, events.Saved | events.Resumed) and event.tier == REMOTE:
            steps = [event.step]
        elif isinstance(event, events.ConfigChanged) and "checkpoint.remote" in event.changes:
            break  # Earlier uploads went to another folder.
        if isinstance(event, events.Saved):
            oldest = event.step
        sent.update(step for step in steps if step <= last_valid_step)
    # If the log is longer than `recent`, nothing is known about the uploads of steps before its oldest save.
    known_from = oldest if len(recent) == RECENT_EVENTS else 0
    wanted = (checkpoint.step for checkpoint in Remote(run, config.checkpoint.remote).wanted(config.checkpoint)[0])
    return max(sent, default=None), sorted(step for step in wanted if step > known_from and step not in sent)


def recent_findings(
    run: RunDir, recent: Sequence[Event], bad_nodes: Collection[str], uploading: bool
) -> list[dict[str, Any]]:
    """Returns the newest event on each topic that nothing has put right since, with a count and advice.

    For divergences it is the first one, since that spoils all later steps. `uploading` says that uploads are still
    behind.
    """
    reported: dict[Topic, Event] = {}
    counts: Counter[Topic] = Counter()
    resolved: set[Topic] = {(events.SlowHostFound.kind, node) for node in bad_nodes}
    if not uploading:
        resolved |= {(events.UploadAbandoned.kind, None), (events.SaveFailed.kind, REMOTE)}
    last_valid_step = math.inf  # Later steps have been rolled back.
    for event in recent:
        if recent[0].time - event.time > _RECENT_SECONDS:
            break
        if isinstance(event, events.Saved):
            resolved.add((events.SaveFailed.kind, event.tier))
        elif isinstance(event, events.RolledBack):
            last_valid_step = min(last_valid_step, event.step)
            resolved.add((events.RollbackFailed.kind, None))
        topic = topic_of(event)
        is_undone = isinstance(event, _UNDONE_BY_ROLLBACK) and event.step > last_valid_step
        # A "spike" fault only means that the ranks exited for a rollback, which has an event of its own.
        is_rollback = isinstance(event, events.Faulted) and event.fault_class == "spike"
        if not isinstance(event, _REPORTED_EVENTS) or topic in resolved:
            continue
        if is_undone or is_rollback:
            continue
        counts[topic] += 1
        if topic not in reported or isinstance(event, events.Divergence):
            reported[topic] = event
    worst_first = sorted(reported.items(), key=lambda item: not isinstance(item[1], events.Divergence))
    found = [_describe_finding(run, event, counts[topic], bad_nodes) for topic, event in worst_first[:_MAX_FINDINGS]]
    return found + side_job_findings(run)


def _describe_finding(run: RunDir, event: Event, count: int, bad_nodes: Collection[str]) -> dict[str, Any]:
    entry = events.as_entry(event)
    facts = {key: entry.get(key) for key in ("kind", "time", "attempt", "step", "node", "rank")}
    text = event_line(event) or entry["reason"]  # `event_line` has no text for a fault that ended the run.
    return facts | {"text": text.removeprefix("warning: "), "count": count, "next": _advice(run, event, bad_nodes)}


def _advice(run: RunDir, event: Event, bad_nodes: Collection[str]) -> list[Advice]:
    if isinstance(event, events.SlowHostFound | events.Divergence) and event.node and event.node not in bad_nodes:
        return [advise(run, f"Leave {event.node} out", "exclude", event.node)]
    if not isinstance(event, events.Spike):
        return []
    advice = [advise(run, f"See the batch of step {event.step}", "data show", "--step", event.step)]
    if before := [checkpoint.step for checkpoint in Tier.shared(run).committed() if checkpoint.step < event.step]:
        arguments = "--to", before[-1], "--skip", f"{event.step}:{event.step}"
        advice.append(advise(run, "If the loss stays high, go back", "rollback", *arguments))
    return advice


def describe_anomalies(run: RunDir, *, is_active: bool) -> list[dict[str, Any]]:
    """Returns the open anomalies, however old, each with the checkpoints that are kept to roll back to before it."""
    anomalies = open_anomalies(run)
    saved = [checkpoint.step for checkpoint in Tier.shared(run).committed()] if anomalies else []
    rows = []
    for anomaly in anomalies:
        held = sorted(anomaly.rollback_targets(saved))
        advice = []
        if anomaly.cause != "spike" or not is_active:  # A spike may yet end by itself.
            if held and anomaly is anomalies[0] and anomaly.cause != "unknown":
                advice.append(advise(run, "Go back to before it", "rollback", "--to", held[0]))
            advice.append(advise(run, "Or accept the later checkpoints", "checkpoint release"))
        facts = {"cause": anomaly.cause, "step": anomaly.step, "time": anomaly.time, "text": anomaly.reason}
        rows.append(facts | {"held_steps": held, "next": advice})
    return rows
