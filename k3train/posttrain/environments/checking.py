"""Whether a response gives an accepted answer. All is comparison of text, in time linear in its length."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Literal

Check = Literal["auto", "exact", "number", "boxed", "contains", "none"]
# A minus that follows a word or a number is a hyphen.
_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})++(?!\d)(?:\.\d++)?|\d++(?:\.\d++)?|(?<![\w.])\.\d++)"
    r"(?:[eE][-+]?\d{1,3}(?!\d)|/\d++)?",
    re.ASCII,
)
_FRACTION = re.compile(r"\\[dt]?frac(?:\{(-?\d++)\}|(\d))(?:\{(\d++)\}|(\d))")
_LATEX_NOISE = re.compile(r"\\(?:left|right|displaystyle)(?![a-zA-Z])|\\[,;:! ]|\^\{?\\circ\}?|\\?[$%]|°")
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*+)\}")
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_BRACE = re.compile(r"\\.|[{}]")
_DIGITS = 200  # Longer numbers are compared as text.


def normalised(text: str) -> str:
    """Without differences of case, width and spacing, and without the quotes, emphasis and full stop around it."""
    words = " ".join(unicodedata.normalize("NFKC", text).replace("−", "-").replace("’", "'").casefold().split())
    return words.lstrip("*`\"'“ ").rstrip("*`\"'”.。 ") or words


def _digits(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("{,}", ",").replace("\\!", "")
    return _FRACTION.sub(lambda match: f"{match[1] or match[2]}/{match[3] or match[4]}", text.replace("\\$", "$"))


def _value(number: str) -> Fraction | str:
    number = number.replace(",", "").replace("$", "")
    above, _, below = number.partition("/")
    return number if len(number) > _DIGITS or not int(below or 1) else Fraction(above) / int(below or 1)


def number_of(text: str) -> Fraction | str | None:
    """If all of it is one number."""
    bare = _LATEX_NOISE.sub("", _digits(text)).strip().removesuffix(".").removeprefix("+")
    return _value(bare) if _NUMBER.fullmatch(bare) else None


def last_boxed(text: str) -> str | None:
    if not (boxes := list(_BOX.finditer(text))):
        return None
    depth = 1
    for brace in _BRACE.finditer(text, boxes[-1].end()):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return text[boxes[-1].end() : brace.start()]
    return None


def _formula(text: str) -> Fraction | str:
    text = _LATEX_NOISE.sub("", _LATEX_TEXT.sub(r"\1", text)).replace("dfrac", "frac").replace("tfrac", "frac")
    return value if (value := number_of(text)) is not None else normalised(text).replace(" ", "")


def exact(response: str, answers: Sequence[str]) -> bool:
    return normalised(response) in map(normalised, answers)


def number(response: str, answers: Sequence[str]) -> bool:
    found = _NUMBER.findall(_digits(response))
    return bool(found) and _value(found[-1]) in map(number_of, answers)


def boxed(response: str, answers: Sequence[str]) -> bool:
    return (found := last_boxed(response)) is not None and _formula(found) in map(_formula, answers)


def contains(response: str, answers: Sequence[str]) -> bool:
    """As whole words, where the script has spaces: 12 is neither in 120 nor in 12.5."""
    text = normalised(response)
    return any(re.search(_whole(normalised(answer)), text) for answer in answers)


def _whole(answer: str) -> str:
    def joins(letter: str) -> bool:
        return letter.isalnum() and unicodedata.east_asian_width(letter) != "W"

    before = r"(?<![\da-zà-ӿ])" * joins(answer[0]) + r"(?<!\d[.,])" * answer[0].isdigit()
    after = r"(?![\da-zà-ӿ])" * joins(answer[-1]) + r"(?![.,]\d)" * answer[-1].isdigit()
    return before + re.escape(answer) + after


def auto(response: str, answers: Sequence[str]) -> bool:
    if last_boxed(response) is not None:
        return boxed(response, answers)
    return exact(response, answers) or number(response, answers)


CHECKS: dict[str, Callable[[str, Sequence[str]], bool]] = {
    **{check.__name__: check for check in (auto, exact, number, boxed, contains)},
    "none": lambda response, answers: False,
}
