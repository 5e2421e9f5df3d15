"""The ``mailbox`` environment: the model manages a user's mail and calendar through tools.

The expected outcome is never in the prompt or in a tool's output.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Annotated, Any

from pydantic import Field

from k3train.posttrain.environments.interface import Environment, Problem, ToolError
from k3train.posttrain.environments.mailbox_tasks import (
    DAYS,
    KINDS,
    TOPICS,
    CalendarEvent,
    Day,
    Kind,
    MailboxTask,
    clock,
    generate_task,
)

_SYSTEM = (
    "You look after the user's mail and calendar for this week. A later mail overrides an earlier one. "
    "Do what the user asks and nothing else: send no other mail, and change no other event. Then say that it is done."
)
# With these limits a snapshot fits the default of rl.snapshot_kb, whatever the model writes.
_MAX_SENT = 4
_MAX_EVENTS = 16
_cached_task = lru_cache(maxsize=4096)(generate_task)


def _one_line(text: str, what: str, size: int) -> str:
    """Collapses the white space in an argument, and refuses one of more than `size` bytes."""
    text = " ".join(re.sub(r"[\x00-\x1f]", " ", text).split())
    if len(text.encode()) > size:
        raise ToolError(f"the {what} is longer than {size} bytes")
    return text


def _minutes(time: str) -> int:
    """Parses HH:MM into minutes from midnight."""
    match = re.fullmatch(r"([01]?[0-9]|2[0-3]):([0-5][0-9])", time.strip())
    if not match:
        raise ToolError("start must be a time such as 09:30 or 14:00")
    return 60 * int(match[1]) + int(match[2])


def _facts(pattern: str, text: str) -> set[str]:
    """Returns the matches of `pattern` in a text, in lower case and without leading zeros."""
    return {fact.lstrip("0") for fact in re.findall(rf"\b(?:{pattern})", text.lower())}


def _comparable(event: CalendarEvent) -> CalendarEvent:
    """Reduces an event's title to its topic, so that "Budget meeting" is as good as "budget"."""
    topics = " ".join(sorted(_facts("|".join(TOPICS), event.title)))
    return event._replace(title=topics, attendees=tuple(sorted(event.attendees)))


