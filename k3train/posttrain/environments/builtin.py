"""The problems that `path: builtin:NAME` names. A function's parameters are the task's options."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from k3train.data.prepare import sorting as sorts
from k3train.data.prepare.riddles import facts
from k3train.posttrain.environments.answers import Checked, Row
from k3train.posttrain.environments.checking import CHECKS, Check


def _last_digit(response: str, answers: Sequence[str]) -> bool:
    return next((letter for letter in reversed(response) if letter in "0123456789"), None) in answers


def digits() -> Checked:
    """``372>`` asks for its first digit."""
    return Checked([Row(f"{number:03}>", [str(number // 100)], None, 4) for number in range(1000)], _last_digit)


def riddles(ask: Literal["who", "colour", "both"] = "both", check: Check = "exact") -> Checked:
    rows = [
        Row([{"role": "user", "content": question}], [answer])
        for fact in sorted(facts(held_out=False) + facts(held_out=True))
        for question, answer in fact.questions().items()
        if ask == "both" or question.lower().endswith(f"{ask}?")
    ]
    return Checked(rows, CHECKS[check])


def sorting(way: sorts.Way = "up") -> Checked:
    """``up 372`` asks for ``up 237``, and ``down 372`` for ``down 732``."""
    rows = [Row([sorts.question(way, number)], [sorts.answer(way, number)]) for number in sorts.numbers()]
    return Checked(rows, CHECKS["exact"])


SETS: dict[str, Callable[..., Checked]] = {"digits": digits, "riddles": riddles, "sorting": sorting}
