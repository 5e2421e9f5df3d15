"""What happened to a run besides its steps, with what each failure cost."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from k3train.config.secrets import redact
from k3train.monitoring.account import Account
from k3train.monitoring.history import History
from k3train.monitoring.wording import RECURRING, event_line
from k3train.rundir.journal import Entry

_ROUTINE = {
    *("start", "ready", "resume", "kernels", "stage", "saving", "signal"),
    *("stacks", "profile", "synced", "replay_agrees", "finished"),
}
_WITHOUT_WORDS = {"fault", "spike", "rollback", "slow_host", "divergence"}  # Incidents even if a release has none.
_LONGEST_TEXT = 600


def one_line(text: object, limit: int = _LONGEST_TEXT) -> str:
    """Text from a log or from data, with nothing left in it that moves a cursor, starts a line or turns the script."""
    words = redact(" ".join(str(text).split()))
    words = words if len(words) <= limit else words[: limit - 3] + "..."
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in words)


def in_words(event: Entry) -> str | None:
    with suppress(KeyError, TypeError, ValueError, AttributeError):  # Another release may record other details.
        if text := event_line(event):
            return one_line(text.removeprefix("warning: "))
        if event["kind"] not in _WITHOUT_WORDS:
            return None
        if event["kind"] == "fault":
            return one_line(f"fault ({event['class'].replace('_', ' ')}): {event['reason']}")
    details = ", ".join(f"{key} {value}" for key, value in event.items() if key not in ("time", "attempt", "kind"))
    return one_line(f"{event['kind'].replace('_', ' ')}: {details}")


def incidents(history: History, account: Account) -> list[dict[str, Any]]:
    """Oldest first. One that ended an attempt has the seconds until the run was as far again."""
    costs, found = {}, []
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
        kind, fault = event["kind"], fatal.get(event["attempt"])
        told_otherwise = (fault and kind in ("failed", "requeued")) or event.get("class") == "spike"
        if kind in _ROUTINE or told_otherwise or not (words := in_words(event)):
            continue
        ends_it = event is fault or kind in ("failed", "requeued")
        found.append(_incident(event, words, costs.get(event["attempt"]) if ends_it else None))
    return sorted(found, key=lambda incident: incident["time"])


def _merged(events: list[Entry]) -> list[Entry]:
    """What can come in every step is one incident for each attempt and domain, with its first reason."""
    merged, firsts = [], dict[tuple[object, ...], Entry]()
    for event in events:
        topic = event["kind"], event["attempt"], str(event.get("domain"))
        if event["kind"] not in RECURRING or not isinstance(event.get("count"), int):
            merged.append(event)
        elif first := firsts.get(topic):
            first |= {"count": first["count"] + event["count"], "last_step": event.get("step")}
        else:
            merged.append(firsts.setdefault(topic, dict(event)))
    return merged


def _incident(event: Entry, text: str, cost: float | None) -> dict[str, Any]:
    facts = {key: event.get(key) for key in ("time", "attempt", "kind", "class", "step", "node", "rank")}
    return facts | {"text": text, "lost_seconds": cost}


def label(incident: dict[str, Any]) -> str:
    return one_line(incident["class"] or incident["kind"], 24).replace("_", " ")
