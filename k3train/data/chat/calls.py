"""Reads the tool calls of a reply from its tags and texts, and tells the sound ones from the malformed."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from k3train.data.chat.template import json_type

TAGS = ("tools", "call", "argument", "json")
_ATTRIBUTE = re.compile(r' (\w+)="([^"]*)"')
_HEADER = re.compile(rf"\w+(?:{_ATTRIBUTE.pattern})*")
# The element in which each may stand.
_PARENTS = {"tools": None, "call": "tools", "argument": "call", "json": "call"}


@dataclass
class WrittenCall:
    tool: str
    arguments: dict[str, Any] = field(default_factory=dict)
    text: str = ""  # All that the model wrote for it.
    error: str | None = None  # The first way in which it breaks the format.

    def __str__(self) -> str:
        if self.error:
            return f"{self.text} (malformed: {self.error})"
        return f"{self.tool}({json.dumps(self.arguments, ensure_ascii=False)})"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return value


class CallReader:
    """Takes what a reply has from the first tag of a call on. `on_call` gets each call as it ends.

    A fault outside any call, such as an argument that no call has opened, makes a malformed call with no tool.
    """

    def __init__(self, on_call: Callable[[WrittenCall], None]) -> None:
        self.calls: list[WrittenCall] = []
        self._on_call = on_call
        self._open_tags: list[str] = []
        self._call: WrittenCall | None = None
        self._attributes: dict[str, str] = {}  # Of the open argument.
        self._value = ""

    @property
    def is_active(self) -> bool:
        return bool(self._open_tags or self._call)

    def open(self, header: str, spelled: str) -> None:
        """Takes an opening tag: its text, and the same with its special tokens `spelled` out."""
        tag = header.partition(" ")[0]
        attributes = {k: v.replace("&quot;", '"').replace("&amp;", "&") for k, v in _ATTRIBUTE.findall(header)}
        parent = self._open_tags[-1] if self._open_tags else None
        if tag == "call":
            self._end_call(f"{parent} is not closed" if parent in ("call", "argument", "json") else None)
            parent = self._open_tags[-1] if self._open_tags else None
            self._call = WrittenCall(attributes.get("tool", ""))
            if not self._call.tool:
                self._fail("it names no tool")
        if tag not in TAGS:
            self._fail(f"there is no element {tag[:40]!r} in a call")
        elif parent != _PARENTS[tag]:
            self._fail(f"{tag} cannot stand in {parent or 'the reply'}")
        elif not _HEADER.fullmatch(header):
            self._fail(f"the attributes of {tag} cannot be read")
        if tag in TAGS:
            self._open_tags.append(tag)
            self._attributes = attributes
            self._value = ""
        self._note(spelled)

    def close(self, tag: str, spelled: str) -> None:
        innermost = self._open_tags[-1] if self._open_tags else None
        if tag != innermost:
            self._fail(
                f"{innermost} is not closed" if tag in self._open_tags else f"{tag[:40]!r} is closed but not open"
            )
        elif tag in ("argument", "json") and self._call:
            self._take_value(self._call, tag)
        self._note(spelled)
        while tag in self._open_tags:
            self._open_tags.pop()
        if tag in ("call", "tools"):
            self._end_call(None)

    def write(self, text: str, *, is_special: bool = False) -> None:
        """Takes text, or a special token that belongs to no tag."""
        if is_special:
            self._fail(f"it has a stray {text[:40]}")
        elif self._open_tags[-1:] in (["argument"], ["json"]):
            self._value += text
        elif text.strip():
            self._fail("it has text outside its arguments")
        self._note(text)

    def finish(self) -> None:
        """Ends the calls, as the reply ends or goes on to something else."""
        self._end_call(f"{self._open_tags[-1]} is not closed" if self._open_tags else None)
        self._open_tags.clear()

    def _take_value(self, call: WrittenCall, tag: str) -> None:
        kind = "object" if tag == "json" else self._attributes.get("type", "string")
        key = self._attributes.get("key")
        value: Any = self._value
        if kind != "string":
            try:
                value = json.loads(value, parse_constant=int, object_pairs_hook=_unique)  # int refuses NaN.
            except (ValueError, RecursionError):
                return self._fail(f"{key or 'json'} is not valid JSON")
        if json_type(value) != kind and (kind, type(value)) != ("integer", int):
            self._fail(f"{key or 'json'} is not of the type {kind[:40]}")
        elif tag == "json":
            call.arguments |= value
        elif key is None or key in call.arguments:
            self._fail("an argument has no key" if key is None else f"the argument {key[:40]} is given twice")
        else:
            call.arguments[key] = value

    def _fail(self, error: str) -> None:
        self._call = self._call or WrittenCall("")
        self._call.error = self._call.error or error

    def _note(self, text: str) -> None:
        if self._call:
            self._call.text += text

    def _end_call(self, error: str | None) -> None:
        if error:
            self._fail(error)
        self._open_tags = self._open_tags[:1] if self._open_tags[:1] == ["tools"] else []
        if self._call:
            self.calls.append(self._call)
            self._on_call(self._call)
            self._call = None
