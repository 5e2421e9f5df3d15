"""Whether a reply gives an accepted answer: `extraction` finds what it gives, and math-verify compares formulas."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Literal

from k3train.errors import InputError
from k3train.posttrain.environments.algebra import are_equal
from k3train.posttrain.environments.extraction import formulas, last_boxed, marked_answer, stated_answer
from k3train.posttrain.environments.notation import Value, normalised, without_markup

Check = Literal["auto", "exact", "number", "boxed", "contains", "none"]
_LONGEST_FORMULA = 2000
_LETTER = re.compile(r"(?:(?i:option|choice) )?[(\[]?([A-Z])[)\]]?\.?|[(\[]([a-z])[)\]]")
_LABEL = re.compile(r"(?:(?i:option|choice) )?(?:\(([A-Z])\)|([A-Z])[).:])[.:]? ?(?=\S)")
_OTHER_LABEL = re.compile(r"(?<![\w\\])\(?[A-Z]\)|\b(?:or|and) [A-Z]\b|\n[A-Z]\.")
_COMMAND = re.compile(r"\\(?:begin|end|operatorname)\{[^{}]*\}|\\[a-zA-Z]+")
_WORD = re.compile(r"(?!(?:and|or|sin|cos|tan|log|exp)\b)(?<![a-zA-Z])[a-zA-Z]{3,}(?![a-zA-Z\d^_(])|[^\x00-\x7f]")
_IDLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")
_BASE = re.compile(r"(?<=\d)_\{?(\d+)")
_TIME = re.compile(r"0?(\d{1,2}:\d\d)")
_NUMBER = re.compile(r"[-+]?(?:\d*\\frac(?:\{-?\d+\}|\d)(?:\{\d+\}|\d)|[\d,.]+/\d+)%?")
_BETWEEN_NUMBERS = re.compile(r", | or | and |=|(?<=\d)-|,(?!\d{3}(?!\d))")


def check_answer(reply: str, answer: str | int | float | Sequence[str | int | float]) -> bool:
    """Whether a reply gives that answer, or one of a list, as the ``answers`` environment judges by default.

    An answer may be a worked solution, whose result is marked with ``####`` or a box.
    """
    listed = [answer] if isinstance(answer, str | int | float) else answer
    if not isinstance(reply, str):
        raise InputError(f"check_answer needs a reply that is text, not {reply!r:.60}")
    if not isinstance(listed, Sequence) or not all(isinstance(one, str | int | float) for one in listed):
        raise InputError(f"check_answer needs an answer that is text, a number or a list of those, not {answer!r:.60}")
    return auto(reply, [result_of(one) for one in listed])


def result_of(answer: str | int | float) -> str:
    """An accepted answer as text: of a worked solution, what is marked as its result."""
    text = answer if isinstance(answer, str) else json.dumps(answer)
    return marked_answer(text) or text.strip()


def is_number(text: str) -> bool:
    value = Value.of(text)
    return value.decimal is not None or bool(_NUMBER.fullmatch(value.latex))


def _is_words(text: str) -> bool:
    """Whether an answer is to be compared as text. As a formula, "stop" would be a product, and equal "pots"."""
    bare = without_markup(text)
    if not re.search(r"[\d\\^+=<>/*]|\b[a-z] ?- ?[a-z]\b", bare):
        return True
    value = _COMMAND.sub(" ", without_markup(Value.of(text).latex))
    return bool(_WORD.search(value)) and not re.search(r"[\\^+=<>]", bare)


def _letter(text: str) -> str | None:
    """The letter of a choice, if the text is no more than one."""
    match = _LETTER.fullmatch(without_markup(text))
    return (match[1] or match[2]).upper() if match else None


def _names_choice(text: str) -> bool:
    """Whether a text is the letter of a choice, or begins with one."""
    return len(text) <= _LONGEST_FORMULA and bool(_letter(text) or _LABEL.match(without_markup(text)))


def _has_variables(value: Value) -> bool:
    return value.decimal is None and bool(re.search("[a-zA-Z]", _COMMAND.sub("", value.latex)))


def _is_same(given: str, answer: str) -> bool:
    """Whether a final answer, as it was found in a reply, is the accepted one."""
    if len(given) > max(_LONGEST_FORMULA, 2 * len(answer)):
        return False
    if normalised(without_markup(given)) == normalised(without_markup(answer)):
        return True
    if _is_words(answer):
        return False
    expected = Value.of(answer)
    found = Value.of(given, has_variables=_has_variables(expected))
    if expected.unit and found.unit and expected.unit != found.unit:
        return False
    if _is_same_value(found, expected):
        return True
    # The m of "2 m" may be a variable after all.
    return expected.unit in ("m", "g") and given.replace(" ", "") == answer.replace(" ", "")


def _is_same_value(found: Value, expected: Value) -> bool:
    if expected.decimal is not None and found.decimal is not None:
        if expected.is_percentage == found.is_percentage:
            return expected.decimal == found.decimal
        percentage, other = (expected, found) if expected.is_percentage else (found, expected)
        assert other.decimal is not None
        return percentage.decimal in (other.decimal, other.decimal * 100)
    bases = [_BASE.findall(value.latex) for value in (expected, found)]
    if all(bases) and bases[0] != bases[1]:  # math-verify drops a number's base.
        return False
    if time := _TIME.fullmatch(expected.latex):  # As a formula, 4:30 would be a ratio.
        given = _TIME.fullmatch(found.latex)
        return bool(given and given[1] == time[1])
    if _IDLE_SPACE.sub("", found.latex) == _IDLE_SPACE.sub("", expected.latex):
        return bool(found.latex)
    return bool(found.latex) and are_equal(*(value.latex.replace("%", "\\%") for value in (expected, found)))


def _is_accepted(given: str, answers: Sequence[str]) -> bool:
    """Whether a final answer is one of `answers`. One that names a choice stands or falls with its letter."""
    if len(given) > _LONGEST_FORMULA:
        return any(_is_same(given, answer) for answer in answers)
    letters = set(filter(None, map(_letter, answers)))
    bare = without_markup(given)
    label = _LABEL.match(bare)
    if letters and (letter := _letter(given)):
        return letter in letters
    if any(_is_same(given, answer) for answer in answers):
        return True
    if label and letters:
        return (label[1] or label[2]) in letters and not _OTHER_LABEL.search(bare, label.end())
    return bool(label) and any(_is_same(bare[label.end() :], answer) for answer in answers if label)


def _is_prose(text: str) -> bool:
    return (
        len(text) > _LONGEST_FORMULA
        or "\n" in text
        or _is_words(text)
        or bool(re.search(r"[a-zA-Z]{2}\s+\S", _bare(text)))
    )


def _bare(text: str) -> str:
    """A formula without its unit, its commands, what they hold as text, and the words that join a list."""
    return re.sub(
        r" (?:and|or) ", ",", _COMMAND.sub(" ", re.sub(r"\\(?:text|mbox)\{[^{}]*\}", "", Value.of(text).latex))
    )


def _gives(reply: str, answers: Sequence[str]) -> bool:
    """Judges a reply, or the text after a mark, which may be a sentence."""
    reply = reply.strip()
    if not _is_prose(reply):
        return _is_accepted(reply, answers)
    if any(map(_letter, answers)) and _names_choice(reply):
        return _is_accepted(reply, answers)
    words = [answer for answer in answers if _is_words(answer)]
    values = [answer for answer in answers if answer not in words]
    if any(_is_same(reply, answer) for answer in words) or exact(reply, answers):
        return True
    if words and (stated := stated_answer(reply, as_value=False)):
        if _is_accepted(stated, words):
            return True
        if any(map(_letter, words)) and _names_choice(stated):
            return False
    symbolic = any(_has_variables(Value.of(answer)) for answer in values)
    final = stated_answer(reply, as_value=True) or next(reversed(formulas(reply, symbolic=symbolic)), None)
    return final is not None and _is_accepted(final, values)


def auto(response: str, answers: Sequence[str]) -> bool:
    """Takes a marked answer; else a stated one; else the whole response if it is a formula; else its last formula."""
    response = response.rpartition("</think>")[2]
    marked = marked_answer(response)
    if marked is None:
        return _gives(response, answers)
    is_boxed = marked == last_boxed(response)
    return _is_accepted(marked, answers) or (not is_boxed and _gives(_first_statement(marked), answers))


def _first_statement(line: str) -> str:
    """What a line after ``####`` begins with, if that is a value with words after it."""
    found = formulas(line)
    return found[0] if found and re.match(r"\W*\d", line) and _is_prose(line) else line


