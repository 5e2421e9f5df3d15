"""Finds the final answer in a reply or in a worked solution. It takes time linear in the text's length."""

from __future__ import annotations

import re

from k3train.posttrain.environments.notation import as_latex, without_markup
from k3train.posttrain.environments.quantities import KNOWN_UNIT, SCALE_WORDS

_SEARCHED_CHARACTERS = 4000
_MOST_WORDS_OF_UNIT = 2

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])[ \t]*+")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BARE_BOX = re.compile(r"[^\s$]*")
_DOUBT = "maybe|perhaps|possibly|probably"
_BETWEEN_BOXES = re.compile(rf"(?:[\s$,(]|\\[()\[\], ]|\\q?quad|\\text\{{|\}}|and|or|{_DOUBT})*+")
_JOINS = re.compile(rf",|and|or|{_DOUBT}")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t:]*+\n?+([^\n]*+)")
_NUMBERED_HEADING = re.compile(r"\**\d+(?:[.):]|st|nd|rd|th)\**\s+\**[^\W\d]")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_PHRASE = re.compile(
    r"(?im)(?:\b(?:answer|(?:correct|right|best) (?:option|choice))(?:\*\*)?\s+(?:is|would be|will be)\b"
    r"|(?:^|(?<=[.!?] )|\b(?:final|the|correct) |[*#\"] ?)answer(?:\*\*|\")?\s*:|答案[是为:：])"
    r"[\s:：*\"]*+(?:approximately |about )?(?=([^\n]{0,400}+))"
)
_SENTENCE_END = re.compile(r"(?<=\S)(?<!\b[A-Z][a-z])(?<!\b[A-Z])[.。!?](?:\s|$)|(?<=\b[A-Z])\.$")

# A formula in prose is a run of these. Two letters make a word, unless they are in a command or between its braces.
_GROUP = r'\{(?:[^{}"]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}'
_SYMBOL = (
    rf"\\(?![\[\]()])(?:[a-zA-Z]++|.)|{_GROUP}|\d|\.(?=\d)|(?<=\d)[,:](?=\d)|(?<=[\d)])!(?=\s*[=/*+-])"
    rf"|-(?!>| [AI] )|=(?!>)|(?<![-=])>|[+*/^_<%()\[\]]|(?<=\S)\||\|(?=\S)|(?<=\d)[a-z]{{2}}(?![a-zA-Z])"
    rf"|(?<![a-zA-Z'’])[a-zA-Z](?![a-zA-Z'’])|(?<=\d )(?:{'|'.join(SCALE_WORDS)}|percent)s?\b"
)
_OR = rf"(?:,? \(?(?:or|and|(?:or )?(?:{_DOUBT}))| [a-z]+ or) (?=[-(]?[\d\\]|[a-z] ?=)"
_FORMULA = re.compile(rf"(?:{_SYMBOL})(?:(?:{_OR}|[ ]*+,?[ ]*+)(?:{_SYMBOL}))*+")
_DELIMITED = re.compile(
    r"\$\$([^$]++)\$\$|\\\[((?:(?!\\[\[\]]).)++)\\\]|\\\(((?:(?!\\[()]).)++)\\\)"
    r"|(?<![\\\d])\$((?:[^$\n\\]|\\.)++)\$(?!\d)",
    re.DOTALL,
)
_PROSE_WORD = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{3,}")
_HAS_VALUE = re.compile(r"\d|\\(?:pi|infty|sqrt|frac)")
_HAS_OPERATOR = re.compile(r"[-+*/^=<>\\]")
_DENIED_BEFORE = re.compile(
    r"(?i)(?:not|n't|\bnever|\b(?:anything but|(?:instead|half|root) of|(?:rather|less|more|greater|fewer|other) than))"
    r"\s*(?:be |exactly |equal (?:to )?)?$"
)
_DENIED_AFTER = re.compile(r" ?\?| (?:is|was|would be) (?:not (?:the|it|correct|right)|wrong|incorrect)| isn't")
_CHANGED_AFTER = re.compile(r" (?:squared|cubed|factorial|halves|thirds|quarters|(?!months)[a-z]+ths)\b")
_RETRACTED = re.compile(r"(?i)\b(?:wait|actually|wrong|mistake|correction|or) ?[,:]?\D{0,80}\d")
_BOLD = re.compile(r"\*\*([^*\n]++)\*\*")
_UNIT_AFTER = re.compile(rf" ?(?:square |sq |cubic )?{KNOWN_UNIT}(?:(?:/| per ){KNOWN_UNIT})?")
_ARTICLES = re.compile(r"^(?:[aAI] (?=[-\d\\(]))|(?:,? [aAI])+$")
_REMARK = re.compile(r"(?<=[\d%}]) \([^()]*\)$")
_RANGE = re.compile(r" ?(?:to|through) \d")

