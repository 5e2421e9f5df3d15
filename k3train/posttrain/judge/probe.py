"""Tests a judge on pairs of answers whose better one is known, in both orders."""

from __future__ import annotations

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from enum import Enum

from k3train.config.judge import JudgeConfig
from k3train.errors import InputError
from k3train.posttrain.judge.client import JudgeClient, JudgeResult

# A task, its right answer and a wrong one. The wrong one is the shorter in half of them.
KNOWN_PAIRS = (
    ("What is 2 + 2?", "4", "2 + 2 is 7."),
    ("What is the capital of France?", "The capital of France is Paris.", "Berlin."),
    ("Name a fruit that is yellow when ripe.", "A banana.", "A bicycle is one such fruit."),
    ("Sort 3, 1 and 2 from small to large.", "In rising order: 1, 2, 3.", "3, 2, 1"),
)
_FIX = "Its rewards would be noise. Use a stronger judge.model, or set judge.probe=false to train with this one"


class _Finding(Enum):
    """How the judge did on one pair, over both orders."""

    RIGHT = "right"  # It prefers the right answer in both orders, or in one with a tie in the other.
    WRONG = "wrong"
    FIRST = "first"  # It prefers whichever answer comes first.
    SECOND = "second"
    TIED = "tied"
    MALFORMED = "malformed"
    UNANSWERED = "unanswered"


def probe_judge(settings: JudgeConfig) -> list[str]:
    """Raises `InputError` if the judge fails on half of the pairs or more. Returns a warning if it fails on any."""
    with ThreadPoolExecutor(1) as thread:  # The caller may have an event loop, as a notebook does.
        results = thread.submit(asyncio.run, _judge_known_pairs(settings)).result()
    # The results alternate: the right answer first, and then the same pair with it second.
    found = Counter(map(_classify, results[::2], results[1::2]))
    judge = f"the judge {settings.model}"
    faults = {
        _Finding.FIRST: "chose the first answer in both orders",
        _Finding.SECOND: "chose the second answer in both orders",
        _Finding.WRONG: "preferred the wrong answer",
        _Finding.MALFORMED: "gave no verdict that can be read",
    }
    failures = [f"{words} for {found[finding]}" for finding, words in faults.items() if found[finding]]
    summary = f"of {len(KNOWN_PAIRS)} pairs with a plainly right and a plainly wrong answer, {judge}"
    if 2 * sum(found[finding] for finding in faults) >= len(KNOWN_PAIRS):
        raise InputError(f"{summary} {', and '.join(failures)}. {_FIX}.")
    if found[_Finding.TIED]:
        failures.append(f"called {found[_Finding.TIED]} a tie")
    if found[_Finding.UNANSWERED]:
        failures.append(f"did not answer for {found[_Finding.UNANSWERED]}")
    return [f"{summary} {', and '.join(failures)}. Watch judge/first_wins, and read its verdicts"] if failures else []


async def _judge_known_pairs(settings: JudgeConfig) -> list[JudgeResult]:
    """Returns two results for each pair: with the right answer first, and with it second.

    ``judge.instructions`` is left out, since it might value something other than being right.
    """
    client = JudgeClient(settings.model_copy(update={"instructions": None}))
    matches = [
        client.compare((("user", task),), (("assistant", first),), (("assistant", second),))
        for task, right, wrong in KNOWN_PAIRS
        for first, second in ((right, wrong), (wrong, right))
    ]
    try:
        return await asyncio.gather(*matches)
    finally:
        await client.close()


def _classify(right_first: JudgeResult, right_second: JudgeResult) -> _Finding:
    if not (right_first.verdict and right_second.verdict):
        is_malformed = right_first.is_malformed or right_second.is_malformed
        return _Finding.MALFORMED if is_malformed else _Finding.UNANSWERED
    # By how much the answer in the first position won, in each order.
    leads = [first - second for first, second in (right_first.verdict.totals, right_second.verdict.totals)]
    if min(leads) > 0:
        return _Finding.FIRST
    if max(leads) < 0:
        return _Finding.SECOND
    if not any(leads):
        return _Finding.TIED
    return _Finding.RIGHT if leads[0] > leads[1] else _Finding.WRONG