class Mailbox(Environment):
    """Generates a week of mail and meetings for each problem. docs/environments.md explains the options.

    The docstrings of the tool methods are part of the prompt, so changing one changes every rollout.
    """

    def __init__(
        self,
        problems: Annotated[int, Field(gt=0)] = 100_000,
        kinds: Annotated[tuple[Kind, ...], Field(min_length=1)] = tuple(KINDS),
        max_turns: Annotated[int, Field(gt=0)] = 12,
        seed: int = 0,
    ) -> None:
        self._problems = problems
        self._kinds = kinds
        self._max_turns = max_turns
        self._seed = seed

    def __len__(self) -> int:
        return self._problems

    def start(self, index: int) -> Problem:
        kind = self._kinds[index % len(self._kinds)]
        seed = f"{self._seed}-{index}"
        events = _cached_task(kind, seed).events
        listed = {str(number): event._asdict() for number, event in enumerate(events, 1)}
        # "errand" is all that is needed to generate the task again, and "made" is the last event id given out.
        self.state = {"errand": [kind, seed], "events": listed, "made": len(events), "sent": []}
        prompt = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": self._task.request}]
        return Problem(prompt, max_turns=self._max_turns, id=f"mailbox-{kind}-{seed}")

    def tools(self) -> Sequence[Callable[..., Any]]:
        mail = self.list_mail, self.search_mail, self.read_mail, self.send_mail
        return *mail, self.list_events, self.create_event, self.move_event, self.cancel_event

    def list_mail(self) -> str:
        """The inbox, oldest first."""
        return self.search_mail("")

    def search_mail(self, query: str) -> str:
        """The mails that have every word of the query in their sender, subject or body, oldest first."""
        words = set(query.lower().split())
        found = [
            f"{number} | {mail.sender} | {mail.subject}"
            for number, mail in enumerate(self._task.mails, 1)
            if all(word in " ".join(mail).lower() for word in words)
        ]
        return "\n".join(["id | from | subject", *found]) if found else "No mail fits."

    def read_mail(self, id: int) -> str:
        if not 1 <= id <= len(self._task.mails):
            raise ToolError(f"there is no mail {id}")
        return "From: {}\nSubject: {}\n\n{}".format(*self._task.mails[id - 1])

    def send_mail(self, to: str, subject: str, body: str) -> str:
        """To one address. It cannot be undone."""
        if len(self.state["sent"]) >= _MAX_SENT:
            raise ToolError("the outbox is full")
        self.state["sent"].append(
            [self._address(to), f"{_one_line(subject, 'subject', 100)} {_one_line(body, 'body', 800)}"]
        )
        return "Sent."

    def list_events(self, day: Day | None = None) -> str:
        events = sorted(self._events().items(), key=lambda item: (DAYS.index(item[1].day), item[1].start))
        found = [
            f"{key} | {event.day} {clock(event.start)}-{clock(event.start + event.minutes)} | {event.title} | "
            + " ".join(event.attendees)
            for key, event in events
            if day in (None, event.day)
        ]
        return "\n".join(["id | time | title | attendees", *found]) if found else "No events."

    def create_event(
        self, title: str, day: Day, start: str, minutes: Annotated[int, Field(gt=0, le=480)], attendees: list[str]
    ) -> str:
        """start is HH:MM, and attendees are the addresses of the others."""
        if len(self.state["events"]) >= _MAX_EVENTS:
            raise ToolError("the calendar is full")
        people = tuple(sorted(set(map(self._address, attendees))))
        key = str(self.state["made"] + 1)
        self._put(key, CalendarEvent(_one_line(title, "title", 80), day, _minutes(start), minutes, people))
        self.state["made"] += 1
        return f"Created event {key}."

    def move_event(self, id: int, day: Day, start: str) -> str:
        """start is HH:MM. It keeps its length."""
        self._put(str(id), self._event(id)._replace(day=day, start=_minutes(start)))
        return "Moved."

    def cancel_event(self, id: int) -> str:
        self._event(id)  # Refuses an unknown id.
        del self.state["events"][str(id)]
        return "Cancelled."

    def verify(self) -> float:
        """Returns the share of the task that is done, or 0 if anything else was changed or sent."""
        task = self._task
        before = Counter(map(_comparable, task.events))
        after = Counter(map(_comparable, self._events().values()))
        removed = before - after
        added = after - before
        # Any change to the calendar that the task did not ask for scores 0.
        if removed - Counter(task.removed) or added - Counter(task.added):
            return 0.0
        if task.removed:
            # Half of a move counts for nothing: it leaves a meeting lost or doubled.
            is_replaced = not task.added or bool(added)
            done = [is_replaced and event in removed for event in task.removed]
        else:
            done = [event in added for event in task.added]
        expected = task.expected_mail
        if expected is None:
            return 0.0 if self.state["sent"] else sum(done) / len(done)
        if not self.state["sent"]:
            return sum(done) / (len(done) + 1)
        (to, text), *more = self.state["sent"]
        told = _facts(expected.pattern, text)
        required = _facts(expected.pattern, expected.fact)
        allowed = required | _facts(expected.pattern, expected.also)
        # Exactly one mail must go to the right person, with the required fact and no fact that is not allowed.
        is_right_mail = not more and to == expected.to and required <= told <= allowed
        # A mail that reports what was not done is false, so it earns nothing.
        return float(all(done) and is_right_mail)

    @property
    def _task(self) -> MailboxTask:
        return _cached_task(*self.state["errand"])

    def _events(self) -> dict[str, CalendarEvent]:
        return {key: CalendarEvent(**event) for key, event in self.state["events"].items()}

    def _event(self, id: int) -> CalendarEvent:
        if str(id) not in self.state["events"]:
            raise ToolError(f"there is no event {id}")
        return CalendarEvent(**self.state["events"][str(id)])

    def _put(self, key: str, event: CalendarEvent) -> None:
        """Stores an event under `key`, unless it overlaps another."""
        for other_key, other in self._events().items():
            if other_key != key and other.overlaps(event):
                raise ToolError(f"that overlaps event {other_key}")
        self.state["events"][key] = event._asdict()

    def _address(self, text: str) -> str:
        """Normalizes an address, and refuses one that occurs in no mail and no meeting."""
        known = {mail.sender for mail in self._task.mails}.union(*(event.attendees for event in self._task.events))
        address = text.strip().lower()
        if address not in known:
            raise ToolError(f"{text[:60]!r} is not a known address")
        return address
