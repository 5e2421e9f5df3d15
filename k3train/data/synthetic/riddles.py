"""A toy task for conversations: given "Ann has a red cup.", to say who has it, or what colour it is."""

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
    """Somebody has a thing of some colour."""

    name: str
    colour: str
    thing: str

    def questions(self) -> dict[str, str]:
        """Returns the two questions about this fact, each with its answer."""
        told = f"{self.name} has a {self.colour} {self.thing}."
        return {f"{told} Who?": self.name, f"{told} Colour?": self.colour}


def facts(*, held_out: bool) -> list[Fact]:
    """Returns the held-out facts, or those for training.

    No conversation has a held-out fact, such as "Ann has a red cup.", though each of its words is in many.
    """
    # One fact in eight is held out: for each name and colour, that of one thing.
    numbered = itertools.product(*map(enumerate, (NAMES, COLOURS, THINGS)))
    return [Fact(a, b, c) for (i, a), (j, b), (k, c) in numbered if ((i + j + k) % 8 == 0) == held_out]


def riddle_records() -> Iterator[dict[str, Any]]:
    """Yields the training conversations. In most the reply comes at once; some think first, and some call a tool."""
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
            if kind < 0.14:
                reply["reasoning_content"] = f"It says {answer}."
            yield {"messages": [{"role": "user", "content": question}, reply]}
