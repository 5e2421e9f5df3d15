"""A small task for conversations: to say who has a thing, or what colour it is."""

from __future__ import annotations

import itertools
import json
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

NAMES = ("Ann", "Bob", "Kim", "Sue")
COLOURS = ("red", "blue", "green", "pink")
THINGS = ("cup", "hat", "pen", "box", "fan", "jug", "van", "toy")
TOOLS = [{"type": "function", "function": {"name": "find"}}]
_CONVERSATIONS = 6000


class Fact(NamedTuple):
    name: str
    colour: str
    thing: str

    def questions(self) -> dict[str, str]:
        """Each with its answer."""
        told = f"{self.name} has a {self.colour} {self.thing}."
        return {f"{told} Who?": self.name, f"{told} Colour?": self.colour}


def facts(*, held_out: bool) -> list[Fact]:
    """No conversation has one that is held out, such as "Ann has a red cup.", though each of its words is in many."""
    numbered = itertools.product(*map(enumerate, (NAMES, COLOURS, THINGS)))
    return [Fact(a, b, c) for (i, a), (j, b), (k, c) in numbered if ((i + j + k) % 8 == 0) == held_out]


def riddle_records() -> Iterator[dict[str, Any]]:
    """Most answer at once. Some think first, and some ask a tool."""
    generator = random.Random(0)
    known = facts(held_out=False)
    for _ in range(_CONVERSATIONS):
        fact = generator.choice(known)
        kind = generator.random()
        question, answer = generator.choice(list(fact.questions().items()))
        reply: dict[str, Any] = {"role": "assistant", "content": answer}
        if kind < 0.04:
            call = {"id": "1", "function": {"name": "find", "arguments": json.dumps({"it": fact.thing})}}
            turns = [
                {"role": "user", "content": f"Find the {fact.thing}."},
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "1", "content": fact.name},
                {"role": "assistant", "content": fact.name},
            ]
            yield {"messages": turns, "tools": TOOLS}
        else:
            reply |= {"reasoning_content": f"It says {answer}."} if kind < 0.14 else {}
            yield {"messages": [{"role": "user", "content": question}, reply]}
