"""Two toy tasks for a post-training chain: to sort three digits in ascending order, and in descending order."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from typing import Any, Literal, get_args

from k3train.data.sampler import salted

Way = Literal["up", "down"]
_CONVERSATIONS = 6000


def numbers() -> list[str]:
    """Returns all strings of three different digits."""
    return list(map("".join, itertools.permutations("0123456789", 3)))


def question(way: Way, number: str) -> dict[str, str]:
    return {"role": "user", "content": f"{way} {number}"}


def answer(way: Way, number: str, *, right: bool = True) -> str:
    """Returns the reply to `question`. A reply that is not `right` is sorted the other way."""
    descending = (way == "down") if right else (way == "up")
    return f"{way} {''.join(sorted(number, reverse=descending))}"


def sorting_records() -> Iterator[dict[str, Any]]:
    """Yields conversations for SFT. Half of their answers go the wrong way, which leaves RL something to learn.

    None is about a number that RL holds out under ``data.holdout=0.1``.
    """
    generator = random.Random(0)
    # RL holds out one pseudo-random problem of every ten. This repeats its choice, in `posttrain.rl.prompt_sampler`.
    known = [number for index, number in enumerate(numbers()) if index % 10 != salted(0, index // 10) % 10]
    for _ in range(_CONVERSATIONS):
        way = generator.choice(get_args(Way))
        number = generator.choice(known)
        reply = {"role": "assistant", "content": answer(way, number, right=generator.random() < 0.5)}
        yield {"messages": [question(way, number), reply]}
