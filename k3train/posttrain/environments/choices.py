"""Finds which of a problem's choices its answer means. Files give a letter, the choice's text, or an index."""

from __future__ import annotations

import re
from enum import Enum
from typing import Any

from k3train.posttrain.environments.notation import normalised


class Notation(Enum):
    """How a file names the right choice. Where several fit a whole file, the first counts."""

    LABEL = "label"
    TEXT = "text"
    INDEX_FROM_0 = "index from 0"
    INDEX_FROM_1 = "index from 1"


def readings(answer: Any, choices: dict[str, str]) -> dict[Notation, str]:
    """The label of the choice that the answer means, in each notation that fits it."""
    text = str(answer).strip()
    labels = list(choices)
    found = {}
    named = re.fullmatch(r"\(?(\w)(?:\)?\.?|[).:]\s*(.+))", text, re.DOTALL)
    for label, choice in choices.items():
        if named and named[1].upper() == label.upper() and (not named[2] or normalised(named[2]) == normalised(choice)):
            found[Notation.LABEL] = label
        if normalised(choice) == normalised(text) and (Notation.TEXT not in found or choice == text):
            found[Notation.TEXT] = label
    if re.fullmatch(r"\d{1,2}", text, re.ASCII):
        for notation, first in ((Notation.INDEX_FROM_0, 0), (Notation.INDEX_FROM_1, 1)):
            if 0 <= int(text) - first < len(labels):
                found[notation] = labels[int(text) - first]
    return found


def several_labels(answer: str, choices: dict[str, str]) -> list[str]:
    """The ways to write an answer that names several choices at once, as "AD" does. Any other answer has none."""
    labels = list(re.sub(r"[\s,]", "", answer))
    if (
        len(labels) < 2
        or not all(label in choices and label.isalpha() for label in labels)
        or readings(answer, choices)
    ):
        return []
    return [joiner.join(labels) for joiner in ("", " ", ",", ", ")] + [f"{', '.join(labels[:-1])} and {labels[-1]}"]


def accepted_for(label: str, choices: dict[str, str]) -> list[str]:
    """The answers that mean a choice: its label, and its text unless that could pass for another choice."""
    text = choices[label]
    digits = re.findall(r"\d+", text)
    others = [other for key, other in choices.items() if key != label]
    is_label = any(normalised(text) == key.lower() for key in choices)
    has_twin = any(_differ_in_words_only(text, other) for other in others) if digits else False
    return [label] if is_label or has_twin or not text else [label, text]


def _differ_in_words_only(first: str, second: str) -> bool:
    def without_words(text: str) -> str:
        return re.sub(r"(?<!\\)\b[^\W\d]+|\s", "", text)

    return first != second and without_words(first) == without_words(second)
