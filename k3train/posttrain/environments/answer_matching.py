"""Decides whether a reply gives an accepted answer. `CHECKS` has one function for each value of ``options.check``.

`extraction` finds the final answer in the reply, and `comparison` compares it with the accepted ones.
"""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Literal

from k3train.errors import InputError
from k3train.posttrain.environments.comparison import (
    LONGEST_FORMULA,
    Answer,
    Kind,
    is_same,
    is_words,
    letter_in,
    read_answer,
)
from k3train.posttrain.environments.extraction import (
    chosen_letter,
    formulas,
    last_boxed,
    marked_answer,
    opening_value,
    stated_answer,
    stated_value,
)
from k3train.posttrain.environments.notation import normalized, without_markup
from k3train.posttrain.environments.quantities import Quantity

Check = Literal["auto", "exact", "number", "boxed", "contains", "none"]
# A choice's label in front of its text, such as "(B) " or "B. ".
_LABEL = re.compile(r"^(?:\([A-E]\)|[A-E][).:])[.:]? ?(?=\S)")
# What separates the numbers of a list, a sum or an equation. "1,200" and "3 * 10^8" stay whole.
_BETWEEN_NUMBERS = re.compile(r" or | and |=|(?<=\d) ?(?:[-+*]|\\times) ?(?!10\^)|,(?!\d{3}(?!\d))")


def check_answer(reply: str, answer: str | int | float | Sequence[str | int | float]) -> bool:
    """Returns whether a reply gives `answer`, or one of a list, as the ``answers`` environment judges by default.

    An answer may be a worked solution, whose result is marked with ``####`` or a box.
    """
    listed = [answer] if isinstance(answer, str | int | float) else answer
    if not isinstance(reply, str):
        raise InputError(f"check_answer needs a reply that is text, not {reply!r:.60}")
    if not isinstance(listed, Sequence) or not all(isinstance(one, str | int | float) for one in listed):
        raise InputError(f"check_answer needs an answer that is text, a number or a list of those, not {answer!r:.60}")
    return auto(reply, [result_of(one) for one in listed])


def result_of(answer: str | int | float) -> str:
    """Returns an accepted answer as text. Of a worked solution, it returns only the marked result."""
    text = answer if isinstance(answer, str) else json.dumps(answer)
    return marked_answer(text) or text.strip()


def is_number(text: str) -> bool:
    return read_answer(text).kind is Kind.NUMBER


def auto(response: str, answers: Sequence[str]) -> bool:
    """Checks the response's final answer, after any thinking.

    The final answer is the first of these that exists: one that is marked with a box, ``####`` or ``<answer>``; the
    whole response, if it is one formula; one that is stated, as in "the answer is 5"; the last value in the text.
    """
    response = response.rpartition("</think>")[2].strip()
    # Thinking that never ended has no answer.
    if response.startswith("<think>"):
        return False
    accepted = list(map(read_answer, answers))
    marked = marked_answer(response)
    if marked is None:
        return _unmarked_reply_matches(response, accepted)
    if _is_accepted(marked, accepted):
        return True
    # After ####, words may follow the value. A box has nothing but the answer.
    is_sentence = marked != last_boxed(response) and _is_prose(marked)
    return is_sentence and _unmarked_reply_matches(opening_value(marked) or marked, accepted)


def _is_accepted(given: str, answers: Sequence[Answer]) -> bool:
    """Returns whether a final answer is one of `answers`. One that names a choice is judged by its letter."""
    if any(is_same(given, answer) for answer in answers):
        return True
    if len(given) > LONGEST_FORMULA:
        return False
    verdict = _verdict_by_letter(given, answers)
    if verdict is not None:
        return verdict
    unlabelled, labels = _LABEL.subn("", without_markup(given))
    return bool(labels) and any(is_same(unlabelled, answer) for answer in answers)


def _verdict_by_letter(text: str, answers: Sequence[Answer]) -> bool | None:
    """Returns whether `text` names an accepted choice. None means that it names none, or no answer is a letter."""
    letters = {letter_in(answer.text) for answer in answers if answer.kind is Kind.LETTER}
    letter = chosen_letter(text) if letters else None
    return None if letter is None else letter in letters


