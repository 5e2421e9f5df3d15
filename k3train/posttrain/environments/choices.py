"""Finds which choice the answer of a multiple-choice problem means. Files give a letter, the text, or an index.

Throughout, `choices` maps each label to its text.
"""

from __future__ import annotations

import re
from enum import Enum
from typing import Any

from k3train.posttrain.environments.notation import normalized


class Notation(Enum):
    """How a file names the right choice. If several fit a file equally well, the first listed here is used."""

    LABEL = "label"
    TEXT = "text"
    INDEX_FROM_0 = "index from 0"
    INDEX_FROM_1 = "index from 1"


def readings(answer: Any, choices: dict[str, str]) -> dict[Notation, str]:
    """Returns, for each notation that can read the answer, the label of the choice that it then means."""
    text = str(answer).strip()
    labels = list(choices)
    found = {}
    # A label, as in "B" or "(B)", perhaps with the choice's text after it, as in "B. red".
    named = re.fullmatch(r"\(?(\w)(?:\)?\.?|[).:]\s*(.+))", text, re.DOTALL)
    for label, choice in choices.items():
        if named and named[1].upper() == label.upper():
            text_agrees = not named[2] or normalized(named[2]) == normalized(choice)
            if text_agrees:
                found[Notation.LABEL] = label
        # Among choices that differ only in case or spacing, an exact match wins.
        if normalized(choice) == normalized(text) and (Notation.TEXT not in found or choice == text):
            found[Notation.TEXT] = label
    if re.fullmatch(r"\d{1,2}", text, re.ASCII):
        for notation, first in ((Notation.INDEX_FROM_0, 0), (Notation.INDEX_FROM_1, 1)):
            if 0 <= int(text) - first < len(labels):
                found[notation] = labels[int(text) - first]
    return found


def several_labels(answer: str, choices: dict[str, str]) -> list[str]:
    """Returns the accepted spellings of an answer that names several choices, such as "AD", or else an empty list."""
    labels = list(re.sub(r"[\s,]", "", answer))
    is_list_of_labels = len(labels) >= 2 and all(label in choices and label.isalpha() for label in labels)
    if not is_list_of_labels or readings(answer, choices):
        return []
    return [joiner.join(labels) for joiner in ("", " ", ",", ", ")] + [f"{', '.join(labels[:-1])} and {labels[-1]}"]


def accepted_for(label: str, choices: dict[str, str]) -> list[str]:
    """Returns the answers that mean a choice: its label, and its text unless that could pass for another choice."""
    text = choices[label]
    digits = re.findall(r"\d+", text)
    others = [other for key, other in choices.items() if key != label]
    is_label = any(normalized(text) == key.lower() for key in choices)
    has_lookalike = any(_differ_in_words_only(text, other) for other in others) if digits else False
    return [label] if is_label or has_lookalike or not text else [label, text]


def _differ_in_words_only(first: str, second: str) -> bool:
    """Returns whether two choices have the same numbers, as "5 boys" and "5 girls" do, and so could match as equal."""

    def without_words(text: str) -> str:
        # Removes spaces and words, but keeps LaTeX commands.
        return re.sub(r"(?<!\\)\b[^\W\d]+|\s", "", text)

    return first != second and without_words(first) == without_words(second)
