"""Brings the ways in which people write a value into one: LaTeX, with its unit apart."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

SCALE_WORDS = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# Each line is one unit. Two values with different ones are different.
_UNITS = (
    *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre", "km kilometer kilometre"),
    *("inch inches", "ft foot feet", "yd yard", "mi mile"),
    *("mg milligram", "g gram", "kg kilogram", "lb pound", "oz ounce", "ml milliliter millilitre", "liter litre"),
    *("sec second", "min minute", "hr hour", "day", "week", "month", "year", "dollar usd", "cent", "am", "pm"),
)
UNIT_NAMES = {form: line.split()[0] for line in _UNITS for name in line.split() for form in (f"{name}s", name)}

_SUPERSCRIPTS = re.compile("[⁰¹²³⁴-⁹⁺⁻ⁿ]+")
_SUBSCRIPTS = re.compile("[₀-₉]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_SIGNS = str.maketrans(
    {
        **dict.fromkeys("−–", "-"),
        **dict.fromkeys("×·⋅", r"\times "),
        "÷": "/",
        "⁄": "/",
        "π": r"\pi ",
        "∞": r"\infty ",
        "±": r"\pm ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "∪": r"\cup ",
        "∩": r"\cap ",
        "∅": r"\emptyset ",
        "°": r"^\circ ",
        "√": "sqrt",
        **dict.fromkeys("€£¥₹", "$"),
    }
)
_SPELLINGS = (
    (re.compile(r"(?<![\\a-zA-Z])sqrt ?(?:\(([^()]*+)\)|\{([^{}]*+)\}|(\d++(?:\.\d+)?|[a-z]\b))"), r"\\sqrt{\1\2\3}"),
    (re.compile(r"(?<![\\a-zA-Z])pi(?![a-zA-Z])"), r"\\pi "),
    (re.compile(r"(?<=[\da-z)])\*\*(?=[\d(])"), "^"),
    (re.compile(r"\*\*|`"), ""),
    (re.compile(r"(?i)\b([ap])\.m\b\.?"), r"\1m"),
    (re.compile(r"\^(?:\(([^()]*+)\)|(-\d++|\d{2,}+))"), r"^{\1\2}"),
    (re.compile(r"\\[dtc]frac"), r"\\frac"),
    (re.compile(r"(?<=\d),\\! ?(?=\d{3})"), ","),
    (re.compile(r"\\(?:left|right|displaystyle)(?![a-zA-Z])|\\!"), ""),
    (re.compile(r"(?<=\d)(?:\{,\}|\\,)(?=\d{3}(?!\d))"), ","),
    (re.compile(r"(?<![\d.,])\d{1,3}(?: \d{3}){1,9}(?![\d/])"), lambda match: match[0].replace(" ", ",")),
    (re.compile(r"(?<![\d./^_])(\d++) (\d++)/(\d++)"), r"\1\\frac{\2}{\3}"),
    (re.compile(r"(?<!\\)\\[,;: ]|\\q?quad|~"), " "),
)
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox) ?\{([^{}]*+)\}")
_DELIMITERS = re.compile(r"\\?\$|\\[()]|(?<!\\)\\[\[\]]")
_DEGREES = re.compile(r"\^ ?\{? ?\\circ ?\}? ?(?:[CF]\b|\\(?:text|mathrm)\{ ?[CF]\})?")
_DECIMAL = r"[-+]?(?:\d{1,3}(?:,\d{3})++(?:\.\d*+)?|\d++(?:\.\d*+)?|\.\d++)(?:[eE][-+]?\d{1,3})?"
_SCALED = re.compile(rf"({_DECIMAL}) ?({'|'.join(SCALE_WORDS)})\b", re.IGNORECASE)
_POWER = r"(?:\^\{?-?\d\}?)?"
_WORD = rf"(?:[^\W\d_]++\.?{_POWER})"
# A unit follows a value in a command for text, after a space, or at once if it is a known one.
_UNIT = re.compile(
    rf"(?:(?<=[\d}})%])|(?<=\\pi)|(?<=\\pi ))"
    rf"(?: ?(?:\\(?:text|textrm|mathrm|mbox) ?\{{[^{{}}\d]*+\}}{_POWER}[ /]*+)++"
    rf"| \(?{_WORD}(?:[ /-]{_WORD})*+\)?"
    rf"|(?:{'|'.join(name for name in UNIT_NAMES if len(name) > 1)}|st|nd|rd|th|[^\x00-\x7f]++){_POWER})$"
)
_MOST_DIGITS = 1000


def as_latex(text: str) -> str:
    """The text with its mathematics in LaTeX, however it was typed, and without Markdown's emphasis."""
    text = _SUPERSCRIPTS.sub(lambda match: f"^{{{unicodedata.normalize('NFKC', match[0])}}}", text)
    text = _SUBSCRIPTS.sub(lambda match: f"_{{{unicodedata.normalize('NFKC', match[0])}}}", text)
    text = _VULGAR_FRACTION.sub(_as_frac, text)
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS)
    for spelling, replacement in _SPELLINGS:
        text = spelling.sub(replacement, text)
    return text


