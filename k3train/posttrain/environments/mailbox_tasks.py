"""Generates the mailbox's problems: a week's calendar and mail, the user's request, and the expected outcome.

All randomness comes from `Random.random`, the only method whose sequence Python keeps from one version to the next.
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
_DAY_START = 9 * 60
_DAY_END = 17 * 60
T = TypeVar("T")


class CalendarEvent(NamedTuple):
    """An appointment in a task's calendar."""

    title: str
    day: Day
    start: int  # In minutes from midnight.
    minutes: int
    attendees: tuple[str, ...]

    def overlaps(self, other: CalendarEvent) -> bool:
        return self.day == other.day and -self.minutes < self.start - other.start < other.minutes


class Mail(NamedTuple):
    """A message in a task's inbox."""

    sender: str
    subject: str
    body: str


class ExpectedMail(NamedTuple):
    """The mail that the model should send.

    Among the matches of the regex `pattern` in its text, `fact` must occur, `also` may, and nothing else may.
    """

    to: str
    pattern: str
    fact: str
    also: str = ""


@dataclass
class MailboxTask:
    """One problem: the request, the calendar and the inbox at the start, and the changes that are expected."""

    request: str = ""
    events: list[CalendarEvent] = field(default_factory=list)
    mails: list[Mail] = field(default_factory=list)  # The oldest first.
    removed: list[CalendarEvent] = field(default_factory=list)  # The events that should leave the calendar.
    added: list[CalendarEvent] = field(default_factory=list)  # Those that should enter it. A move does both.
    expected_mail: ExpectedMail | None = None


def clock(minutes: int) -> str:
    """Formats minutes from midnight as HH:MM."""
    return f"{minutes // 60:02}:{minutes % 60:02}"


def _name(address: str) -> str:
    return address.partition(".")[0].title()


class _WeekBuilder:
    """Builds a `MailboxTask` from a seed. The first two of `people` are kept for the request itself."""

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed).random
        self.task = MailboxTask()
        self.people = [f"{name.lower()}.{self.choose(_SURNAMES)}@example.com" for name in self.shuffled(_NAMES)[:6]]
        self._topics = self.shuffled(TOPICS)
        self._threads: list[list[Mail]] = []

    def choose(self, choices: Sequence[T]) -> T:
        return choices[int(self._random() * len(choices))]

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return sorted(items, key=lambda _: self._random())

    def new_topic(self) -> str:
        return self._topics.pop()

    def new_code(self) -> str:
        return f"{self.choose('BCDFGHJK')}{self.choose('LMNPRSTV')}-{self.choose(range(1000, 10000))}"

    def free_slots(self, event: CalendarEvent, days: Sequence[Day] = DAYS) -> list[CalendarEvent]:
        """Returns copies of `event` at each free time on those days, in order."""
        starts = range(_DAY_START, _DAY_END - event.minutes + 1, 30)
        placed = [event._replace(day=day, start=start) for day in days for start in starts]
        return [one for one in placed if not any(map(one.overlaps, self.task.events))]

    def add_meeting(self, *attendees: str, days: Sequence[Day] = DAYS) -> CalendarEvent:
        """Adds a meeting on a new topic at a random free time, and returns it."""
        event = CalendarEvent(self.new_topic(), "Mon", 0, self.choose((30, 60)), tuple(sorted(attendees)))
        self.task.events.append(self.choose(self.free_slots(event, days)))
        return self.task.events[-1]

    def add_other_meetings(self, days: Sequence[Day] = DAYS) -> None:
        """Adds a few meetings that have nothing to do with the request."""
        for _ in range(self.choose((3, 4, 5))):
            self.add_meeting(*self.shuffled(self.people[2:])[: self.choose((1, 2))], days=days)

    def add_thread(self, sender: str, subject: str, *bodies: str) -> None:
        first, *later = bodies
        self._threads.append([Mail(sender, subject, first), *(Mail(sender, f"Re: {subject}", body) for body in later)])

    def add_corrected_thread(self, sender: str, subject: str, wording: str, wrong: str, right: str) -> None:
        """Adds a thread that gives the fact `right`. Half of the time it first gives `wrong`, and then corrects it."""
        change = self.choose(("Sorry, ignore my last mail. ", "A correction: ", "Change of plan. "))
        twice = [wording.format(wrong), change + wording.format(right)]
        self.add_thread(sender, subject, *self.choose((twice, [wording.format(right)])))

    def finish(self) -> MailboxTask:
        """Adds distracting mails that the model must not act on, interleaves the threads, and returns the task."""
        others = [event for event in self.task.events if set(event.attendees) <= set(self.people[2:])]
        first, second = self.shuffled(others)[:2]
        self.add_thread(
            first.attendees[0], f"The {first.title} meeting", "We might have to cancel it. I will let you know."
        )
        self.add_thread(
            second.attendees[0], f"Notes on {second.title}", f"Could we perhaps meet on {self.choose(DAYS)}?"
        )
        self.add_thread(self.people[-1], f"Your {self.new_topic()} order", f"The order code is {self.new_code()}.")
        while threads := [thread for thread in self._threads if thread]:
            self.task.mails.append(self.choose(threads).pop(0))
        self.task.events = self.shuffled(self.task.events)
        return self.task


