"""The built-in problem sets, which ``path: builtin:NAME`` selects. A function's parameters are the task's options."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from k3train.data.synthetic import sorting as sorts
from k3train.data.synthetic.riddles import facts
from k3train.posttrain.environments.answer_matching import CHECKS, Check
from k3train.posttrain.environments.answers import AnswerEnvironment
from k3train.posttrain.environments.problem_cache import ProblemRow


def _last_digit(response: str, answers: Sequence[str]) -> bool:
    """Returns whether the last digit in the response is an accepted answer."""
    return next((letter for letter in reversed(response) if letter in "0123456789"), None) in answers


def digits() -> AnswerEnvironment:
    """Builds plain-text problems such as ``372>``, whose answer is the first digit."""
    rows = [ProblemRow(f"{number:03}>", [str(number // 100)], reference_length=4) for number in range(1000)]
    return AnswerEnvironment(rows, _last_digit)


def riddles(ask: Literal["who", "colour", "both"] = "both", check: Check = "exact") -> AnswerEnvironment:
    """Builds chat questions about the synthetic facts on which ``tiny-sft`` trains."""
    rows = [
        ProblemRow([{"role": "user", "content": question}], [answer])
        for fact in sorted(facts(held_out=False) + facts(held_out=True))
        for question, answer in fact.questions().items()
        if ask == "both" or question.lower().endswith(f"{ask}?")
    ]
    return AnswerEnvironment(rows, CHECKS[check])


def sorting(way: sorts.Way = "up") -> AnswerEnvironment:
    """Builds problems of sorting digits: ``up 372`` asks for ``up 237``, and ``down 372`` for ``down 732``."""
    rows = [ProblemRow([sorts.question(way, number)], [sorts.answer(way, number)]) for number in sorts.numbers()]
    return AnswerEnvironment(rows, CHECKS["exact"])


SETS: dict[str, Callable[..., AnswerEnvironment]] = {"digits": digits, "riddles": riddles, "sorting": sorting}
