"""Builds a question's text from a record, with its context and its choices, for SFT and for RL alike."""

from __future__ import annotations

import re
import string
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from k3train.data.prepare.parsing.dialects import CHOICE_FIELDS, CONTEXT_FIELDS, INPUT_FIELDS, PROMPT_FIELDS
from k3train.data.prepare.parsing.tracking import TrackedObject, as_text, folded, is_empty
from k3train.data.prepare.records import BrokenRecord, as_list, excerpt, parse_if_text

_SHORT_CHARACTERS = 30
_LETTERS = string.ascii_uppercase
# A Python string literal, in single or double quotes.
_QUOTED = r"'(?:[^'\\]|\\.)*+'" + r'|"(?:[^"\\]|\\.)*+"'
# The letter with which a choice may begin, as in "A.", "b)" or "(C)".
_LABEL = re.compile(r"\s*\(?([A-Za-z])\s*[).:]\s*")


@dataclass(frozen=True)
class Question:
    """The whole text of a question, and its choices if it is multiple choice."""

    text: str
    choices: dict[str, str]  # By their labels. Empty for an open question.
    has_numbers: bool  # Whether the record gives its choices as numbers, and not as text.


def build_question(question: str, record: TrackedObject, answer_field: str | None = None) -> Question:
    """Returns `question` with the record's context before it, and its input and choices after it.

    What the question already contains is not added again. `answer_field` is never added, even if it has the name of a
    context field.
    """
    answer = folded(answer_field or "")
    before = _texts(record, [name for name in CONTEXT_FIELDS if folded(name) != answer], question)
    after = _texts(record, [name for name in INPUT_FIELDS if folded(name) != answer], question)
    for name in PROMPT_FIELDS:
        other = record.peek(name)
        if isinstance(other, str) and other.strip() in question:
            record.mark_read(name)
    choices = _choices(record)
    if isinstance(choices, str):
        if choices not in question:
            after.append(choices)
        choices = {}
    elif not all(_is_listed(label, text, question) for label, text in choices.items()):
        after.append("\n".join(f"{label}. {text}" for label, text in choices.items()))
    listed = record.peek(record.first_filled(*CHOICE_FIELDS) or "A")
    has_numbers = any(type(choice) in (int, float) for choice in as_list(listed))
    return Question("\n\n".join([*before, question, *after]), choices, has_numbers)


def _texts(record: TrackedObject, names: list[str], question: str) -> list[str]:
    """Returns the texts in those fields that the question does not contain. A field that is not text stays unread."""
    texts = []
    for name in filter(record.key, names):
        value = as_text(record.peek(name))
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = "\n\n".join(value)
        if isinstance(value, int | float) and not isinstance(value, bool):
            value = str(value)
        if isinstance(value, str):
            record.mark_read(name)
            if len(value) < _SHORT_CHARACTERS and value != question:
                # A short text may occur in the question by chance. Only a context at its very start counts.
                is_contained = name not in INPUT_FIELDS and question.startswith(value)
            else:
                is_contained = value.strip() in question
            if value.strip() and not is_contained:
                texts.append(value)
    return texts


def _is_listed(label: str, text: str, question: str) -> bool:
    """Returns whether the question already spells out this choice with its label."""
    return bool(re.search(rf"{re.escape(label)}\s*[).:]\s*{re.escape(text)}", question))


def _choices(record: TrackedObject) -> dict[str, str] | str:
    """Returns the choices by their labels, or the one text that lists them. A field of another shape stays unread."""
    name = record.first_filled(*CHOICE_FIELDS)
    if name is None:
        return _in_columns(record)
    given = record.peek(name)
    if isinstance(given, str) and given.startswith(("[", "{")):
        with suppress(BrokenRecord):
            given = parse_if_text(_with_commas(given), name)
    choices = given if isinstance(given, str) else _by_label(given)
    if choices:
        record.mark_read(name)
    return choices


def _with_commas(listing: str) -> str:
    """Adds the commas to a list of strings as NumPy prints it, which Python would read as a single string."""
    if re.fullmatch(rf"\[(?:\s*(?:{_QUOTED}))+\s*\]", listing):
        return f"[{', '.join(re.findall(_QUOTED, listing))}]"
    return listing


def _in_columns(record: TrackedObject) -> dict[str, str]:
    """Returns the choices in the fields A, B and so on. Lower-case letters are more likely a problem's variables."""
    letters = [letter for letter in _LETTERS[:10] if not is_empty(record.values.get(letter))]
    return {letter: _choice_text(record.get(letter)) for letter in letters} if letters[:2] == ["A", "B"] else {}


def _by_label(given: Any) -> dict[str, str]:
    """Returns choices by label from a list or an object in one of the usual shapes, and none from anything else."""
    if isinstance(given, dict):
        texts = given.get("text")
        labels = given.get("label")
        if isinstance(texts, list) and isinstance(labels, list) and len(texts) == len(labels):
            return {str(label): _choice_text(text) for label, text in zip(labels, texts, strict=True)}
        if all(len(label) == 1 for label in given):
            return {label: _choice_text(text) for label, text in given.items() if text is not None}
        return {}
    if not isinstance(given, list):
        return {}
    if all(isinstance(item, dict) and "label" in item and "text" in item for item in given):
        return {str(item["label"]): _choice_text(item["text"]) for item in given}
    if any(isinstance(item, dict | list) for item in given):
        return {}
    if len(given) > len(_LETTERS):
        raise BrokenRecord(f"it has {len(given)} choices, and there are letters for {len(_LETTERS)}")
    choices = dict(zip(_LETTERS, map(_choice_text, given), strict=False))
    # If every choice already begins with its own letter, that is removed, so that it is not shown twice.
    labelled = {letter: _LABEL.match(text) for letter, text in choices.items()}
    if all(match and match[1].upper() == letter for letter, match in labelled.items()):
        return {letter: _LABEL.sub("", text, count=1) for letter, text in choices.items()}
    return choices


def _choice_text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise BrokenRecord(f"a choice must be text or a number, not {excerpt(value)}")
    return str(value).strip()