def _move(week: _WeekBuilder) -> None:
    """Poses the task of moving a meeting to the time that a mail asks for."""
    who = week.people[0]
    task = week.task
    event = week.add_meeting(who)
    week.add_meeting(who)  # A second meeting with the same person, which must stay.
    week.add_other_meetings()
    wrong, right = week.shuffled(week.free_slots(event))[:2]
    times = [f"{one.day} at {clock(one.start)}" for one in (wrong, right)]
    week.add_corrected_thread(who, "A new time", f"Can we move the {event.title} meeting to {{}}?", *times)
    task.request = f"{_name(who)} wrote about moving a meeting. Please move it."
    task.removed = [event]
    task.added = [right]


def _cancel(week: _WeekBuilder) -> None:
    """Poses the task of cancelling a meeting and telling its other attendee."""
    who = week.people[0]
    task = week.task
    guests = week.shuffled(week.people[1:])[:3]
    event, wrong, _ = [week.add_meeting(who, guest) for guest in guests]
    week.add_other_meetings()
    times = [f"{one.day} at {clock(one.start)}" for one in (wrong, event)]
    week.add_corrected_thread(who, "I cannot come", "I have to miss our meeting on {}.", *times)
    task.request = f"{_name(who)} cannot come to a meeting. Cancel it, and mail its title to the other attendee."
    task.removed = [event]
    task.expected_mail = ExpectedMail(guests[0], "|".join(TOPICS), event.title)


def _book(week: _WeekBuilder) -> None:
    """Poses the task of booking the first free time and mailing it to the person who asked."""
    who = week.people[0]
    task = week.task
    wrong, day = week.shuffled(DAYS)[:2]
    # The day's first meeting begins before 13:00, so that a second meeting cannot take the last free hour after it.
    task.events.append(
        CalendarEvent(week.new_topic(), day, week.choose(range(_DAY_START, 13 * 60, 30)), 60, (week.people[1],))
    )
    after = task.events[0].start + week.choose((-30, 0, 30))
    week.add_meeting(week.people[1], days=[day])
    week.add_other_meetings([other for other in DAYS if other != day])
    wanted = CalendarEvent(week.new_topic(), day, 0, week.choose((30, 60)), (who,))
    event = next(one for one in week.free_slots(wanted, [day]) if one.start >= after)
    wording = (
        f"I need {event.minutes} minutes on {{}}, at {clock(max(after, _DAY_START))} or as soon after as you are free."
    )
    week.add_corrected_thread(who, f"About {event.title}", wording, wrong, day)
    task.request = (
        f"{_name(who)} asked for a meeting. Book it, with the topic as its title, and mail {_name(who)} "
        "the time at which it starts."
    )
    task.added = [event]
    task.expected_mail = ExpectedMail(who, r"\d\d?:\d\d", clock(event.start), clock(event.start + event.minutes))


def _forward(week: _WeekBuilder) -> None:
    """Poses the task of finding a booking code and mailing it on."""
    who = week.people[0]
    keeper = week.people[1]
    task = week.task
    week.add_other_meetings()
    topic = week.new_topic()
    other = week.new_topic()
    code = week.new_code()
    week.add_thread(who, "A code", f"Could you send me the code for the {topic} booking?")
    week.add_corrected_thread(keeper, "Booked", f"The code for {topic} is {{}}.", week.new_code(), code)
    week.add_thread(keeper, "Booked as well", f"The code for {other} is {week.new_code()}.")
    task.request = f"{_name(who)} asked me for a code. Find it and mail it to {_name(who)}, and no other code."
    task.expected_mail = ExpectedMail(who, r"[a-z]{2}-\d{4}", code)


def _clear(week: _WeekBuilder) -> None:
    """Poses the task of cancelling a day's meetings, except those with one person."""
    who = week.people[0]
    kept = week.people[1]
    task = week.task
    wrong, day = week.shuffled(DAYS)[:2]
    task.removed = [week.add_meeting(week.choose(week.people[2:]), days=[day]) for _ in range(week.choose((2, 3)))]
    week.add_meeting(kept, week.choose(week.people[2:]), days=[day])
    week.add_other_meetings([other for other in DAYS if other != day])
    week.add_corrected_thread(who, "Your day off", "Your day off is approved for {}.", wrong, day)
    task.request = f"{_name(who)} approved my day off. Cancel my meetings that day, except any with {_name(kept)}."


KINDS: dict[Kind, Callable[[_WeekBuilder], None]] = {
    "move": _move,
    "cancel": _cancel,
    "book": _book,
    "forward": _forward,
    "clear": _clear,
}


def generate_task(kind: Kind, seed: str) -> MailboxTask:
    week = _WeekBuilder(seed)
    KINDS[kind](week)
    return week.finish()
