"""Whether a final answer, once it is found, equals an accepted one."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from enum import Enum

from k3train.posttrain.environments.algebra import are_equal
from k3train.posttrain.environments.notation import normalised, without_markup
from k3train.posttrain.environments.quantities import DECIMAL, Quantity, as_fraction

LONGEST_FORMULA = 2000
_LETTER = re.compile(r"(?:(?i:option|choice) )?[(\[]?([A-Z])[)\]]?\.?|[(\[]([a-z])[)\]]")
_COMMAND = re.compile(r"\\(?:begin|end|operatorname)\{[^{}]*\}|\\[a-zA-Z]+")
_WORD = re.compile(r"(?!(?:and|sin|cos|tan|log|exp)\b)(?<![a-zA-Z])[a-zA-Z]{3,}(?![a-zA-Z\d^_(])|[^\x00-\x7f]")
# Dates, chemical formulas and names with a number, which only look like formulas.
_CODE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?([/.])\d\d?\1\d{2,4}|[A-Z][A-Za-z]*\d\w*|\d+ (?:[A-Z][a-z]{2,}|BCE?|AD|CE)")
_TIME = re.compile(r"0?(\d{1,2}:\d\d)")
_BASE = re.compile(r"(?<=\d)_\{?(\d+)")
_IDLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")
_POWER = rf"{DECIMAL}(?:[_^]\{{?-?\d+\}}?)?"
_FRACTION = rf"\\frac ?(?:\{{ ?-?{_POWER} ?\}}|\d) ?(?:\{{ ?-?{_POWER} ?\}}|\d)"
# The ways to write one number. A sum or a product is a task, and might be the question itself.
_NUMBER = re.compile(rf"\(?[-+]? ?(?:{_POWER}(?: ?/ ?{_POWER})?|\d* ?{_FRACTION})\)?%?")
_ROOT = re.compile(r"-?\\sqrt ?(?:\[\d\])?\{?\d+\}?")


class Kind(Enum):
    LETTER = "letter"  # Of a choice.
    WORDS = "words"  # As a formula, "stop" would be a product, and equal "pots".
    NUMBER = "number"
    FORMULA = "formula"


@dataclass(frozen=True)
class Answer:
    """An accepted answer."""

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
    quantity = Quantity.of(text)
    if letter_in(text):
        return Answer(text, Kind.LETTER, quantity)
    if is_words(text) and not re.fullmatch("[a-z]", text):
        return Answer(text, Kind.WORDS, quantity)
    return Answer(text, Kind.NUMBER if _NUMBER.fullmatch(quantity.latex) else Kind.FORMULA, quantity)


def letter_in(text: str) -> str | None:
    """The letter of a choice, if the text is no more than one."""
    match = _LETTER.fullmatch(without_markup(text))
    return (match[1] or match[2]).upper() if match else None


def is_words(text: str) -> bool:
    """Whether a text is words, and no number or formula."""
    bare = without_markup(text)
    if _CODE.fullmatch(bare) or not re.search(r"[\d\\^+=<>/*]|\b[a-zA-Z] ?- ?[a-zA-Z]\b", bare):
        return True
    value = _COMMAND.sub(" ", without_markup(Quantity.of(text).latex))
    return bool(_WORD.search(value)) and not re.search(r"[\\^+=<>]", bare)


def is_same(given: str, answer: Answer) -> bool:
    if len(given) > max(LONGEST_FORMULA, 2 * len(answer.text)):
        return False
    if answer.kind is Kind.LETTER and letter_in(given):
        return letter_in(given) == letter_in(answer.text)
    if answer.kind in (Kind.LETTER, Kind.WORDS):
        return normalised(without_markup(given)) == normalised(without_markup(answer.text))
    if given.strip() == answer.text:
        return True
    found = Quantity.of(given, letters_are_units=answer.kind is Kind.NUMBER)
    if answer.has_variables and len(found.unit) < 3:  # Its last variable is no unit.
        found = Quantity(found.latex + found.unit)
    if not found.has_unit_like(answer.quantity):
        return False
    if answer.kind is Kind.NUMBER:
        # Some replies give one number in two forms.
        forms = re.split(r",? or |, ", found.latex)
        return all(_is_same_number(Quantity(_right_side(form)), answer.quantity) for form in forms)
    return _is_same_formula(found.latex, answer.quantity.latex)


def _right_side(latex: str) -> str:
    """The value at the end of an equation. One like 2x = 4 is yet to be solved, and has none."""
    sides = re.split(r"(?<![<>!])=|\\approx|≈", latex)
    is_unsolved = len(sides) > 1 and re.match(r" ?-?\d+[a-z]\b", sides[-2])
    is_list = "," in re.sub(r"\(.*\)|\d,\d", "", latex)
    return latex if is_unsolved or is_list else sides[-1].strip()


def _is_same_number(found: Quantity, expected: Quantity) -> bool:
    if not (_NUMBER.fullmatch(found.latex) or _ROOT.fullmatch(found.latex)):
        return False
    if found.is_percentage == expected.is_percentage:
        return _is_same_value(found, expected)
    percentage, other = (expected, found) if expected.is_percentage else (found, expected)
    hundredths = percentage.decimal
    share = f"\\frac{{{percentage.latex[:-1]}}}{{100}}" if hundredths is None else as_fraction(hundredths / 100)
    return _is_same_value(percentage, other) or _is_same_value(Quantity(share), other)


def _is_same_value(first: Quantity, second: Quantity) -> bool:
    """Compares two numbers, without any percent signs."""
    if first.decimal is not None and second.decimal is not None:
        return first.decimal == second.decimal
    return _is_same_formula(_for_algebra(first), _for_algebra(second))


def _for_algebra(number: Quantity) -> str:
    """math-verify would take the e of 1e-5 for Euler's number."""
    if number.decimal is not None and "e" in number.latex.lower():
        return as_fraction(number.decimal)
    return number.latex.removesuffix("%")


def _is_same_formula(found: str, expected: str) -> bool:
    if time := _TIME.fullmatch(expected):  # As a formula, 4:30 would be a ratio.
        given = _TIME.fullmatch(found)
        return bool(given and given[1] == time[1])
    if not found or _IDLE_SPACE.sub("", found) == _IDLE_SPACE.sub("", expected):
        return bool(found)
    # math-verify drops a number's base, and takes R for r.
    bases = _BASE.findall(expected), _BASE.findall(found)
    if all(bases) and bases[0] != bases[1]:
        return False
    letters = set(re.findall("[a-zA-Z]", _COMMAND.sub("", expected + " " + found)))
    twins = {letter for letter in letters if letter.isupper() and letter.lower() in letters}
    return are_equal(_kept_apart(expected, twins), _kept_apart(found, twins))


def _kept_apart(latex: str, capitals: set[str]) -> str:
    """The formula for math-verify, with a subscript on each of those capital variables."""
    marked = re.sub(r"\\[a-zA-Z]+|[A-Z]", lambda m: f"{m[0]}_{{0}}" if m[0] in capitals else m[0], latex)
    return marked.replace("%", "\\%")
