"""Compares a final answer, once it has been found in a reply, with an accepted answer."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from enum import Enum

from k3train.posttrain.environments.algebra import are_equal
from k3train.posttrain.environments.notation import normalized, without_markup
from k3train.posttrain.environments.quantities import DECIMAL, Quantity, as_fraction

LONGEST_FORMULA = 2000  # In characters. A longer text is treated as prose.
# The letter of a choice: "B", "(b)", "Option B".
_LETTER = re.compile(r"(?:(?i:option|choice) )?[(\[]?([A-Z])[)\]]?\.?|[(\[]([a-z])[)\]]")
# A LaTeX command, whose letters are no variables.
_COMMAND = re.compile(r"\\(?:begin|end|operatorname)\{[^{}]*\}|\\[a-zA-Z]+")
# An ordinary word, as opposed to a variable or the name of a function.
_WORD = re.compile(r"(?!(?:and|sin|cos|tan|log|exp)\b)(?<![a-zA-Z])[a-zA-Z]{3,}(?![a-zA-Z\d^_(])|[^\x00-\x7f]")
# Dates, chemical formulas and names with a number, which only look like formulas.
_CODE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?([/.])\d\d?\1\d{2,4}|[A-Z][A-Za-z]*\d\w*|\d+ (?:[A-Z][a-z]{2,}|BCE?|AD|CE)")
# A time of day. Group 1 leaves out a leading zero.
_TIME = re.compile(r"0?(\d{1,2}:\d\d)")
# The base of a number, as in 101_2.
_BASE = re.compile(r"(?<=\d)_\{?(\d+)")
# A space that means nothing: any but one between two digits.
_INSIGNIFICANT_SPACE = re.compile(r"(?<!\d) | (?!\d)")
# A decimal with an optional exponent or base, as in 2^{10} or 101_2, and then a \frac of two of those.
_POWER = rf"{DECIMAL}(?:[_^]\{{?-?\d+\}}?)?"
_FRACTION = rf"\\frac ?(?:\{{ ?-?{_POWER} ?\}}|\d) ?(?:\{{ ?-?{_POWER} ?\}}|\d)"
# The ways to write one number. A sum or a product is left out, since it might only repeat the question.
_NUMBER = re.compile(rf"\(?[-+]? ?(?:{_POWER}(?: ?/ ?{_POWER})?|\d* ?{_FRACTION})\)?%?")
# A root of an integer, as in \sqrt{2} or \sqrt[3]{8}.
_ROOT = re.compile(r"-?\\sqrt ?(?:\[\d\])?\{?\d+\}?")


class Kind(Enum):
    """The kind of an accepted answer, which decides how it is compared."""

    LETTER = "letter"  # The label of a choice.
    WORDS = "words"  # Compared as text. As a formula, "stop" would be a product, and equal "pots".
    NUMBER = "number"
    FORMULA = "formula"


@dataclass(frozen=True)
class Answer:
    """An accepted answer, parsed."""

    text: str
    kind: Kind
    quantity: Quantity

    @property
    def has_variables(self) -> bool:
        return self.kind is Kind.FORMULA and bool(re.search("[a-zA-Z]", _COMMAND.sub("", self.quantity.latex)))

    @property
    def is_list(self) -> bool:
        return self.kind is Kind.FORMULA and bool(re.search(r",|\band\b|\bor\b|\\pm", self.quantity.latex))


@functools.lru_cache(maxsize=4096)
def read_answer(text: str) -> Answer:
    """Parses an accepted answer, and classifies it."""
    quantity = Quantity.of(text)
    if letter_in(text):
        return Answer(text, Kind.LETTER, quantity)
    if is_words(text) and not re.fullmatch("[a-z]", text):
        return Answer(text, Kind.WORDS, quantity)
    return Answer(text, Kind.NUMBER if _NUMBER.fullmatch(quantity.latex) else Kind.FORMULA, quantity)


def letter_in(text: str) -> str | None:
    """Returns the letter of a choice as a capital, if the text is nothing but one."""
    match = _LETTER.fullmatch(without_markup(text))
    return (match[1] or match[2]).upper() if match else None


def is_words(text: str) -> bool:
    """Returns whether a text is words, as opposed to a number or a formula."""
    bare = without_markup(text)
    # Mathematics needs a digit, a backslash, an operator, or a difference of two variables such as "a - b".
    if _CODE.fullmatch(bare) or not re.search(r"[\d\\^+=<>/*]|\b[a-zA-Z] ?- ?[a-zA-Z]\b", bare):
        return True
    # Otherwise it is words if an ordinary word is left without the unit, and it has no sign of algebra.
    value = _COMMAND.sub(" ", without_markup(Quantity.of(text).latex))
    return bool(_WORD.search(value)) and not re.search(r"[\\^+=<>]", bare)


def is_same(given: str, answer: Answer) -> bool:
    """Returns whether the final answer `given` equals an accepted one, by the rules for that one's kind."""
    if len(given) > max(LONGEST_FORMULA, 2 * len(answer.text)):
        return False
    if answer.kind is Kind.LETTER and letter_in(given):
        return letter_in(given) == letter_in(answer.text)
    if answer.kind in (Kind.LETTER, Kind.WORDS):
        return normalized(without_markup(given)) == normalized(without_markup(answer.text))
    if given.strip() == answer.text:
        return True
    found = Quantity.of(given, letters_are_units=answer.kind is Kind.NUMBER)
    if answer.has_variables and len(found.unit) < 3:  # A short "unit" is really the last variables.
        found = Quantity(found.latex + found.unit)
    if not found.has_unit_like(answer.quantity):
        return False
    if answer.kind is Kind.NUMBER:
        # Some replies give one number in two forms, as in "1/2 or 0.5". Each form must be right.
        forms = re.split(r",? or |, ", found.latex)
        return all(_is_same_number(Quantity(_right_side(form)), answer.quantity) for form in forms)
    return _is_same_formula(found.latex, answer.quantity.latex)


