"""Finds the final answer in a reply or in a worked solution. It takes time linear in the text's length."""

from __future__ import annotations

import re

from k3train.posttrain.environments.notation import SCALE_WORDS, UNIT_NAMES, as_latex

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])[ \t]*+")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BARE_BOX = re.compile(r"[^\s$]*")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()\[\], ]|\\q?quad|\\text\{|\}|and|or)*+")
_JOINS = re.compile(r",|and|or")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t:]*+\n?+([^\n]*+)")
_NUMBERED_HEADING = re.compile(r"\**\d+[.):]\**\s+\**[^\W\d]")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_PHRASE = re.compile(
    r"(?i)(?:\banswer(?:\*\*)?\s+(?:is|would be|will be)\b"
    r"|(?:^|(?<=[.!?] )|\bfinal |\bthe |[*#] ?)answer(?:\*\*)?\s*:|答案[是为:：])"
    r"[\s:：*]*+([^\n]*+)",
    re.MULTILINE,
)
_SENTENCE_END = re.compile(r"(?<=[^\s])[.。!?](?:\s|$)")
_SEARCHED_CHARACTERS = 4000
_MOST_WORDS_OF_UNIT = 2

# A formula in prose is a run of these. Two letters make a word, unless they are in a command or between its braces.
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_SCALE = "|".join(SCALE_WORDS)
_SYMBOL = (
    rf"\\(?![\[\]()])(?:[a-zA-Z]++|.)|{_GROUP}|\d|\.(?=\d)|(?<=\d)[,:](?=\d)|(?<=[\d)])!(?=\s*[=/*+-])|[-+*/^_=<>|%()\[\]]"
    rf"|(?<![a-zA-Z'’])[a-zA-Z](?![a-zA-Z'’])|(?<=\d )(?:{_SCALE}|percent)\b"
)
_FORMULA = re.compile(rf"(?:{_SYMBOL})(?:(?:[ ]*+,?[ ]*+|,? (?:or|and) (?=[-(]?[\d\\]))(?:{_SYMBOL}))*+")
_DELIMITED = re.compile(
    r"\$\$([^$]++)\$\$|\\\[((?:(?!\\[\[\]]).)++)\\\]|\\\(((?:(?!\\[()]).)++)\\\)"
    r"|(?<![\\\d])\$((?:[^$\n\\]|\\.)++)\$(?!\d)",
    re.DOTALL,
)
_PROSE_WORD = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{3,}")
_HAS_VALUE = re.compile(r"\d|\\(?:pi|infty|sqrt|frac)")
_HAS_OPERATOR = re.compile(r"[-+*/^=<>\\]")
_DENIAL = re.compile(r"(?i)(?:\bnot|n't|\bnever|\binstead of|\brather than)\s*(?:be |equal to |equal )?[$*]*$")
_UNIT_AFTER = re.compile(rf" ?(?:{'|'.join(UNIT_NAMES)})\b", re.IGNORECASE)
_ARTICLES = re.compile(r"^(?:[aAI] (?=[-\d\\(]))|(?:,? [aAI])+$")


def last_boxed(text: str) -> str | None:
    """What the last box holds. Boxes that are joined by a comma, "and" or "or" give one list.

    An empty box, as in a repeated instruction, is passed over. A last box that is never closed gives an empty text.
    """
    items: list[str] = []
    end = 0
    while box := _BOX.search(text, end):
        content, after = _box_content(text, box.end())
        between = text[end : box.start()]
        if after is None:
            return ""
        if content.strip():
            is_joined = len(between) < 40 and _BETWEEN_BOXES.fullmatch(between) and _JOINS.search(between)
            if not is_joined:
                items.clear()
            items.append(content.strip())
        end = after
    return ", ".join(dict.fromkeys(items)) if items else None


def _box_content(text: str, start: int) -> tuple[str, int | None]:
    """What a box holds, and where it ends if it does."""
    if not text.startswith("{", start):
        bare = _BARE_BOX.match(text, start)
        assert bare
        return bare[0].rstrip(".,"), bare.end()
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start + 1 : brace.start()], brace.end()
    return "", None


