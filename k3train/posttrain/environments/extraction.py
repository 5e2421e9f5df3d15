"""Finds the final answer in a reply or in a worked solution, in time linear in the text's length.

An answer is *marked* (in a box, after ``####``, between ``<answer>`` tags), *stated* ("the answer is 5"), or merely the
last formula in the prose. The patterns use possessive quantifiers (``*+``, ``++``) so that they cannot backtrack.
"""

from __future__ import annotations

import re

from k3train.posttrain.environments.notation import as_latex, without_markup
from k3train.posttrain.environments.quantities import KNOWN_UNIT, SCALE_WORDS

# Only this much of a text, usually its end, is searched for an unmarked answer.
_SEARCHED_CHARACTERS = 4000
_MOST_WORDS_OF_UNIT = 2

# Marked answers: in a box, after "####", or between <answer> tags.
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])[ \t]*+")
# A brace. Escaped characters are matched too, so that an escaped brace is skipped.
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
# The content of a box without braces, as in "\boxed 5".
_BARE_BOX = re.compile(r"[^\s$]*")
_DOUBT = "maybe|perhaps|possibly|probably"
# What may stand between two boxes that form one list.
_BETWEEN_BOXES = re.compile(rf"(?:[\s$,(]|\\[()\[\], ]|\\q?quad|\\text\{{|\}}|and|or|{_DOUBT})*+")
# What makes the text between two boxes a separator of a list.
_JOINS = re.compile(rf",|and|or|{_DOUBT}")
# Exactly four hashes. Group 1 is the rest of their line, or the next line if theirs is empty.
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t:]*+\n?+([^\n]*+)")
# What follows the hashes in a Markdown heading such as "#### 1. Set up".
_NUMBERED_HEADING = re.compile(r"\**\d+(?:[.):]|st|nd|rd|th)\**\s+\**[^\W\d]")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# A phrase that states an answer, such as "the answer is" or "Answer:". Group 1 is the rest of its line.
_PHRASE = re.compile(
    r"(?im)(?:\b(?:answer|(?:correct|right|best) (?:option|choice))(?:\*\*)?\s+(?:is|would be|will be)\b"
    r"|(?:^|(?<=[.!?] )|\b(?:final|the|correct) |[*#\"] ?)answer(?:\*\*|\")?\s*:|答案[是为:：])"
    r"[\s:：*\"]*+(?:approximately |about )?(?=([^\n]{0,400}+))"
)
# The end of a sentence. The full stop of an abbreviation or an initial does not count.
_SENTENCE_END = re.compile(r"(?<=\S)(?<!\b[A-Z][a-z])(?<!\b[A-Z])[.。!?](?:\s|$)|(?<=\b[A-Z])\.$")