def _right_side(latex: str) -> str:
    """Returns the value at the end of an equation. An unsolved one, like 2x = 4, or a list is returned whole."""
    sides = re.split(r"(?<![<>!])=|\\approx|≈", latex)
    is_unsolved = len(sides) > 1 and re.match(r" ?-?\d+[a-z]\b", sides[-2])
    # A comma inside parentheses or between two digits does not make a list.
    is_list = "," in re.sub(r"\(.*\)|\d,\d", "", latex)
    return latex if is_unsolved or is_list else sides[-1].strip()


def _is_same_number(found: Quantity, expected: Quantity) -> bool:
    """Compares two numbers. If only one is a percentage, both readings count: 50% equals 50 and 0.5."""
    if not (_NUMBER.fullmatch(found.latex) or _ROOT.fullmatch(found.latex)):
        return False
    if found.is_percentage == expected.is_percentage:
        return _is_same_value(found, expected)
    percentage, other = (expected, found) if expected.is_percentage else (found, expected)
    hundredths = percentage.decimal
    share = f"\\frac{{{percentage.latex[:-1]}}}{{100}}" if hundredths is None else as_fraction(hundredths / 100)
    return _is_same_value(percentage, other) or _is_same_value(Quantity(share), other)


def _is_same_value(first: Quantity, second: Quantity) -> bool:
    """Compares two numbers, ignoring percent signs."""
    if first.decimal is not None and second.decimal is not None:
        return first.decimal == second.decimal
    return _is_same_formula(_for_algebra(first), _for_algebra(second))


def _for_algebra(number: Quantity) -> str:
    """Returns a number as LaTeX for math-verify, which would take the e of 1e-5 for Euler's number."""
    if number.decimal is not None and "e" in number.latex.lower():
        return as_fraction(number.decimal)
    return number.latex.removesuffix("%")


def _is_same_formula(found: str, expected: str) -> bool:
    """Compares two formulas as text where that decides, and otherwise with math-verify."""
    if time := _TIME.fullmatch(expected):  # As a formula, 4:30 would be a ratio.
        given = _TIME.fullmatch(found)
        return bool(given and given[1] == time[1])
    if not found or _INSIGNIFICANT_SPACE.sub("", found) == _INSIGNIFICANT_SPACE.sub("", expected):
        return bool(found)
    # math-verify drops a number's base, and takes R for r.
    expected_bases = _BASE.findall(expected)
    found_bases = _BASE.findall(found)
    if expected_bases and found_bases and expected_bases != found_bases:
        return False
    letters = set(re.findall("[a-zA-Z]", _COMMAND.sub("", expected + " " + found)))
    in_both_cases = {letter for letter in letters if letter.isupper() and letter.lower() in letters}
    return are_equal(_subscript_capitals(expected, in_both_cases), _subscript_capitals(found, in_both_cases))


def _subscript_capitals(latex: str, capitals: set[str]) -> str:
    """Puts a subscript on each of the variables `capitals`, so that math-verify tells R from r."""
    marked = re.sub(r"\\[a-zA-Z]+|[A-Z]", lambda m: f"{m[0]}_{{0}}" if m[0] in capitals else m[0], latex)
    return marked.replace("%", "\\%")
