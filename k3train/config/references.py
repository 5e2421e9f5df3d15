"""The ``${…}`` that a config may use, and a bound on the work of expanding them, found before any of it is done."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from k3train.config.private import is_sensitive
from k3train.errors import InputError

SETTING = r"\$\{\s*[\w.\[\]-]+\s*\}"
VARIABLE_START = r"\$\{\s*oc\.env\s*:"
FORMS = (
    "Write ${section.key} for another setting, ${oc.env:NAME} or ${oc.env:NAME,default} for an environment variable, "
    "or \\${ for the characters themselves."
)
_START = re.compile(r"(?<!\\)(\\*)\$\{")
_NESTED_DEFAULTS = 4
_MAX_DEPTH = 40
_MAX_CHARACTERS = 16 << 20
# A config may expand to this many values and references, and to a multiple of those that are written in it.
_FREE_STEPS = 5000
_GROWTH = 5

Path = tuple[str | int, ...]


def _allowed(levels: int) -> str:
    """OmegaConf's other resolvers, and keys that are computed, would make references that cannot be counted."""
    if not levels:
        return SETTING
    argument = rf"""(?:[^{{}}'"$]|\$(?!\{{)|'[^'{{}}]*'|"[^"{{}}]*"|(?<!\\)(?:{_allowed(levels - 1)}))*+"""
    return rf"{SETTING}|{VARIABLE_START}{argument}\}}"


_REFERENCE = re.compile(_allowed(_NESTED_DEFAULTS))


def references_in(key: str, text: str) -> Iterator[re.Match[str]]:
    """The outermost ones that are not escaped."""
    position = 0
    while start := _START.search(text, position):
        position = start.end()
        if len(start[1]) % 2 == 0:
            if not (reference := _REFERENCE.match(text, start.end(1))):
                raise InputError(f"{key} has a ${{…}} of a kind that a config cannot use. {FORMS}")
            yield reference
            position = reference.end()


@dataclass(frozen=True)
class _Size:
    steps: int
    characters: int

    def __add__(self, other: _Size) -> _Size:
        return _Size(self.steps + other.steps, self.characters + other.characters)


class Expansion:
    """Measures each value of a config once, so its own time is linear in the config's length."""

    def __init__(self, tree: dict[str, Any]) -> None:
        self._tree = tree
        self._sizes: dict[Path, _Size] = {}
        self._open: list[Path] = []
        self._written = 0

    def check(self) -> None:
        total = self._size((), self._tree)
        if total.steps > _FREE_STEPS + _GROWTH * self._written or total.characters > _MAX_CHARACTERS:
            settings = [path for path in self._sizes if len(path) > 1]
            largest = max(settings, key=lambda path: self._sizes[path].steps + self._sizes[path].characters)
            raise InputError(
                f"{_key(largest)}: its ${{…}} references expand to more than a config may hold. Do they refer to "
                "each other many times over?"
            )

    def _size(self, path: Path, value: Any) -> _Size:
        if path in self._sizes:
            return self._sizes[path]
        if path in self._open:
            raise InputError(f"{_key(self._open[-1])}: its ${{…}} references go in a circle")
        if len(self._open) > _MAX_DEPTH:
            raise InputError(f"{_key(path)}: the ${{…}} references that lead to it are nested too deeply")
        self._open.append(path)
        self._written += 1
        size = _Size(1, 0)
        if isinstance(value, str):
            size += self._size_of_text(path, value)
        elif isinstance(value, dict | list):
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                size += self._size((*path, name), item) + _Size(0, len(str(name)))
        self._sizes[self._open.pop()] = size
        return size

    def _size_of_text(self, path: Path, text: str) -> _Size:
        size = _Size(0, len(text))
        for reference in references_in(_key(path), text):
            for name in re.findall(rf"{VARIABLE_START}\s*([\w.-]*)", reference[0]):
                size += _Size(0, len(os.environ.get(name, "")))
            for setting in re.findall(SETTING, reference[0]):
                self._written += 1
                size += self._size(*self._target(path, setting)) + _Size(1, 0)
        return size

    def _target(self, source: Path, setting: str) -> tuple[Path, Any]:
        """What a reference names. If its key leads through another reference, all of that one."""
        key = setting[2:-1].strip()
        dots = len(key) - len(key.lstrip("."))
        path: Path = ()
        value: Any = self._tree
        for name in (*(source[:-dots] if dots else ()), *re.findall(r"[\w-]+", key)):
            if isinstance(value, str) and "${" in value:
                break
            try:
                slot = range(len(value))[int(name)] if isinstance(value, list) else name
                value = value[slot]
            except (LookupError, TypeError, ValueError):
                quoted = "a ${…} in it" if is_sensitive(_key(source)) else setting
                raise InputError(f"{_key(source)}: {quoted} names no setting that the config gives. {FORMS}") from None
            path = (*path, slot)
        return path, value


def _key(path: Path) -> str:
    return ".".join(map(str, path))
