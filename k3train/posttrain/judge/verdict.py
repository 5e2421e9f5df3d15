"""Parses the verdict in a judge's reply. It is lenient about the form, but accepts only a complete verdict."""

from __future__ import annotations

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

TOP_SCORE = 10
# The start of a JSON object, or the end of the judge's thinking.
_START = re.compile(r'\{\s*"|</think(?:ing)?>')
_THINKING = re.compile(r"\s*<think(?:ing)?>")
# A trailing comma. Strings are matched too, in group 1, so that commas inside them are left alone.
_TRAILING_COMMA = re.compile(r'("(?:[^"\\]|\\.)*")|,(?=\s*[]}])', re.DOTALL)
_DUPLICATE = object()


class Malformed(Exception):
    """A reply has no valid verdict. The message goes to the judge and into events, so it never quotes the reply."""


@dataclass(frozen=True)
class Verdict:
    """A rubric of weighted criteria, and each answer's score on each."""

    criteria: list[str]
    weights: list[float]
    scores: tuple[list[float], list[float]]  # Of A and of B.

    @property
    def totals(self) -> list[float]:
        """The weighted mean scores of A and B, rounded so that the order of summation cannot break a tie."""
        shares = [weight / sum(self.weights) for weight in self.weights]
        return [round(sum(s * w for s, w in zip(side, shares, strict=True)), 9) for side in self.scores]


def read_verdict(reply: str, code: str) -> Verdict:
    """Parses the last JSON object after the judge's thinking whose id is `code`, or raises `Malformed`.

    `code` is the id that the prompt gave the judge, and that no answer can know. An object without it is ignored, since
    it may be a quotation from an answer.
    """
    found = None
    position = 0
    thinking = bool(_THINKING.match(reply))
    while start := _START.search(reply, position):
        position = start.end()
        # The thinking ends here, so any verdict before this was only a draft.
        if start[0].startswith("<"):
            found = None
            thinking = False
        elif parsed := _object_at(reply, start.start(), code):
            found, position = parsed
    if thinking or found is None:
        raise Malformed("it does not end in a valid JSON object with the id that was given")
    rubric = found.get("rubric")
    scores = found.get("scores")
    if isinstance(rubric, dict) and all(isinstance(weight, int | float) for weight in rubric.values()):
        rubric = [{"criterion": name, "weight": weight} for name, weight in rubric.items()]
    if not isinstance(rubric, list) or not rubric:
        raise Malformed("it has no rubric, as one list of criteria")
    criteria, weights = (list(column) for column in zip(*map(_criterion, rubric), strict=True))
    if not isinstance(scores, dict):
        raise Malformed("it has no scores, as one object with A and B")
    # The keys may be "A" and "B", or spellings such as "Answer A" and "answer_a".
    sides = _dict_marking_duplicates([(name.removeprefix("answer").strip(" _"), side) for name, side in scores.items()])
    return Verdict(criteria, weights, (_scores(sides, "A", criteria), _scores(sides, "B", criteria)))


def _dict_marking_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a dict with normalized keys. A key that occurs twice gets a value that no check accepts."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        found[_normalized_key(key)] = _DUPLICATE if _normalized_key(key) in found else value
    return found


def _normalized_key(name: str) -> str:
    return name.strip().lower()


_DECODER = json.JSONDecoder(object_pairs_hook=_dict_marking_duplicates, strict=False)


def _object_at(reply: str, start: int, code: str) -> tuple[dict[str, Any], int] | None:
    """Returns the JSON object at `start` and its end, or None if there is none with the id `code`.

    One that has the id but breaks off gives an empty object, so that it still replaces an earlier draft.
    """
    try:
        value, end = _DECODER.raw_decode(reply, start)
    except (ValueError, RecursionError):
        # Trailing commas are repaired only in an object that opens with the id. The lookahead excludes a quotation of
        # the prompt's own template, which has the id too.
        if not re.compile(rf'\{{\s*"id"\s*:\s*"{code}"(?!, "rubric": \[\{{"criterion": <)').match(reply, start):
            return None
        try:
            value, length = _DECODER.raw_decode(_TRAILING_COMMA.sub(lambda match: match[1] or " ", reply[start:]))
        except (ValueError, RecursionError):
            return {}, start + 1
        end = start + length
    return (value, end) if value.get("id") == code else None


def _criterion(item: Any) -> tuple[str, float]:
    """Returns the text and the weight of one item of a rubric."""
    item = item if isinstance(item, dict) else {"criterion": item}
    name = next((item[key] for key in ("criterion", "name", "criteria", "description") if key in item), None)
    if not isinstance(name, str) or not name.strip():
        raise Malformed("a criterion of its rubric has no text")
    weight = _number(item.get("weight", 1))
    if not 0 < weight <= 100:  # Models also give shares, and percentages.
        raise Malformed("a criterion's weight is not a number from 1 to 5")
    return name.strip(), weight


def _scores(sides: dict[str, Any], side: str, criteria: list[str]) -> list[float]:
    """Returns one answer's scores in the rubric's order. The judge may give a list, or scores by criterion."""
    given = sides.get(side.lower())
    names = [_normalized_key(name) for name in criteria]
    if isinstance(given, list) and given and all(isinstance(item, dict) and "criterion" in item for item in given):
        given = _dict_marking_duplicates([(str(item["criterion"]), item) for item in given])
    if isinstance(given, dict) and sorted(given) == sorted(names):
        given = [given[name] for name in names]
    if not isinstance(given, list) or len(given) != len(criteria):
        raise Malformed(f"answer {side} does not have exactly one score for each criterion of the rubric")
    scores = [_number(item.get("score") if isinstance(item, dict) else item) for item in given]
    if not all(0 <= score <= TOP_SCORE for score in scores):
        raise Malformed(f"a score of answer {side} is not a number from 0 to {TOP_SCORE}")
    return scores


def _number(value: Any) -> float:
    """Returns a value as a float, or NaN, which fails every check of a range."""
    if not isinstance(value, bool):
        with suppress(TypeError, ValueError, OverflowError):
            return float(value)
    return math.nan
