"""Settings whose text is completed only where it is used, so that no secret is saved.

Such *deferred* text names environment variables as ``${oc.env:NAME}``, or has *markers*: random placeholders such as
``<private:5f0c19ab>``, which stand for private values that are stored apart from the config (see `private.py`).
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from k3train.errors import InputError, some

MARKER = re.compile(r"<private:[0-9a-f]{8}>")
# As in OmegaConf, an odd number of backslashes escapes the variable, and each pair of them stands for one backslash.
VARIABLE = re.compile(
    r"(?<!\\)(?P<backslashes>\\*)(?P<written>\$\{\s*oc\.env:\s*(?P<name>[\w.-]+)\s*(?:,(?P<default>[^{}$]*))?\})"
)
# Matches shell text up to the first quote that is not closed.
_CLOSED_SHELL_TEXT = re.compile(r"""(?:[^'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")*+""", re.DOTALL)


def map_texts(key: str, value: Any, change: Callable[[str, str], Any]) -> Any:
    """Returns a copy of the nested `value` at `key`, with each string replaced by ``change(dotted_key, string)``."""
    prefix = f"{key}." if key else ""
    if isinstance(value, dict):
        return {name: map_texts(f"{prefix}{name}", item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_texts(f"{prefix}{index}", item, change) for index, item in enumerate(value))
    return change(key, value) if isinstance(value, str) else value


def texts_in(key: str, value: Any) -> dict[str, str]:
    """Returns each string in the nested `value` at `key`, by its dotted key."""
    found: dict[str, str] = {}
    map_texts(key, value, found.setdefault)
    return found


def variables_in(text: str) -> Iterator[re.Match[str]]:
    """Yields each ``${oc.env:…}`` in the text that is not escaped."""
    return (match for match in VARIABLE.finditer(text) if not _is_escaped(match))


def is_deferred(text: str) -> bool:
    """Whether the text names a variable or has a marker."""
    return bool(MARKER.search(text)) or any(variables_in(text))


def default_of(written: str) -> str | None:
    """Returns the value of what follows the comma in ``${oc.env:NAME,default}``."""
    text = written.strip()
    if quoted := re.fullmatch(r"""(['"])(.*)\1""", text, re.DOTALL):
        return quoted[2]
    return None if text.lower() == "null" else text


def check_complete(key: str, value: Any) -> None:
    """Refuses a setting with a variable that is not set, or with a private value that this user does not have."""
    texts = texts_in(key, value)
    problems = [
        f"{name} needs the environment variable {match['name']}, which is not set. Export it."
        for name, text in texts.items()
        for match in variables_in(text)
        if match["default"] is None and match["name"] not in os.environ
    ]
    if missing := [name for name, text in texts.items() if MARKER.search(text)]:
        problems.append(
            f"{some(missing, 20)}: the value is private to the user who gave it, and stays in that run's directory. "
            f"Give it again, as in {missing[0]}=VALUE."
        )
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))


def resolved(key: str, value: Any) -> Any:
    """Returns a setting with its environment variables filled in. The result must never be saved."""
    check_complete(key, value)
    return map_texts(key, value, lambda _, text: _filled(text))


def quotable_values(key: str, value: Any) -> dict[str, str]:
    """Returns what another program's error might quote of a setting, for `secrets.without_values` to remove.

    That is each resolved string by its key, and each variable's value by ``$NAME``.
    """
    names = [match["name"] for text in texts_in(key, value).values() for match in variables_in(text)]
    return {f"${name}": os.environ.get(name, "") for name in names} | texts_in(key, resolved(key, value))


def for_the_shell(line: str) -> str:
    """Rewrites each ``${oc.env:NAME}`` in a shell line as the shell's own expansion, quoted as one word.

    The shell then reads the variable itself, so that no value is written down or run as a command.
    """

    def expansion(match: re.Match[str]) -> str:
        if _is_escaped(match):
            return match[0]
        # The shell's ${NAME?} fails if NAME is not set, and its ${NAME-default} gives the default.
        if match["default"] is None:
            word = f"${{{match['name']}?}}"
        else:
            word = f"${{{match['name']}-{default_of(match['default']) or ''}}}"
        # The expansion must end up in double quotes. Inside single quotes, those are closed and then reopened.
        open_quote = _CLOSED_SHELL_TEXT.sub("", line[: match.start()], count=1)[:1]
        return match["backslashes"] + {"": f'"{word}"', '"': word, "'": f"'\"{word}\"'"}[open_quote]

    return VARIABLE.sub(expansion, line)


def _is_escaped(match: re.Match[str]) -> bool:
    return len(match["backslashes"]) % 2 == 1


def _filled(text: str) -> str | None:
    """Fills in the variables of one string. It gives None if the string is one variable whose default is null."""

    def value_of(match: re.Match[str]) -> str | None:
        return os.environ[match["name"]] if match["name"] in os.environ else default_of(match["default"])

    def replacement(match: re.Match[str]) -> str:
        backslashes = "\\" * (len(match["backslashes"]) // 2)
        return backslashes + (match["written"] if _is_escaped(match) else value_of(match) or "")

    whole = VARIABLE.fullmatch(text)
    if whole and not whole["backslashes"]:
        return value_of(whole)
    return VARIABLE.sub(replacement, text)
