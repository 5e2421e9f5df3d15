"""An assistant runs errands in a mailbox and a calendar. It never sees what the verifier expects."""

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
    errand_of,
)

_SYSTEM = (
    "You look after the user's mail and calendar for this week. A later mail overrides an earlier one. "
    "Do what the user asks and nothing else: send no other mail, and change no other event. Then say that it is done."
)
# With these a snapshot fits the default of rl.snapshot_kb, whatever the model writes.
_MAX_SENT = 4
_MAX_EVENTS = 16
_errand_of = lru_cache(maxsize=4096)(errand_of)


def _short(text: str, what: str, size: int) -> str:
    text = " ".join(re.sub(r"[\x00-\x1f]", " ", text).split())
    if len(text.encode()) > size:
        raise ToolError(f"the {what} is longer than {size} bytes")
    return text


def _minutes(time: str) -> int:
    if not (match := re.fullmatch(r"([01]?[0-9]|2[0-3]):([0-5][0-9])", time.strip())):
        raise ToolError("start must be a time such as 09:30 or 14:00")
    return 60 * int(match[1]) + int(match[2])


def _facts(pattern: str, text: str) -> set[str]:
    return {fact.lstrip("0") for fact in re.findall(rf"\b(?:{pattern})", text.lower())}


def _essence(event: CalendarEvent) -> CalendarEvent:
    """A title counts by its topic, so that "Budget meeting" is as good as "budget"."""
    topics = " ".join(sorted(_facts("|".join(TOPICS), event.title)))
    return event._replace(title=topics, attendees=tuple(sorted(event.attendees)))


class Mailbox(Environment):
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
        events = _errand_of(kind, seed).events
        listed = {str(number): event._asdict() for number, event in enumerate(events, 1)}
        self.state = {"errand": [kind, seed], "events": listed, "made": len(events), "sent": []}
        prompt = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": self._errand.request}]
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
            for number, mail in enumerate(self._errand.mails, 1)
            if all(word in " ".join(mail).lower() for word in words)
        ]
        return "\n".join(["id | from | subject", *found]) if found else "No mail fits."

    def read_mail(self, id: int) -> str:
        if not 1 <= id <= len(self._errand.mails):
            raise ToolError(f"there is no mail {id}")
        return "From: {}\nSubject: {}\n\n{}".format(*self._errand.mails[id - 1])

    def send_mail(self, to: str, subject: str, body: str) -> str:
        """To one address. It cannot be undone."""
        if len(self.state["sent"]) >= _MAX_SENT:
            raise ToolError("the outbox is full")
        self.state["sent"].append([self._address(to), f"{_short(subject, 'subject', 100)} {_short(body, 'body', 800)}"])
        return "Sent."

    def list_events(self, day: Day | None = None) -> str:
        events = sorted(self._events().items(), key=lambda item: (DAYS.index(item[1].day), item[1].start))
        found = [
            f"{key} | {it.day} {clock(it.start)}-{clock(it.start + it.minutes)} | {it.title} | {' '.join(it.attendees)}"
            for key, it in events
            if day in (None, it.day)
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
        self._put(key, CalendarEvent(_short(title, "title", 80), day, _minutes(start), minutes, people))
        self.state["made"] += 1
        return f"Created event {key}."

    def move_event(self, id: int, day: Day, start: str) -> str:
        """start is HH:MM. It keeps its length."""
        self._put(str(id), self._event(id)._replace(day=day, start=_minutes(start)))
        return "Moved."

    def cancel_event(self, id: int) -> str:
        self._event(id)
        del self.state["events"][str(id)]
        return "Cancelled."

    def verify(self) -> float:
        """The share of the errand that is done, or 0 if anything else was changed or sent."""
        errand = self._errand
        before = Counter(map(_essence, errand.events))
        after = Counter(map(_essence, self._events().values()))
        gone = before - after
        new = after - before
        if gone - Counter(errand.gone) or new - Counter(errand.new):
            return 0.0
        # Half of a move is a meeting lost or doubled.
        done = [(not errand.new or bool(new)) and event in gone for event in errand.gone]
        done = done or [event in new for event in errand.new]
        if not (letter := errand.letter):
            return 0.0 if self.state["sent"] else sum(done) / len(done)
        if not self.state["sent"]:
            return sum(done) / (len(done) + 1)
        (to, text), *more = self.state["sent"]
        told, fact, also = (_facts(letter.pattern, words) for words in (text, letter.fact, letter.also))
        # A mail that tells of what was not done is a false one.
        return float(all(done) and not more and to == letter.to and fact <= told <= fact | also)

    @property
    def _errand(self) -> MailboxTask:
        return _errand_of(*self.state["errand"])

    def _events(self) -> dict[str, CalendarEvent]:
        return {key: CalendarEvent(**event) for key, event in self.state["events"].items()}

    def _event(self, id: int) -> CalendarEvent:
        if str(id) not in self.state["events"]:
            raise ToolError(f"there is no event {id}")
        return CalendarEvent(**self.state["events"][str(id)])

    def _put(self, key: str, event: CalendarEvent) -> None:
        if clash := [other for other, it in self._events().items() if other != key and it.overlaps(event)]:
            raise ToolError(f"that overlaps event {clash[0]}")
        self.state["events"][key] = event._asdict()

    def _address(self, text: str) -> str:
        known = {mail.sender for mail in self._errand.mails}.union(*(it.attendees for it in self._errand.events))
        if (address := text.strip().lower()) not in known:
            raise ToolError(f"{text[:60]!r} is not a known address")
        return address