_NAMED_LETTER = re.compile(
    r"(?:(?i:option|choice) )?(?:[(\[]([A-Z])[)\]]|([A-Z])(?=[).:,]|$| \(| - | (?:because|since|as|is)\b))"
)
_OTHER_LETTER = re.compile(r"(?<![\w\\])\(?[A-Z]\)|\b(?:[Oo]r|and) \(?[A-Z]\b|(?:^[.,)]? ?|\n)[A-Z](?:[.,]|$)|\b[A-Z]:")
_DISMISSED = re.compile(r"(?i)\b(?:wrong|incorrect|not (?:correct|right|the answer))\b")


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
        if inner := _BOX.match(content):
            content = _box_content(content, inner.end())[0]
        if content.strip():
            is_joined = (
                len(between) < 40
                and _BETWEEN_BOXES.fullmatch(between)
                and (_JOINS.search(between) or between in ("", " "))
            )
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
    """The answer that is marked last: in a box, after ``####``, or between ``<answer>`` tags."""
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
    """Whether a line with ``####`` marks an answer, and is no heading in Markdown.

    It has to be the last line, or hold a value with at most its unit. Beside a box, it has to hold a value alone.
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
    """The number or formula with which a line begins."""
    formula = _FORMULA.match(_plain(line[:_SEARCHED_CHARACTERS]).lstrip(" *"))
    is_value = formula and (_HAS_VALUE.search(formula[0]) or _HAS_OPERATOR.search(formula[0]))
    return formula if is_value and not _NUMBERED_HEADING.match(line) else None


def opening_value(line: str, *, lists: bool = True) -> str | None:
    """The value with which a line begins. The start of a range is none."""
    formula = _opening_formula(line)
    if formula is None:
        return None
    if _RANGE.match(formula.string, formula.end()):
        return line
    return next(iter(formulas(line, symbolic=True, lists=lists)), line)


def _statements(text: str) -> list[tuple[str, str]]:
    """The sentence and all the rest after each "the answer is" or "Answer:" near a text's end, the last first."""
    tail = text[-_SEARCHED_CHARACTERS:]
    sentences = [(_SENTENCE_END.split(phrase[1], maxsplit=1)[0], phrase.end()) for phrase in _PHRASE.finditer(tail)]
    return [(sentence.strip(), tail[start + len(sentence) :]) for sentence, start in reversed(sentences)]


def stated_answer(text: str) -> str | None:
    """The words that a text states as its answer, or that follow its only ``####``."""
    if statements := _statements(text):
        return re.split(",? (?:because|since) ", statements[0][0])[0]
    hashes = _HASHES.findall(text[-_SEARCHED_CHARACTERS:])
    return hashes[0].strip() if len(hashes) == 1 else None


def stated_value(text: str, *, lists: bool) -> str | None:
    """The value that a text states as its answer. An equation with more numbers after it is only the working.

    With no such statement, it is the one value in bold in the last line.
    """
    for sentence, rest in _statements(text):
        is_working = "=" in sentence and any(map(str.isdigit, rest))
        if not is_working and not _RETRACTED.search(rest) and (value := opening_value(sentence, lists=lists)):
            return value
    last_line = text[-_SEARCHED_CHARACTERS:].strip().rpartition("\n")[2]
    values = formulas(last_line, lists=lists)
    bold = [value for phrase in _BOLD.findall(last_line) if (value := opening_value(phrase, lists=lists))]
    return bold[0] if len(bold) == 1 and bold[0] in values and not _RETRACTED.search(last_line) else None


def chosen_letter(text: str) -> str | None:
    """The letter of the choice that a text states, ends on or begins with. It is empty if that is hedged."""
    lines = text.strip().splitlines() or [""]
    stated = [sentence for sentence, _ in _statements(text)]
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
    """The numbers and formulas near the end of some prose, in order and as LaTeX, each with its unit if that is known.

    One that the text denies or asks about is left out. One with no number counts only if they may be `symbolic`.
    A comma ends a formula, unless they may be `lists`.
    """
    plain = _plain(text[-_SEARCHED_CHARACTERS:])
    found: list[str] = []
    for match in _FORMULA.finditer(plain):
        is_denied = _DENIED_BEFORE.search(plain[max(0, match.start() - 24) : match.start()])
        # Two letters after a plus are variables, and a power after two letters is that of a unit.
        is_a_part = match[0].endswith("+") or match[0].startswith("^") or _CHANGED_AFTER.match(plain, match.end())
        if is_denied or is_a_part or _DENIED_AFTER.match(plain, match.end()):
            continue
        starts_line = not plain[max(0, match.start() - 8) : match.start()].rpartition("\n")[2].strip()
        whole = re.sub(r"^[-*>+] ", "", match[0]) if starts_line and "\n" in plain else match[0]
        pieces = [whole] if lists or re.search(_OR, whole) else re.split(r", (?![^(\[{]*[)\]}])", whole)
        unit = _UNIT_AFTER.match(plain, match.end())
        pieces = [_trimmed(piece) for piece in pieces]
        pieces[-1] += f" {unit[0].strip()}" if unit else ""
        found += [piece for piece in pieces if _HAS_VALUE.search(piece) or (symbolic and _HAS_OPERATOR.search(piece))]
    return found


def _plain(text: str) -> str:
    """Prose with its mathematics in LaTeX, and with no delimiters or dollar signs."""
    return _DELIMITED.sub(_undelimited, as_latex(text)).replace("\\$", "").replace("$", "")


def _undelimited(match: re.Match[str]) -> str:
    """A formula without its delimiters, in braces if it might look like words. Two amounts of dollars stay."""
    inner = next(group for group in match.groups() if group is not None)
    if match[4] and _PROSE_WORD.search(re.sub(_GROUP, "", inner)):
        return match[0]
    inner = " ".join(inner.split()).rstrip(".,")
    return f"{{{inner}}}" if re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2}|[&;]|, ", inner) else inner


def _trimmed(formula: str) -> str:
    """A formula without the brackets, dashes, remarks and one-letter words of the sentence around it."""
    formula = re.sub(r"^[)\]=*_,/ ]+|[-*/_=<(\[, ]+$", "", formula)
    opened = sum(map(formula.count, "(["))
    closed = sum(map(formula.count, ")]"))
    if opened > closed:
        formula = formula[1:] if formula.startswith(("(", "[")) else formula.rpartition("(")[0] or formula
    elif closed > opened:
        formula = formula.rstrip(")]")
    formula = _ARTICLES.sub("", formula.strip())
    if not re.search(_OR, formula):
        formula = _REMARK.sub("", formula)
    return formula[1:-1] if re.fullmatch(_GROUP, formula) else formula
