"""What the newest events say that is still worth knowing. They are given newest first."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from k3train.config import Config
from k3train.launch.oncall.advice import Advice, advise
from k3train.monitoring.wording import RECURRING, event_line
from k3train.rundir import RunDir
from k3train.rundir.checkpoints import REMOTE, Tier
from k3train.rundir.journal import Entry
from k3train.rundir.remote import Remote

RECENT_EVENTS = 10_000
_RECENT_SECONDS, _MOST = 24 * 3600, 6  # Before the newest event.
_UNDONE_BY_ROLLBACK = ("spike", "divergence", "expert_collapse", "step_skipped")
_KINDS = (*_UNDONE_BY_ROLLBACK, "rollback", "rollback_failed", "slow_host", "fault", "kernel_failed", "alert_failed")
_OF_STORAGE = ("checkpoint_failed", "checkpoint_damaged", "checkpoint_skipped", "upload_abandoned")


def uploads(run: RunDir, config: Config, events: Sequence[Entry]) -> tuple[int | None, list[int] | None]:
    """The newest step in ``checkpoint.remote``, and the steps that it lacks. S3 may be down, and is not asked."""
    if not config.checkpoint.remote:
        return None, None
    sent, ceiling, oldest = set[int](), float("inf"), 0
    for event in events:
        kind, steps = event.get("kind"), []
        if kind == "rollback":
            ceiling = min(ceiling, event["step"])
        elif kind == "synced":
            steps = event["steps"]
        elif kind == "checkpoint":
            oldest = event["step"]
        if kind in ("checkpoint", "resume") and event.get("tier") == REMOTE:
            steps = [event["step"]]
        sent.update(step for step in steps if step <= ceiling)
    known_from = oldest if len(events) == RECENT_EVENTS else 0
    wanted = (checkpoint.step for checkpoint in Remote(run, config.checkpoint.remote).wanted(config.checkpoint)[0])
    return max(sent, default=None), sorted(step for step in wanted if step > known_from and step not in sent)


def findings(run: RunDir, events: Sequence[Entry], bad: Collection[str], uploading: bool) -> list[dict[str, Any]]:
    """The newest of each kind that nothing has put right since. Of divergences the first, which spoils the rest."""
    found, counts = dict[object, Entry](), Counter[object]()
    mended: set[object] = set() if uploading else {"upload_abandoned", ("checkpoint_failed", REMOTE)}
    ceiling = float("inf")  # Later steps have been rolled back.
    for event in events:
        kind = event.get("kind")
        if events[0].get("time", 0) - event.get("time", 0) > _RECENT_SECONDS:
            break
        if kind == "checkpoint":
            mended.add(("checkpoint_failed", event.get("tier", "shared")))
        elif kind == "rollback":
            ceiling = min(ceiling, event["step"])
            mended.add("rollback_failed")
        if kind not in (*_KINDS, *_OF_STORAGE, *RECURRING, "rollouts_restarted"):
            continue
        detail = {"checkpoint_failed": event.get("tier", "shared"), "slow_host": event.get("node")}.get(kind)
        detail = event.get("domain", detail)
        is_over = {kind, (kind, detail)} & mended or (kind == "slow_host" and detail in bad)
        is_undone = kind in _UNDONE_BY_ROLLBACK and event.get("step", 0) > ceiling
        if is_over or is_undone or (kind == "fault" and event.get("class") == "spike"):
            continue
        counts[kind, detail] += 1
        if (kind, detail) not in found or kind == "divergence":
            found[kind, detail] = event
    return [
        {key: event.get(key) for key in ("kind", "time", "attempt", "step", "node", "rank")}
        | {"text": _words(event), "count": counts[topic], "next": _advice(run, event, bad)}
        for topic, event in sorted(found.items(), key=lambda item: item[1]["kind"] != "divergence")[:_MOST]
    ]


def _words(event: Entry) -> str:
    with suppress(KeyError):  # Another release has written it.
        if text := event_line(event):
            return text.removeprefix("warning: ")
    return str(event.get("reason") or event["kind"])


def _advice(run: RunDir, event: Entry, bad: Collection[str]) -> list[Advice]:
    kind, node, step = event["kind"], event.get("node"), event.get("step", 0)
    steps = []
    if kind in ("slow_host", "divergence") and node and node not in bad:
        steps.append(advise(run, f"Leave {node} out", "exclude", node))
    if kind == "spike":
        steps.append(advise(run, f"See the batch of step {step}", "data show", "--step", step))
    # What a step finds may be in the checkpoint of the step before: a wrong update, or a bit flipped before the save.
    sound = step - (2 if kind == "divergence" else 1)
    if event.get("check") == "replicas":  # They may have differed at any step since they were last compared.
        sound = step - run.config().resilience.compare_every_steps
    if kind in ("spike", "divergence") and (good := [c.step for c in Tier.shared(run).committed() if c.step <= sound]):
        skip = ["--skip", f"{step}:{step}"] if kind == "spike" else []
        purpose = "If the loss stays high, go back" if skip else "Go back to before it"
        steps.append(advise(run, purpose, "rollback", "--to", good[-1], *skip))
    return steps