def _unmarked_reply_matches(reply: str, answers: Sequence[Answer]) -> bool:
    """Returns whether a reply without a box, ``####`` or ``<answer>`` gives one of `answers`."""
    if not _is_prose(reply):
        return _is_accepted(reply, answers)
    words = [answer for answer in answers if answer.kind in (Kind.LETTER, Kind.WORDS)]
    values = [answer for answer in answers if answer not in words]
    if exact(reply, [answer.text for answer in answers]) or any(is_same(reply, answer) for answer in words):
        return True
    verdict = _verdict_by_letter(reply, answers)
    if verdict is not None:
        return verdict
    stated = stated_answer(reply) if words else None
    if stated and any(is_same(stated, answer) for answer in words):
        return True
    return any(is_same(_final_value(reply, answer), answer) for answer in values)


def _is_prose(text: str) -> bool:
    """Returns whether a text is more than one formula with its unit."""
    if len(text) > LONGEST_FORMULA or "\n" in text or is_words(text):
        return True
    # Blanks out the words that a formula may contain: LaTeX commands, text in braces, "and" and "or".
    formula = re.sub(r"\\(?:text|mbox|begin|end)\{[^{}]*\}|\\[a-zA-Z]+| (?:and|or) ", ",", Quantity.of(text).latex)
    # Signs of prose: a word with more text after it, a quote, a question mark, an arrow, or non-ASCII text.
    return bool(re.search(r'[a-zA-Z]{2}\W*[\s:]\S|["?]|->|=>|[^\x00-\x7f]', formula))


def _final_value(prose: str, answer: Answer) -> str:
    """Returns the value that some prose states as its answer, or else the last value in it."""
    found = formulas(prose, symbolic=answer.has_variables, lists=answer.is_list)
    return stated_value(prose, lists=answer.is_list) or (found[-1] if found else "")


def exact(response: str, answers: Sequence[str]) -> bool:
    """Checks that the whole response is an answer, apart from case, spacing and the punctuation around it."""
    return normalized(response) in map(normalized, answers)


def number(response: str, answers: Sequence[str]) -> bool:
    """Checks the marked number, or else the last. A number inside a power or a root does not count alone."""
    marked = marked_answer(response)
    found = formulas(response if marked is None else marked)
    if not found:
        return False
    given = _BETWEEN_NUMBERS.split(found[-1])[-1] if marked is None else found[0]
    return any(is_same(given, read_answer(answer)) for answer in answers)


def boxed(response: str, answers: Sequence[str]) -> bool:
    """Checks the content of the last box."""
    found = last_boxed(response)
    return bool(found and _is_accepted(found, list(map(read_answer, answers))))


def contains(response: str, answers: Sequence[str]) -> bool:
    """Checks that the response has an answer as whole words: 12 is neither in 120 nor in 12.5."""
    text = normalized(response)
    return any(re.search(_whole_word_pattern(normalized(answer)), text) for answer in answers)


def _whole_word_pattern(answer: str) -> str:
    """Returns a regex that finds `answer` between word boundaries. Scripts without spaces need no boundary."""

    def is_word_character(letter: str) -> bool:
        return letter.isalnum() and unicodedata.east_asian_width(letter) != "W"

    # The class is digits and Latin, Greek and Cyrillic letters. `\w` would also match Chinese.
    before = r"(?<![\da-zà-ӿ])" if is_word_character(answer[0]) else ""
    after = r"(?![\da-zà-ӿ])" if is_word_character(answer[-1]) else ""
    # A number must not continue across a decimal point or a comma.
    if answer[0].isdigit():
        before += r"(?<!\d[.,])"
    if answer[-1].isdigit():
        after += r"(?![.,]\d)"
    return before + re.escape(answer) + after


CHECKS: dict[str, Callable[[str, Sequence[str]], bool]] = {
    "auto": auto,
    "exact": exact,
    "number": number,
    "boxed": boxed,
    "contains": contains,
    "none": lambda response, answers: False,
}
