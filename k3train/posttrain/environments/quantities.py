"""Splits an answer into its formula and its unit, and parses plain numbers exactly."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fractions import Fraction

from k3train.posttrain.environments.notation import DELIMITERS, TEXT_COMMAND, as_latex, without_markup

SCALE_WORDS = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# Each entry lists the names of one unit. The first is the canonical one.
_UNITS = (
    *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre", "km kilometer kilometre"),
    *("inch inches", "ft foot feet", "yd yard", "mi mile", "mph", "kph", "hz", "celsius", "fahrenheit"),
    *("mg milligram", "g gram", "kg kilogram", "lb pound", "oz ounce", "ml milliliter millilitre", "l liter litre"),
    *("s sec second", "min minute", "h hr hour", "day", "week", "month", "year", "dollar usd", "cent", "am", "pm"),
)
_PLURALS = {f"{name}s": names.split()[0] for names in _UNITS for name in names.split() if len(name) > 1}
_UNIT_NAMES = _PLURALS | {name: names.split()[0] for names in _UNITS for name in names.split()}
# The optional exponent of a unit, as in cm^2.
_POWER = r"(?:\^\{?-?\d\}?)?"
KNOWN_UNIT = rf"(?i:{'|'.join(_UNIT_NAMES)})(?![a-zA-Z]){_POWER}"
# Words after a number that change it or take it back, and so are no unit.
_NO_UNITS = re.compile(
    r"(?i)\b(?:or|not|no|maybe|plus|minus|less|fewer|half|halves|thirds|quarters|squared|cubed|factorial|wrong|incorrect|[a-z]+ths)\b"
)

# A degree sign. Group 1 or 2 is the C or F after it, if there is one.
_DEGREES = re.compile(r"\^ ?\{? ?\\circ ?\}? ?(?:([CF])\b|\\(?:text|mathrm)\{ ?([CF])\})?")
# An unsigned number, as in "1,200.5", "12", ".5" or "1e-5".
DECIMAL = r"(?:\d{1,3}(?:,\d{3})++(?:\.\d*+)?|\d++(?:\.\d*+)?|\.\d++)(?:[eE][-+]?\d{1,3})?"
# "1.2 thousand", "3 x 10^8" and the repeating decimal "0.1\overline{6}".
_SCALED = re.compile(rf"({DECIMAL}) ?({'|'.join(SCALE_WORDS)})s?\b", re.IGNORECASE)
_TIMES_TEN = re.compile(r"^([-+]?[\d.]+) ?(?:\\times|\\cdot|[*x]) ?10\^\{?(-?\d{1,3})(?!\d)\}?")
_REPEATING = re.compile(r"(?<![\d.])(\d{0,30})\.(\d{0,30})\\overline\{(\d{1,30})\}")
_WORD = rf"(?:[^\W\d_]++\.?{_POWER})"
# The unit at the end of a value. It is in a text command such as \text{cm}, or it is any words after a space or a
# slash. A known unit, an ordinal's ending, or Chinese or Japanese text may also follow the value directly.
_UNIT = re.compile(
    rf"(?:(?<=[\d}})%])|(?<=\\pi)|(?<=\\pi ))"
    rf"(?: ?(?:\\(?:text|textrm|mathrm|mbox) ?\{{[^{{}}\d]*+\}}{_POWER}[ /]*+)++"
    rf"|[ /]\(?{_WORD}(?:[ /-]{_WORD})*+\)?"
    rf"|{KNOWN_UNIT}(?:/{KNOWN_UNIT})?|st|nd|rd|th|[\u3040-\u9fff]++)$"
)
_MOST_DIGITS = 1000


@dataclass(frozen=True)
class Quantity:
    """A formula in LaTeX, and its unit if it has one."""

    latex: str
    unit: str = ""  # As plain text.

    @classmethod
    def of(cls, text: str, *, letters_are_units: bool = False) -> Quantity:
        """Parses an answer. The m of "2m" is a variable, or with `letters_are_units` a unit."""
        latex = _DEGREES.sub(_temperature_scale, DELIMITERS.sub("", as_latex(text)))
        latex = " ".join(latex.split()).rstrip(".。 ")
        if wrapped := TEXT_COMMAND.fullmatch(latex):
            latex = wrapped[1].strip()
        # Moves a scale word or "percent" out of a \text{...}, so that it counts as part of the number.
        latex = re.sub(rf"\\text\{{ ?({'|'.join(SCALE_WORDS)}|percent)\b ?", r" \1\\text{", latex)
        latex = _SCALED.sub(_scaled, latex.replace("\\text{}", ""))
        latex = re.sub(r" ?(?:\\?%|percent\b)", "%", latex)
        latex = _TIMES_TEN.sub(r"\1e\2", _REPEATING.sub(_repeating, latex))
        unit = _UNIT.search(latex)
        if unit is None or not _is_unit(unit[0], letters_are_units):
            return cls(latex)
        return cls(latex[: unit.start()].strip(), without_markup(unit[0]))

    @property
    def is_percentage(self) -> bool:
        return self.latex.endswith("%")

    @property
    def decimal(self) -> Fraction | None:
        """The exact value, ignoring a percent sign, if the formula is a plain decimal. Otherwise None."""
        return _decimal(re.sub(r"^([-+]) ", r"\1", self.latex.removesuffix("%")))

    def has_unit_like(self, other: Quantity) -> bool:
        """Returns whether the two units agree, as far as both are given."""
        ours = _known_units(self.unit)
        theirs = _known_units(other.unit)
        if ours and theirs:
            shorter = min(len(ours), len(theirs))  # "18 dollars a day" is 18 dollars.
            return ours[:shorter] == theirs[:shorter]
        if ours or theirs:
            return True
        # Unknown units, such as "apples", agree if a word of each begins with the same three letters.
        stems = [{word[:3] for word in re.findall("[a-z]{3,}", unit.lower())} for unit in (self.unit, other.unit)]
        return not all(stems) or bool(stems[0] & stems[1])


def _repeating(match: re.Match[str]) -> str:
    """Rewrites a repeating decimal as a fraction."""
    whole, fixed, period = match.groups()
    return as_fraction((int(whole + fixed or 0) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed))


def _temperature_scale(match: re.Match[str]) -> str:
    return {"C": " celsius", "F": " fahrenheit"}.get(match[1] or match[2], "")


def _is_unit(ending: str, letters_are_units: bool) -> bool:
    """Returns whether what follows a value is a unit, as opposed to variables or words that change the value."""
    if _NO_UNITS.search(ending.replace("months", "")):
        return False
    words = re.findall("[a-zA-Z]+", ending)
    if "\\" in ending or not words or max(map(len, words)) > 2 or ending in ("st", "nd", "rd", "th"):
        return True
    # Only words of one or two letters are left. They could be variables, so they must be known units.
    is_known = all(word.lower() in (*_UNIT_NAMES, "sq", "in") for word in words)
    return is_known and (letters_are_units or len(words[0]) > 1 or ending.startswith(" "))


def _known_units(unit: str) -> list[tuple[str, int]]:
    """Returns the canonical name and the power of each known unit in a text."""
    power = 1
    if re.search(r"(?i)\bsq", unit):
        power = 2
    elif re.search(r"(?i)\bcub", unit):
        power = 3
    named = re.findall(r"([a-z]+)\.?(?:\^\{?(-?\d))?", unit.lower().replace("mph", "mi/h").replace("kph", "km/h"))
    return [(_UNIT_NAMES[name], int(exponent or power)) for name, exponent in named if name in _UNIT_NAMES]


def _decimal(text: str) -> Fraction | None:
    if len(text) > _MOST_DIGITS or not re.fullmatch(rf"[-+]?{DECIMAL}", text, re.ASCII):
        return None
    return Fraction(text.replace(",", ""))


def as_fraction(value: Fraction) -> str:
    """Returns a number as a LaTeX fraction, or as an integer if it is one."""
    return str(value) if value.denominator == 1 else f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


def _scaled(match: re.Match[str]) -> str:
    """Multiplies out a number with a scale word, such as "1.2 thousand"."""
    number = _decimal(match[1])
    return match[0] if number is None else as_fraction(number * SCALE_WORDS[match[2].lower()])
