"""The syntax of the ``${…}`` references that a config may use, and a limit on what they may expand to.

A few lines that refer to each other can expand to gigabytes, so the size is worked out before anything is expanded.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from k3train.config.private import is_sensitive
from k3train.errors import InputError

# Matches a reference to another setting, such as ${run.name} or ${data.sources[0]}.
SETTING = r"\$\{\s*[\w.\[\]-]+\s*\}"
VARIABLE_START = r"\$\{\s*oc\.env\s*:"
SYNTAX_HINT = (
    "Write ${section.key} for another setting, ${oc.env:NAME} or ${oc.env:NAME,default} for an environment variable, "
    "or \\${ for the characters themselves."
)
# Matches any ${ with the backslashes before it. An odd number of them escapes it.
_START = re.compile(r"(?<!\\)(\\*)\$\{")
_NESTED_DEFAULTS = 4
_MAX_DEPTH = 40
_MAX_CHARACTERS = 16 << 20
# A config may expand to this many values and references, and to a multiple of those that are written in it.
_FREE_STEPS = 5000
_GROWTH = 5

_KeyPath = tuple[str | int, ...]


def _reference_pattern(levels: int) -> str:
    """Returns the pattern of an allowed reference, whose defaults may nest `levels` deep.

    OmegaConf's other resolvers and computed keys are left out, because their size could not be worked out in advance.
    """
    if not levels:
        return SETTING
    # A variable's name and default are made of plain characters, a $ that opens nothing, quoted text without braces,
    # and nested references.
    argument = rf"""(?:[^{{}}'"$]|\$(?!\{{)|'[^'{{}}]*'|"[^"{{}}]*"|(?<!\\)(?:{_reference_pattern(levels - 1)}))*+"""
    return rf"{SETTING}|{VARIABLE_START}{argument}\}}"


_REFERENCE = re.compile(_reference_pattern(_NESTED_DEFAULTS))


def references_in(key: str, text: str) -> Iterator[re.Match[str]]:
    """Yields the outermost references that are not escaped, and refuses any of a kind that is not allowed."""
    position = 0
    while start := _START.search(text, position):
        position = start.end()
        if len(start[1]) % 2 == 0:
            reference = _REFERENCE.match(text, start.end(1))
            if not reference:
                raise InputError(f"{key} has a ${{…}} of a kind that a config cannot use. {SYNTAX_HINT}")
            yield reference
            position = reference.end()


@dataclass(frozen=True)
class _Size:
    """What a value expands to: the number of values and references to visit, and the length of the text."""

    steps: int
    characters: int

    def __add__(self, other: _Size) -> _Size:
        return _Size(self.steps + other.steps, self.characters + other.characters)


class ExpansionLimit:
    """Works out what a config would expand to. It measures each value once, so it takes linear time."""

    def __init__(self, tree: dict[str, Any]) -> None:
        self._tree = tree
        self._sizes: dict[_KeyPath, _Size] = {}
        self._in_progress: list[_KeyPath] = []
        self._written = 0  # The number of values and references in the config as it is written.

    def check(self) -> None:
        """Refuses references that expand too far, nest too deeply, form a circle or name no setting."""
        total = self._size((), self._tree)
        if total.steps > _FREE_STEPS + _GROWTH * self._written or total.characters > _MAX_CHARACTERS:
            settings = [path for path in self._sizes if len(path) > 1]
            largest = max(settings, key=lambda path: self._sizes[path].steps + self._sizes[path].characters)
            raise InputError(
                f"{_key(largest)}: its ${{…}} references expand to more than a config may hold. Do they refer to "
                "each other many times over?"
            )

    def _size(self, path: _KeyPath, value: Any) -> _Size:
        """Returns what the `value` at `path` expands to."""
        if path in self._sizes:
            return self._sizes[path]
        if path in self._in_progress:
            raise InputError(f"{_key(self._in_progress[-1])}: its ${{…}} references go in a circle")
        if len(self._in_progress) > _MAX_DEPTH:
            raise InputError(f"{_key(path)}: the ${{…}} references that lead to it are nested too deeply")
        self._in_progress.append(path)
        self._written += 1
        size = _Size(1, 0)
        if isinstance(value, str):
            size += self._size_of_text(path, value)
        elif isinstance(value, dict | list):
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                size += self._size((*path, name), item) + _Size(0, len(str(name)))
        self._sizes[self._in_progress.pop()] = size
        return size

    def _size_of_text(self, path: _KeyPath, text: str) -> _Size:
        size = _Size(0, len(text))
        for reference in references_in(_key(path), text):
            for name in re.findall(rf"{VARIABLE_START}\s*([\w.-]*)", reference[0]):
                size += _Size(0, len(os.environ.get(name, "")))
            for setting in re.findall(SETTING, reference[0]):
                self._written += 1
                size += self._size(*self._target(path, setting)) + _Size(1, 0)
        return size

    def _target(self, source: _KeyPath, setting: str) -> tuple[_KeyPath, Any]:
        """Returns the path and the value of the setting that a reference names.

        If the key leads through another reference, that reference is returned whole.
        """
        key = setting[2:-1].strip()
        # Leading dots make a key relative: one is the section of `source`, and each further one goes up a level.
        dots = len(key) - len(key.lstrip("."))
        path: _KeyPath = ()
        value: Any = self._tree
        for name in (*(source[:-dots] if dots else ()), *re.findall(r"[\w-]+", key)):
            if isinstance(value, str) and "${" in value:
                break
            try:
                # Indexing a range checks the index, and makes a negative one positive.
                slot = range(len(value))[int(name)] if isinstance(value, list) else name
                value = value[slot]
            except (LookupError, TypeError, ValueError):
                quoted = "a ${…} in it" if is_sensitive(_key(source)) else setting
                raise InputError(
                    f"{_key(source)}: {quoted} names no setting that the config gives. {SYNTAX_HINT}"
                ) from None
            path = (*path, slot)
        return path, value


def _key(path: _KeyPath) -> str:
    return ".".join(map(str, path))