def exact(response: str, answers: Sequence[str]) -> bool:
    return normalised(response) in map(normalised, answers)


def number(response: str, answers: Sequence[str]) -> bool:
    """Takes the marked number, or else the last. A number inside a power or a root does not count alone."""
    marked = marked_answer(response)
    found = formulas(response if marked is None else marked)
    if not found:
        return False
    last = _BETWEEN_NUMBERS.split(found[-1])[-1] if marked is None else found[0]
    return any(_is_same(last, answer) for answer in answers)


def boxed(response: str, answers: Sequence[str]) -> bool:
    found = last_boxed(response)
    return bool(found and _is_accepted(found, answers))


def contains(response: str, answers: Sequence[str]) -> bool:
    """Looks for whole words, where the script has spaces: 12 is neither in 120 nor in 12.5."""
    text = normalised(response)
    return any(re.search(_whole(normalised(answer)), text) for answer in answers)


def _whole(answer: str) -> str:
    def joins(letter: str) -> bool:
        return letter.isalnum() and unicodedata.east_asian_width(letter) != "W"

    before = r"(?<![\da-zà-ӿ])" * joins(answer[0]) + r"(?<!\d[.,])" * answer[0].isdigit()
    after = r"(?![\da-zà-ӿ])" * joins(answer[-1]) + r"(?![.,]\d)" * answer[-1].isdigit()
    return before + re.escape(answer) + after


CHECKS: dict[str, Callable[[str, Sequence[str]], bool]] = {
    **{check.__name__: check for check in (auto, exact, number, boxed, contains)},
    "none": lambda response, answers: False,
}
