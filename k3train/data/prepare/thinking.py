"""Separates the thinking that a reply has in its text from its response."""

from __future__ import annotations

import re
from collections.abc import Iterable

from k3train.data.prepare.records import BrokenRecord

_OPENER = "<think>"
_CLOSER = "</think>"


def split_thinking(text: str) -> tuple[str, str]:
    """The thinking at the start of a text, and the rest.

    The opening tag may be missing, since many servers put it into the prompt. A tag that the text only mentions stays.
    """
    thought, closer, rest = text.partition(_CLOSER)
    if text.lstrip().startswith(_OPENER):
        if not closer:
            raise BrokenRecord(f"{_OPENER} is never closed by {_CLOSER}")
        thought = thought.lstrip().removeprefix(_OPENER)
    elif not closer or _is_mention(thought, rest):
        return "", text
    return thought.strip(), rest.lstrip("\r\n")


def _is_mention(before: str, after: str) -> bool:
    """Whether a closing tag between these texts is in a sentence, in quotes or in code."""
    if _OPENER in before or before.count("```") % 2:
        return True
    if not before.strip():
        return bool(re.match(r" +[a-z]", after))
    ends_sentence = re.search(r"[\n.!?。][ \t]*\Z", before[-16:])
    return not ends_sentence and before[-1] in " \t`*_\"'“‘(["


def joined_thoughts(thoughts: Iterable[str | None]) -> str | None:
    """One text of all the thinking of a reply. What is given in two ways counts once."""
    kept: dict[str, str] = {}
    for thought in filter(None, thoughts):
        if thought.lstrip().startswith(_OPENER) and thought.rstrip().endswith(_CLOSER):
            thought = split_thinking(thought)[0]
        if thought.strip():
            kept.setdefault(" ".join(thought.split()), thought)
    return "\n\n".join(kept.values()) or None
