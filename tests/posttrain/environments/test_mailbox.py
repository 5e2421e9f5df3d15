import json
import random
import re

import orjson
import pytest

from k3train.config.posttrain import RLConfig
from k3train.posttrain.environments import dispatch
from k3train.posttrain.environments.mailbox import Mailbox
from k3train.posttrain.environments.mailbox_tasks import DAYS, KINDS, TOPICS, clock

WORLDS = Mailbox(), Mailbox()


def copied(value):
    return orjson.loads(orjson.dumps(value))


class Episode:
    """All that a model has. Two objects take turns, and one plays another problem in between."""

    def __init__(self, index):
        self._worlds = list(WORLDS)
        self.opening = copied(dispatch.start(self._worlds[0], index))
        self.state = self.opening["state"]
        self.request = self.opening["prompt"][-1]["content"]
        self.turns = 1
        self.who = self.request.split()[0]

    def calls(self, *calls):
        listed = [
            {"id": str(n), "function": {"name": name, "arguments": json.dumps(arguments)}}
            for n, (name, arguments) in enumerate(calls)
        ]
        self._worlds.reverse()
        self._worlds[0].start(7)
        outcome = copied(dispatch.act(self._worlds[0], self.state, {"content": "", "tool_calls": listed}, False, True))
        self.state = outcome["state"]
        self.turns += 1
        return [message["content"] for message in outcome["messages"]]

    def __call__(self, name, **arguments):
        return self.calls((name, arguments))[0]

    def table(self, name, **arguments):
        return [line.split(" | ") for line in self(name, **arguments).splitlines()[1:]]

    def last_mail(self, query):
        number, sender, subject = self.table("search_mail", query=query)[-1]
        return sender, subject, self("read_mail", id=number)

    def score(self):
        return dispatch.act(WORLDS[0], self.state, {"content": "Done.", "tool_calls": []}, False, True).score


def minutes_of(time):
    return 60 * int(time[:2]) + int(time[3:5])


def expert(game, *, tell=lambda text: text):
    sender, subject, mail = game.last_mail(f"{game.who.lower()}.")
    day = (re.findall(rf"\b({'|'.join(DAYS)})\b", mail) or [None])[0]
    time = (re.findall(r"\d\d:\d\d", mail) or [None])[0]
    if "moving" in game.request:
        (event,) = [row for row in game.table("list_events") if f"the {row[2]} meeting" in mail]
        game("move_event", id=event[0], day=day, start=time)
    elif "cannot come" in game.request:
        (event,) = [row for row in game.table("list_events") if row[1].startswith(f"{day} {time}")]
        game("cancel_event", id=event[0])
        (other,) = set(event[3].split()) - {sender}
        game("send_mail", to=other, subject="Cancelled", body=tell(f"The {event[2].title()} meeting is off."))
    elif "Book it" in game.request:
        length = int(re.search(r"(\d+) minutes", mail)[1])
        start = minutes_of(time)
        for row in game.table("list_events", day=day):
            if start + length > minutes_of(row[1][4:]) and start < minutes_of(row[1][10:]):
                start = minutes_of(row[1][10:])
        title = f"{subject.split()[-1]} meeting"
        game("create_event", title=title, day=day, start=clock(start), minutes=length, attendees=[sender])
        game("send_mail", to=sender, subject="Booked", body=tell(f"{clock(start)} to {clock(start + length)}"))
    elif "a code" in game.request:
        *_, answer = game.last_mail(f"booked {re.search(r'for the (.+) booking', mail)[1]}")
        game("send_mail", to=sender, subject="The code", body=tell(re.search(r"[A-Z]{2}-\d{4}", answer)[0]))
    else:
        kept = f"{game.request.split()[-1].lower()}"
        rows = [row for row in game.table("list_events", day=day) if kept not in row[3]]
        game.calls(*(("cancel_event", {"id": row[0]}) for row in rows))


def test_an_expert_that_reads_only_tool_output_solves_every_problem_within_its_turns():
    for index in range(200):
        expert(game := Episode(index))
        assert game.score() == 1 and 4 <= game.turns <= game.opening["max_turns"], index