# Balanced braces, nested up to three deep.
_GROUP = r'\{(?:[^{}"]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}'
# A formula in prose is a run of `_SYMBOL`. Two letters make a word, except in a command or between its braces.
_SYMBOL = (
    # A LaTeX command, a group in braces, a digit, punctuation inside a number, or a factorial before an operator.
    rf"\\(?![\[\]()])(?:[a-zA-Z]++|.)|{_GROUP}|\d|\.(?=\d)|(?<=\d)[,:](?=\d)|(?<=[\d)])!(?=\s*[=/*+-])"
    # An operator or a bracket that is not part of an arrow or a table, or two letters after a digit, as in "2xy".
    rf"|-(?!>| [AI] )|=(?!>)|(?<![-=])>|[+*/^_<%()\[\]]|(?<=\S)\||\|(?=\S)|(?<=\d)[a-z]{{2}}(?![a-zA-Z])"
    # A single letter, or a word such as "million" or "percent" after a number.
    rf"|(?<![a-zA-Z'’])[a-zA-Z](?![a-zA-Z'’])|(?<=\d )(?:{'|'.join(SCALE_WORDS)}|percent)s?\b"
)
# What joins the alternatives in "4 or 5" and in "4, maybe 5".
_OR = rf"(?:,? \(?(?:or|and|(?:or )?(?:{_DOUBT}))| [a-z]+ or) (?=[-(]?[\d\\]|[a-z] ?=)"
_FORMULA = re.compile(rf"(?:{_SYMBOL})(?:(?:{_OR}|[ ]*+,?[ ]*+)(?:{_SYMBOL}))*+")
# LaTeX between $$ $$, \[ \], \( \) or $ $, each in a group of its own.
_DELIMITED = re.compile(
    r"\$\$([^$]++)\$\$|\\\[((?:(?!\\[\[\]]).)++)\\\]|\\\(((?:(?!\\[()]).)++)\\\)"
    r"|(?<![\\\d])\$((?:[^$\n\\]|\\.)++)\$(?!\d)",
    re.DOTALL,
)
# Three or more letters that do not directly follow a backslash or an opening brace.
_PROSE_WORD = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{3,}")
_HAS_VALUE = re.compile(r"\d|\\(?:pi|infty|sqrt|frac)")
_HAS_OPERATOR = re.compile(r"[-+*/^=<>\\]")
# Words around a value that make it no answer: "not 5", "5 is wrong", "5 squared", "wait, it is 6".
_DENIED_BEFORE = re.compile(
    r"(?i)(?:not|n't|\bnever|\b(?:anything but|(?:instead|half|root) of|(?:rather|less|more|greater|fewer|other) than))"
    r"\s*(?:be |exactly |equal (?:to )?)?$"
)
_DENIED_AFTER = re.compile(r" ?\?| (?:is|was|would be) (?:not (?:the|it|correct|right)|wrong|incorrect)| isn't")
_CHANGED_AFTER = re.compile(r" (?:squared|cubed|factorial|halves|thirds|quarters|(?!months)[a-z]+ths)\b")
_RETRACTED = re.compile(r"(?i)\b(?:wait|actually|wrong|mistake|correction|or) ?[,:]?\D{0,80}\d")
_BOLD = re.compile(r"\*\*([^*\n]++)\*\*")
# A known unit after a value, as in "square feet" or "km per hour".
_UNIT_AFTER = re.compile(rf" ?(?:square |sq |cubic )?{KNOWN_UNIT}(?:(?:/| per ){KNOWN_UNIT})?")
# The words "a" and "I" at the edge of a formula, where they look like variables.
_ARTICLES = re.compile(r"^(?:[aAI] (?=[-\d\\(]))|(?:,? [aAI])+$")
# A remark in brackets after a value, as in "12 (3 * 4)".
_REMARK = re.compile(r"(?<=[\d%}]) \([^()]*\)$")
_RANGE = re.compile(r" ?(?:to|through) \d")

# The letter of a choice at the start of a text, as in "(B)", "B." or "Option B because".
_NAMED_LETTER = re.compile(
    r"(?:(?i:option|choice) )?(?:[(\[]([A-Z])[)\]]|([A-Z])(?=[).:,]|$| \(| - | (?:because|since|as|is)\b))"
)
# A second choice after the first, as in "C)" or "or C", which makes the reply a hedge.
_OTHER_LETTER = re.compile(r"(?<![\w\\])\(?[A-Z]\)|\b(?:[Oo]r|and) \(?[A-Z]\b|(?:^[.,)]? ?|\n)[A-Z](?:[.,]|$)|\b[A-Z]:")
# Words that reject the choice that was just named.
_DISMISSED = re.compile(r"(?i)\b(?:wrong|incorrect|not (?:correct|right|the answer))\b")


def last_boxed(text: str) -> str | None:
    """Returns the content of the last box, or None. Boxes joined by a comma, "and" or "or" give one list.

    An empty box, as in a repeated instruction, is skipped. A last box that is never closed gives an empty text.
    """
    items: list[str] = []
    end = 0
    while box := _BOX.search(text, end):
        content, after = _box_content(text, box.end())
        between = text[end : box.start()]
        if after is None:
            return ""
        # A box directly inside a box is unwrapped.
        if inner := _BOX.match(content):
            content = _box_content(content, inner.end())[0]
        if content.strip():
            if not _joins_boxes(between):
                items.clear()
            items.append(content.strip())
        end = after
    return ", ".join(dict.fromkeys(items)) if items else None


def _joins_boxes(between: str) -> bool:
    """Returns whether the text between two boxes makes them items of one list."""
    if len(between) >= 40 or not _BETWEEN_BOXES.fullmatch(between):
        return False
    return between in ("", " ") or bool(_JOINS.search(between))


