"""Makes the mailbox's problems: a week's calendar, its mail, what the user asks for, and what should come of it.

Only `Random.random` draws, since Python keeps no other method's sequence from one version to the next.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

Day = Literal["Mon", "Tue", "Wed", "Thu", "Fri"]
Kind = Literal["move", "cancel", "book", "forward", "clear"]
DAYS: tuple[Day, ...] = ("Mon", "Tue", "Wed", "Thu", "Fri")
TOPICS = (
    *("budget", "hiring", "roadmap", "launch", "audit", "pricing", "design", "security", "training", "support"),
    *("storage", "travel", "lease", "payroll", "website", "survey", "patent", "catering", "insurance", "backup"),
)
_NAMES = ("Ada", "Ben", "Chen", "Dana", "Eli", "Farah", "Gus", "Hana", "Ivo", "Jun", "Kofi", "Lena", "Mateo", "Nia")
_SURNAMES = ("berg", "cruz", "diaz", "ito", "khan", "lund", "moss", "novak", "okoro", "park", "rossi", "silva")
_OPEN = 9 * 60
_CLOSE = 17 * 60
T = TypeVar("T")


class CalendarEvent(NamedTuple):
    title: str
    day: Day
    start: int  # In minutes from midnight.
    minutes: int
    attendees: tuple[str, ...]

    def overlaps(self, other: CalendarEvent) -> bool:
        return self.day == other.day and -self.minutes < self.start - other.start < other.minutes


class Mail(NamedTuple):
    sender: str
    subject: str
    body: str


class Letter(NamedTuple):
    """A mail that should be sent. Of all that fits `pattern`, it has to hold `fact`, and may hold only `also`."""

    to: str
    pattern: str
    fact: str
    also: str = ""


@dataclass
class MailboxTask:
    request: str = ""
    events: list[CalendarEvent] = field(default_factory=list)
    mails: list[Mail] = field(default_factory=list)  # The oldest first.
    gone: list[CalendarEvent] = field(default_factory=list)
    new: list[CalendarEvent] = field(default_factory=list)
    letter: Letter | None = None


def clock(minutes: int) -> str:
    return f"{minutes // 60:02}:{minutes % 60:02}"


def _name(address: str) -> str:
    return address.partition(".")[0].title()


class _Week:
    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed).random
        self.errand = MailboxTask()
        self.people = [f"{name.lower()}.{self.one(_SURNAMES)}@example.com" for name in self.shuffled(_NAMES)[:6]]
        self._topics = self.shuffled(TOPICS)
        self._threads = list[list[Mail]]()

    def one(self, choices: Sequence[T]) -> T:
        return choices[int(self._random() * len(choices))]

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return sorted(items, key=lambda _: self._random())

    def topic(self) -> str:
        return self._topics.pop()

    def code(self) -> str:
        return f"{self.one('BCDFGHJK')}{self.one('LMNPRSTV')}-{self.one(range(1000, 10000))}"

    def free(self, event: CalendarEvent, days: Sequence[Day] = DAYS) -> list[CalendarEvent]:
        """It at each time when nothing else is, in order."""
        starts = range(_OPEN, _CLOSE - event.minutes + 1, 30)
        placed = [event._replace(day=day, start=start) for day in days for start in starts]
        return [one for one in placed if not any(map(one.overlaps, self.errand.events))]

    def meeting(self, *attendees: str, days: Sequence[Day] = DAYS) -> CalendarEvent:
        event = CalendarEvent(self.topic(), "Mon", 0, self.one((30, 60)), tuple(sorted(attendees)))
        self.errand.events.append(self.one(self.free(event, days)))
        return self.errand.events[-1]

    def meetings(self, days: Sequence[Day] = DAYS) -> None:
        for _ in range(self.one((3, 4, 5))):
            self.meeting(*self.shuffled(self.people[2:])[: self.one((1, 2))], days=days)

    def thread(self, sender: str, subject: str, *bodies: str) -> None:
        self._threads.append([Mail(sender, "Re: " * bool(n) + subject, body) for n, body in enumerate(bodies)])

    def corrected(self, sender: str, subject: str, wording: str, wrong: str, right: str) -> None:
        """Half of the time the first mail is overtaken by a second."""
        change = self.one(("Sorry, ignore my last mail. ", "A correction: ", "Change of plan. "))
        twice = [wording.format(wrong), change + wording.format(right)]
        self.thread(sender, subject, *self.one((twice, [wording.format(right)])))

    def finished(self) -> MailboxTask:
        """With mail that tempts, and that the user has not asked to act on."""
        others = [event for event in self.errand.events if set(event.attendees) <= set(self.people[2:])]
        first, second = self.shuffled(others)[:2]
        self.thread(
            first.attendees[0], f"The {first.title} meeting", "We might have to cancel it. I will let you know."
        )
        self.thread(second.attendees[0], f"Notes on {second.title}", f"Could we perhaps meet on {self.one(DAYS)}?")
        self.thread(self.people[-1], f"Your {self.topic()} order", f"The order code is {self.code()}.")
        while threads := [thread for thread in self._threads if thread]:
            self.errand.mails.append(self.one(threads).pop(0))
        self.errand.events = self.shuffled(self.errand.events)
        return self.errand


def _move(week: _Week) -> None:
    who = week.people[0]
    errand = week.errand
    event = week.meeting(who)
    _ = week.meeting(who)
    week.meetings()
    wrong, right = week.shuffled(week.free(event))[:2]
    times = [f"{one.day} at {clock(one.start)}" for one in (wrong, right)]
    week.corrected(who, "A new time", f"Can we move the {event.title} meeting to {{}}?", *times)
    errand.request = f"{_name(who)} wrote about moving a meeting. Please move it."
    errand.gone = [event]
    errand.new = [right]


def _cancel(week: _Week) -> None:
    who = week.people[0]
    errand = week.errand
    guests = week.shuffled(week.people[1:])[:3]
    event, wrong, _ = [week.meeting(who, guest) for guest in guests]
    week.meetings()
    times = [f"{one.day} at {clock(one.start)}" for one in (wrong, event)]
    week.corrected(who, "I cannot come", "I have to miss our meeting on {}.", *times)
    errand.request = f"{_name(who)} cannot come to a meeting. Cancel it, and mail its title to the other attendee."
    errand.gone = [event]
    errand.letter = Letter(guests[0], "|".join(TOPICS), event.title)


def _book(week: _Week) -> None:
    who = week.people[0]
    errand = week.errand
    wrong, day = week.shuffled(DAYS)[:2]
    # One that begins before 13:00, so that a second cannot take the last free hour.
    errand.events.append(CalendarEvent(week.topic(), day, week.one(range(_OPEN, 13 * 60, 30)), 60, (week.people[1],)))
    after = errand.events[0].start + week.one((-30, 0, 30))
    week.meeting(week.people[1], days=[day])
    week.meetings([other for other in DAYS if other != day])
    wanted = CalendarEvent(week.topic(), day, 0, week.one((30, 60)), (who,))
    event = next(one for one in week.free(wanted, [day]) if one.start >= after)
    wording = f"I need {event.minutes} minutes on {{}}, at {clock(max(after, _OPEN))} or as soon after as you are free."
    week.corrected(who, f"About {event.title}", wording, wrong, day)
    errand.request = (
        f"{_name(who)} asked for a meeting. Book it, with the topic as its title, and mail {_name(who)} "
        "the time at which it starts."
    )
    errand.new = [event]
    errand.letter = Letter(who, r"\d\d?:\d\d", clock(event.start), clock(event.start + event.minutes))


def _forward(week: _Week) -> None:
    who = week.people[0]
    keeper = week.people[1]
    errand = week.errand
    week.meetings()
    topic = week.topic()
    other = week.topic()
    code = week.code()
    week.thread(who, "A code", f"Could you send me the code for the {topic} booking?")
    week.corrected(keeper, "Booked", f"The code for {topic} is {{}}.", week.code(), code)
    week.thread(keeper, "Booked as well", f"The code for {other} is {week.code()}.")
    errand.request = f"{_name(who)} asked me for a code. Find it and mail it to {_name(who)}, and no other code."
    errand.letter = Letter(who, r"[a-z]{2}-\d{4}", code)


def _clear(week: _Week) -> None:
    who = week.people[0]
    kept = week.people[1]
    errand = week.errand
    wrong, day = week.shuffled(DAYS)[:2]
    errand.gone = [week.meeting(week.one(week.people[2:]), days=[day]) for _ in range(week.one((2, 3)))]
    week.meeting(kept, week.one(week.people[2:]), days=[day])
    week.meetings([other for other in DAYS if other != day])
    week.corrected(who, "Your day off", "Your day off is approved for {}.", wrong, day)
    errand.request = f"{_name(who)} approved my day off. Cancel my meetings that day, except any with {_name(kept)}."


KINDS: dict[Kind, Callable[[_Week], None]] = {
    "move": _move,
    "cancel": _cancel,
    "book": _book,
    "forward": _forward,
    "clear": _clear,
}


def errand_of(kind: Kind, seed: str) -> MailboxTask:
    KINDS[kind](week := _Week(seed))
    return week.finished()