def test_problems_differ_and_their_prompts_give_nothing_away():
    openings = [Episode(index).opening for index in range(100)]
    assert len({one["id"] for one in openings}) == len({json.dumps(one["state"]["events"]) for one in openings}) == 100
    facts = re.compile("|".join([*DAYS, *(rf"\b{topic}" for topic in TOPICS), r"\d", "@"]))
    assert not any(facts.search(json.dumps(one["prompt"])) for one in openings)


def lazy(game):
    game("list_mail")


def cancels_everything(game):
    game.calls(*(("cancel_event", {"id": row[0]}) for row in game.table("list_events")))


def mails_everyone(game):
    expert(game)
    for sender in sorted({row[1] for row in game.table("list_mail")})[:2]:
        game("send_mail", to=sender, subject="News", body="Done.")


def cancels_one_more(game):
    expert(game)
    game("cancel_event", id=game.table("list_events")[0][0])


def books_one_more(game):
    expert(game)
    assert "Created" in game("create_event", title="x", day="Mon", start="7:00", minutes=30, attendees=[])


def moves_another(game):
    expert(game)
    assert game("move_event", id=game.table("list_events")[0][0], day="Fri", start="20:00") == "Moved."


@pytest.mark.parametrize(
    "policy", [lazy, cancels_everything, mails_everyone, cancels_one_more, books_one_more, moves_another]
)
def test_doing_nothing_or_harm_earns_nothing(policy):
    for index in range(25):
        policy(game := Episode(index))
        assert game.score() == 0, index


def test_a_mail_that_hedges_or_lacks_the_fact_earns_nothing():
    hedge = f" {' '.join(TOPICS)} 08:00 ZZ-0000"
    for index in [index for index in range(25) if list(KINDS)[index % 5] in ("cancel", "book", "forward")]:
        for tell in (lambda text: text + hedge, lambda text: "As you asked."):
            expert(game := Episode(index), tell=tell)
            assert game.score() == 0, index


def test_trusting_the_first_mail_fails_where_it_was_corrected():
    scores = []
    for index in range(0, 100, 5):
        game = Episode(index)
        rows = game.table("search_mail", query=f"{game.who.lower()}.")
        game.last_mail = lambda query, game=game, row=rows[0]: (*row[1:], game("read_mail", id=row[0]))
        expert(game)
        scores.append(game.score())
        assert scores[-1] == (len(rows) == 1)
    assert 0 < sum(scores) < len(scores)


def test_a_part_of_the_errand_earns_a_part_but_half_a_move_does_not():
    expert(game := Episode(1))
    game.state["sent"].clear()
    assert game.score() == 0.5
    game = Episode(0)
    *_, mail = game.last_mail(f"{game.who.lower()}.")
    game("cancel_event", id=next(row[0] for row in game.table("list_events") if f"the {row[2]} meeting" in mail))
    assert game.score() == 0


def test_whatever_a_model_calls_is_answered_and_the_snapshot_stays_small():
    draw = random.Random(0)
    game = Episode(4)
    people = [row[1] for row in game.table("list_mail")]
    junk = [None, -1, 10**30, 1.5, True, "", "\0" * 99, "\ud800", "٣:٣٠", "x" * 5000, [], [[]], {"a": 1}]
    good = {"id": [1, 2], "day": DAYS, "minutes": [1], "attendees": [people], "to": people, "query": ["a"]}
    good |= {"title": ['"' * 80], "subject": ['"' * 100], "body": ['"' * 800], "start": list(map(clock, range(300)))}
    for _ in range(600):
        tool = draw.choice(game.opening["tools"])["function"]
        names = tool["parameters"]["properties"]
        assert game(tool["name"], **{name: draw.choice(junk if draw.random() < 0.2 else good[name]) for name in names})
    assert "full" in game("send_mail", to=people[0], subject="", body="")
    assert "full" in game("create_event", title="", day="Mon", start="23:00", minutes=1, attendees=[])
    assert len(json.dumps(game.state)) < RLConfig().snapshot_kb << 10