def marked_answer(text: str) -> str | None:
    """The answer that is marked last: in a box, after ``####``, or between ``<answer>`` tags.

    Markdown's headings also begin with ``####``. So that mark counts before a value and its unit, or on the last line
    of a text with no box.
    """
    text = text.rstrip()
    has_box = bool(_BOX.search(text))
    marks = [
        (hashes.end(), hashes[1])
        for hashes in _HASHES.finditer(text)
        if hashes[1].strip() and ((hashes.end() == len(text) and not has_box) or _is_value(hashes[1]))
    ]
    marks += [(tagged.end(), tagged[1]) for tagged in _TAGGED.finditer(text)]
    end, answer = max(marks, default=(0, None))
    if answer is None:
        return last_boxed(text)
    later_box = last_boxed(text[end:])
    if later_box is not None:
        return later_box
    return last_boxed(answer) or answer.strip()


def _opening_formula(line: str) -> re.Match[str] | None:
    """The number or formula with which a line begins."""
    formula = _FORMULA.match(as_latex(line[:_SEARCHED_CHARACTERS]).lstrip(" *$").removeprefix("\\("))
    is_value = formula and (_HAS_VALUE.search(formula[0]) or _HAS_OPERATOR.search(formula[0]))
    return formula if is_value and not _NUMBERED_HEADING.match(line) else None


def _is_value(line: str) -> bool:
    formula = _opening_formula(line)
    return bool(formula and len(re.findall(r"[^\W\d]{2,}", formula.string[formula.end() :])) <= _MOST_WORDS_OF_UNIT)


def stated_answer(text: str, *, as_value: bool) -> str | None:
    """What follows the last "the answer is" or "Answer:". If that is to be `as_value`, it has to begin with one."""
    tail = text[-_SEARCHED_CHARACTERS:]
    for phrase in reversed(list(_PHRASE.finditer(tail))):
        sentence = _SENTENCE_END.split(phrase[1], maxsplit=1)[0]
        if not as_value:
            return sentence.strip() or None
        is_working = "=" in sentence and any(map(str.isdigit, tail[phrase.start(1) + len(sentence) :]))
        if _opening_formula(sentence) and not is_working and (found := formulas(sentence, symbolic=True)):
            return found[0]
    if as_value or len(hashes := _HASHES.findall(tail)) != 1:
        return None
    return hashes[0].strip()


def formulas(text: str, *, symbolic: bool = False) -> list[str]:
    """The numbers and formulas near the end of some prose, in order and as LaTeX, without those that it denies.

    A formula with no number in it counts only if they may be `symbolic`.
    """
    text = as_latex(text[-_SEARCHED_CHARACTERS:])
    found: list[str] = []
    for match in _FORMULA.finditer(plain := _DELIMITED.sub(_undelimited, text).replace("\\$", "").replace("$", "")):
        formula = _trimmed(match[0])
        counts = _HAS_VALUE.search(formula) or (symbolic and _HAS_OPERATOR.search(formula))
        if counts and not _DENIAL.search(plain[max(0, match.start() - 24) : match.start()]):
            unit = _UNIT_AFTER.match(plain, match.end())
            found.append(f"{formula} {unit[0].strip()}" if unit else formula)
    return found


def _undelimited(match: re.Match[str]) -> str:
    """Marks the edges of a formula that has delimiters. Two amounts of dollars are no such formula."""
    inner = next(group for group in match.groups() if group is not None)
    if match[4] and _PROSE_WORD.search(re.sub(_GROUP, "", inner)):
        return match[0]
    inner = " ".join(inner.split()).rstrip(".,")
    return f"{{{inner}}}" if re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2}", inner) else inner


def _trimmed(formula: str) -> str:
    """A formula without the brackets, dashes and one-letter words of the sentence around it."""
    formula = re.sub(r"^(?:[-*>+] |[)\]=*_,| ])+|[-+*/_=<(\[, ]+$", "", formula)
    opened = sum(map(formula.count, "(["))
    closed = sum(map(formula.count, ")]"))
    if opened > closed:
        formula = formula[1:] if formula.startswith(("(", "[")) else formula.rpartition("(")[0] or formula
    elif closed > opened:
        formula = formula.rstrip(")]")
    formula = _ARTICLES.sub("", formula.strip())
    return formula[1:-1] if re.fullmatch(_GROUP, formula) else formula