def _box_content(text: str, start: int) -> tuple[str, int | None]:
    """Returns the content of the box whose argument begins at `start`, and its end, which is None if it is unclosed."""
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
    """Returns the answer that is marked last: in a box, after ``####``, or between ``<answer>`` tags."""
    text = text.rstrip()
    has_box = bool(_BOX.search(text))
    marks = [(hashes.end(), hashes[1]) for hashes in _HASHES.finditer(text) if _is_mark(hashes, has_box)]
    marks += [(tagged.end(), tagged[1]) for tagged in _TAGGED.finditer(text) if tagged[1].strip()]
    end, answer = max(marks, default=(0, None))
    if answer is None:
        return last_boxed(text)
    later_box = last_boxed(text[end:])
    if later_box is not None:
        return later_box
    return last_boxed(answer) or answer.strip("# \t\n")


def _is_mark(hashes: re.Match[str], has_box: bool) -> bool:
    """Returns whether a line with ``####`` marks an answer, as opposed to being a Markdown heading.

    It has to be the last line, or hold a value with at most its unit. In a text with a box, it has to hold a value
    alone.
    """
    if not hashes[1].strip():
        return False
    if hashes.end() == len(hashes.string) and not has_box:
        return True
    formula = _opening_formula(hashes[1])
    if formula is None:
        return False
    words = re.findall(r"[^\W\d]{2,}", formula.string[formula.end() :])
    return len(words) <= (0 if has_box else _MOST_WORDS_OF_UNIT)


def _opening_formula(line: str) -> re.Match[str] | None:
    """Matches the number or formula with which a line begins."""
    formula = _FORMULA.match(_as_plain_latex(line[:_SEARCHED_CHARACTERS]).lstrip(" *"))
    is_value = formula and (_HAS_VALUE.search(formula[0]) or _HAS_OPERATOR.search(formula[0]))
    return formula if is_value and not _NUMBERED_HEADING.match(line) else None


def opening_value(line: str, *, lists: bool = True) -> str | None:
    """Returns the value with which a line begins, or None. For a range such as "3 to 5" it returns the whole line."""
    formula = _opening_formula(line)
    if formula is None:
        return None
    if _RANGE.match(formula.string, formula.end()):
        return line
    return next(iter(formulas(line, symbolic=True, lists=lists)), line)


def _statements(text: str) -> list[tuple[str, str]]:
    """Finds each "the answer is" or "Answer:" near the end of a text, the last first.

    For each it returns the rest of that sentence, and all the text after the sentence.
    """
    tail = text[-_SEARCHED_CHARACTERS:]
    sentences = [(_SENTENCE_END.split(phrase[1], maxsplit=1)[0], phrase.end()) for phrase in _PHRASE.finditer(tail)]
    return [(sentence.strip(), tail[start + len(sentence) :]) for sentence, start in reversed(sentences)]


def stated_answer(text: str) -> str | None:
    """Returns the words that a text states as its answer, or that follow its only ``####``."""
    if statements := _statements(text):
        return re.split(",? (?:because|since) ", statements[0][0])[0]
    hashes = _HASHES.findall(text[-_SEARCHED_CHARACTERS:])
    return hashes[0].strip() if len(hashes) == 1 else None


def stated_value(text: str, *, lists: bool) -> str | None:
    """Returns the value that a text states as its answer, or else the one bold value in its last line.

    A statement does not count if it is taken back, or if it is an equation with more numbers after it, which makes it a
    step of the working.
    """
    for sentence, rest in _statements(text):
        is_working = "=" in sentence and any(map(str.isdigit, rest))
        if is_working or _RETRACTED.search(rest):
            continue
        if value := opening_value(sentence, lists=lists):
            return value
    last_line = text[-_SEARCHED_CHARACTERS:].strip().rpartition("\n")[2]
    values = formulas(last_line, lists=lists)
    openings = [opening_value(phrase, lists=lists) for phrase in _BOLD.findall(last_line)]
    bold = [value for value in openings if value]
    return bold[0] if len(bold) == 1 and bold[0] in values and not _RETRACTED.search(last_line) else None