def _as_frac(match: re.Match[str]) -> str:
    above, _, below = unicodedata.normalize("NFKC", match[0]).partition("⁄")
    return f"\\frac{{{above}}}{{{below}}}"


def normalised(text: str) -> str:
    """The text without differences of case, width and spacing, or the quotes, emphasis and full stop around it."""
    # Folding would make 4² into 42.
    kept = re.split("([⁰¹²³⁴-⁹₀-₉¼-¾⅐-⅞]+)", text)
    kept[::2] = [unicodedata.normalize("NFKC", piece) for piece in kept[::2]]
    words = " ".join("".join(kept).replace("−", "-").replace("’", "'").casefold().split())
    return words.lstrip("*`\"'“ ").rstrip("*`\"'”.。 ") or words


def without_markup(text: str) -> str:
    """The text without LaTeX's delimiters and its commands for text."""
    return " ".join(_TEXT_COMMAND.sub(r"\1", _DELIMITERS.sub("", as_latex(text))).split())


@dataclass(frozen=True)
class Value:
    """A formula in LaTeX, with its unit apart."""

    latex: str
    unit: str | None  # A key of `_UNITS`, if it is a known one.

    @classmethod
    def of(cls, text: str, *, has_variables: bool = False) -> Value:
        """Reads an answer. Among variables, a short word at the end is more of them, and no unit."""
        latex = " ".join(_DEGREES.sub("", _DELIMITERS.sub("", as_latex(text))).split()).rstrip(".。 ")
        if wrapped := _TEXT_COMMAND.fullmatch(latex):
            latex = wrapped[1].strip()
        latex = re.sub(rf"\\text\{{ ?({'|'.join(SCALE_WORDS)}|percent)\b ?", r" \1\\text{", latex)
        latex = _SCALED.sub(_scaled, latex.replace("\\text{}", ""))
        latex = re.sub(r" ?(?:\\?%|percent\b)", "%", latex)
        unit = _UNIT.search(latex)
        if unit is None or (_is_variable(unit[0]) and (has_variables or unit[0].strip() not in UNIT_NAMES)):
            return cls(latex, None)
        words = re.findall("[a-z]+", without_markup(unit[0]).lower().replace(".", ""))
        return cls(latex[: unit.start()].strip(), next((UNIT_NAMES[w] for w in words if w in UNIT_NAMES), None))

    @property
    def is_percentage(self) -> bool:
        return self.latex.endswith("%")

    @property
    def decimal(self) -> Fraction | None:
        """The number, without any percent sign, if it is written as a plain decimal."""
        return _decimal(re.sub(r"^([-+]) ", r"\1", self.latex.removesuffix("%")))


def _is_variable(ending: str) -> bool:
    """Whether what follows a value is single letters, such as x or x y, which are more likely variables."""
    return bool(re.fullmatch(r"(?:[ (/-]+[a-zA-Z](?:\^\{?-?\d\}?)?)+\)?", ending)) and not re.match(
        r" k?m[\^/]", ending
    )


def _decimal(text: str) -> Fraction | None:
    if len(text) > _MOST_DIGITS or not re.fullmatch(_DECIMAL, text, re.ASCII):
        return None
    return Fraction(text.replace(",", ""))


def _scaled(match: re.Match[str]) -> str:
    number = _decimal(match[1])
    if number is None:
        return match[0]
    value = number * SCALE_WORDS[match[2].lower()]
    return str(value) if value.denominator == 1 else f"\\frac{{{value.numerator}}}{{{value.denominator}}}"
