"""Normalizes text for comparison, and rewrites the many ways of typing mathematics as LaTeX."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable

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
        "∛": "cbrt",
        "α": r"\alpha ",
        "β": r"\beta ",
        "θ": r"\theta ",
        "λ": r"\lambda ",
        **dict.fromkeys("€£¥₹", "$"),
    }
)
# The argument of a root: in brackets, in braces, or one number or variable.
_OPERAND = r" ?(?:\(([^()]*+)\)|\{([^{}]*+)\}|(\d++(?:\.\d+)?|[a-z]\b))"
# Patterns and their replacements, applied in this order.
_SPELLINGS: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"<<[^<>]*+>>": "",  # GSM8K's notes for a calculator.
    # Roots, pi and functions that were typed without a backslash.
    rf"(?<![\\a-zA-Z])sqrt{_OPERAND}": r"\\sqrt{\1\2\3}",
    rf"(?<![\\a-zA-Z])cbrt{_OPERAND}": r"\\sqrt[3]{\1\2\3}",
    r"(?<![\\a-zA-Z])(pi(?![a-zA-Z])|(?:ln|log|sin|cos|tan|exp)(?= ?[\d(_^]| [a-z]\b))": r"\\\1 ",
    # Constants set upright, as in \mathrm{e}.
    r"\\(?:mathrm|text)\{ ?(\\pi |[ie])\}": r"\1",
    r"\\varnothing": r"\\emptyset",
    r"<\|\w+\|>": "",  # An end token that was decoded.
    r"\b(?:USD|EUR|Rs\.?) ?(?=\d)": "",
    r"(?i)\b(?:negative|minus) (?=[\d.]*\d)": "-",
    r"(?<=\d) and a half\b": r"\\frac{1}{2}",
    # Python's power operator. Any other "**" is Markdown, which the next pattern removes.
    r"(?<=[\da-z)])\*\*(?=[\d(])": "^",
    r"\*\*|`": "",
    r"(?i)\b([ap])\.m\b\.?": r"\1m",
    # Exponents get braces: 2^(n+1), 2^-1 and 2^10.
    r"\^(?:\(([^()]*+)\)|(-\d++|\d{2,}+))": r"^{\1\2}",
    r"\\[dtc]frac": r"\\frac",
    # Thousands separators in LaTeX become commas.
    r"(?<=\d)(?:,\\! ?|\{,\}|\\,)(?=\d{3}(?!\d))": ",",
    r"\\(?:left|right|displaystyle)(?![a-zA-Z])|\\!": "",
    # So do spaces, as in "1 200 000".
    r"(?<![\d.,])\d{1,3}(?: \d{3}){1,9}(?![\d/])": lambda match: match[0].replace(" ", ","),
    # A mixed number, such as "2 1/2".
    r"(?<![\d./^_])(\d++) (\d++)/(\d++)": r"\1\\frac{\2}{\3}",
    # LaTeX's spacing commands.
    r"(?<!\\)\\[,;: ]|\\q?quad|~": " ",
}
_REPLACEMENTS = [(re.compile(spelling), replacement) for spelling, replacement in _SPELLINGS.items()]
TEXT_COMMAND = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox) ?\{([^{}]*+)\}")
# What encloses mathematics: $, \( \) and \[ \]. An escaped dollar sign matches too.
DELIMITERS = re.compile(r"\\?\$|\\[()]|(?<!\\)\\[\[\]]")


def as_latex(text: str) -> str:
    """Rewrites the mathematics in a text as LaTeX, however it was typed, and removes Markdown emphasis."""
    text = _SUPERSCRIPTS.sub(lambda match: f"^{{{unicodedata.normalize('NFKC', match[0])}}}", text)
    text = _SUBSCRIPTS.sub(lambda match: f"_{{{unicodedata.normalize('NFKC', match[0])}}}", text)
    text = _VULGAR_FRACTION.sub(_as_frac, text)
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS)
    for spelling, replacement in _REPLACEMENTS:
        text = spelling.sub(replacement, text)
    return text


def _as_frac(match: re.Match[str]) -> str:
    above, _, below = unicodedata.normalize("NFKC", match[0]).partition("⁄")
    return f"\\frac{{{above}}}{{{below}}}"


def normalized(text: str) -> str:
    """Removes differences of case, width and spacing, and the quotes, emphasis and full stop around the text."""
    # Superscripts, subscripts and fractions are kept out of NFKC, which would turn 4² into 42.
    kept = re.split("([⁰¹²³⁴-⁹₀-₉¼-¾⅐-⅞]+)", text)
    kept[::2] = [unicodedata.normalize("NFKC", part) for part in kept[::2]]
    words = " ".join("".join(kept).replace("−", "-").replace("’", "'").casefold().split())
    return words.lstrip("*`\"'“ ").rstrip("*`\"'”.。 ") or words


def without_markup(text: str) -> str:
    """Applies `as_latex`, and then removes LaTeX's delimiters and its text commands."""
    return " ".join(TEXT_COMMAND.sub(r"\1", DELIMITERS.sub("", as_latex(text))).split())