def chosen_letter(text: str) -> str | None:
    """Returns the letter of the choice that a text states, ends on or begins with.

    It returns "" if the text hedges between choices, and None if it names none.
    """
    lines = text.strip().splitlines() or [""]
    stated = [sentence for sentence, _ in _statements(text)]
    # A first or last line that is short enough to hold only a letter and its markup.
    alone = [line for line in (lines[-1], lines[0]) if len(line.strip()) < 8]
    for passage in (*stated, *alone, text[:_SEARCHED_CHARACTERS]):
        bare = "\n".join(map(without_markup, passage.strip().splitlines()))
        if named := _NAMED_LETTER.match(bare):
            rest = bare[named.end() :]
            is_clear = not _OTHER_LETTER.search(rest) and (passage in stated or not _DISMISSED.search(rest))
            return (named[1] or named[2]) if is_clear else ""
        if re.match(r"\(?[A-Z]\)? (?:or|and) \(?[A-Z]\b", bare):
            return ""
    return None


def formulas(text: str, *, symbolic: bool = False, lists: bool = False) -> list[str]:
    """Returns the numbers and formulas near the end of some prose, in order, as LaTeX with any known unit.

    One that the text denies or asks about is left out. With `symbolic`, a formula needs no number in it. With `lists`,
    a comma does not end a formula.
    """
    plain = _as_plain_latex(text[-_SEARCHED_CHARACTERS:])
    found: list[str] = []
    for match in _FORMULA.finditer(plain):
        is_denied = _DENIED_BEFORE.search(plain[max(0, match.start() - 24) : match.start()])
        # A match can be a mere piece of a value: "1 +" of "1 + xy", "^2" of "cm^2", or "5" of "5 squared".
        is_fragment = match[0].endswith("+") or match[0].startswith("^") or _CHANGED_AFTER.match(plain, match.end())
        if is_denied or is_fragment or _DENIED_AFTER.match(plain, match.end()):
            continue
        # A sign at the start of a line, in a text of several lines, is a Markdown bullet.
        starts_line = not plain[max(0, match.start() - 8) : match.start()].rpartition("\n")[2].strip()
        whole = re.sub(r"^[-*>+] ", "", match[0]) if starts_line and "\n" in plain else match[0]
        # Commas outside brackets separate values, unless the text lists alternatives such as "4 or 5".
        items = [whole] if lists or re.search(_OR, whole) else re.split(r", (?![^(\[{]*[)\]}])", whole)
        unit = _UNIT_AFTER.match(plain, match.end())
        items = [_trimmed(item) for item in items]
        if unit:
            items[-1] += f" {unit[0].strip()}"
        found += [item for item in items if _HAS_VALUE.search(item) or (symbolic and _HAS_OPERATOR.search(item))]
    return found


def _as_plain_latex(text: str) -> str:
    """Rewrites the mathematics in some prose as LaTeX, without delimiters or dollar signs."""
    return _DELIMITED.sub(_undelimited, as_latex(text)).replace("\\$", "").replace("$", "")


def _undelimited(match: re.Match[str]) -> str:
    """Removes a formula's delimiters, and adds braces if it might look like words.

    Prose between two amounts of dollars, as in "$5 and then $6", is left alone.
    """
    inner = next(group for group in match.groups() if group is not None)
    # Group 4 of `_DELIMITED` is the text between single dollar signs.
    if match[4] and _PROSE_WORD.search(re.sub(_GROUP, "", inner)):
        return match[0]
    inner = " ".join(inner.split()).rstrip(".,")
    return f"{{{inner}}}" if re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2}|[&;]|, ", inner) else inner


def _trimmed(formula: str) -> str:
    """Strips from a formula the brackets, dashes, remarks and one-letter words of the sentence around it."""
    formula = re.sub(r"^[)\]=*_,/ ]+|[-*/_=<(\[, ]+$", "", formula)
    opened = sum(map(formula.count, "(["))
    closed = sum(map(formula.count, ")]"))
    if opened > closed and formula.startswith(("(", "[")):
        formula = formula[1:]
    elif opened > closed:
        formula = formula.rpartition("(")[0] or formula
    elif closed > opened:
        formula = formula.rstrip(")]")
    formula = _ARTICLES.sub("", formula.strip())
    if not re.search(_OR, formula):
        formula = _REMARK.sub("", formula)
    return formula[1:-1] if re.fullmatch(_GROUP, formula) else formula
