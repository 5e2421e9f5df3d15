"""Parses an assistant's reply from its tokens, as they are generated.

K3's chat format is like XML, with special tokens for the brackets: ``<|open|>call tool="find"<|sep|>`` opens an
element, and ``<|close|>call<|sep|>`` closes it. The text between the two special tokens is called the tag's header. A
reply is an optional ``think``, a ``response``, and then any ``tools``, which holds the ``call`` elements.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from k3train.data.chat.template import json_type
from k3train.data.detokenizer import StreamingDetokenizer
from k3train.data.tokenizer import CLOSE, END_OF_MESSAGE, OPEN, SEPARATOR, Tokenizer

_CHANNEL_TAGS = ("think", "response", "message")
_CALL_TAGS = ("tools", "call", "argument", "json")
_ATTRIBUTE = re.compile(r' (\w+)="([^"]*)"')
# An element's name, and then any attributes.
_HEADER = re.compile(rf"\w+(?:{_ATTRIBUTE.pattern})*")
# For each of `_CALL_TAGS`, the element in which it may stand. None is the reply itself.
_PARENTS = {"tools": None, "call": "tools", "argument": "call", "json": "call"}


class ReplyParser:
    """A streaming parser that splits a reply into its thinking, its response and its tool calls.

    `show` is called with a channel (think, response or call) and that channel's next text. `thinking` says whether the
    prompt ended inside the thinking. A tag that breaks the format stays text in the thinking or the response, and makes
    a call invalid.
    """

    def __init__(self, tokenizer: Tokenizer, show: Callable[[str, str], None], *, thinking: bool) -> None:
        self._tokenizer = tokenizer
        self._show = show
        self._detokenizer = StreamingDetokenizer(tokenizer)
        self._channel = "think" if thinking else "response"
        self._tag: list[int] = []  # The tokens of an unfinished tag: from its open or close id, until its separator.
        self._has_responded = False  # After the response only calls can come, however their tags are spelled.
        self._texts = {"think": "", "response": ""}
        self._calls = CallReader(lambda call: show("call", str(call)))

    @property
    def is_thinking(self) -> bool:
        return self._channel == "think"

    def add(self, token: int) -> None:
        """Takes the reply's next token."""
        name = self._tokenizer.name_of(token)
        if name in (OPEN, CLOSE):
            self._flush()
            self._tag = [token]
        elif name == END_OF_MESSAGE or token == self._tokenizer.info.eos_id:
            self._flush()
        elif self._tag:
            self._tag.append(token)
            if name == SEPARATOR:
                self._read_tag()
        elif name and self._calls.is_active:
            self._flush()
            self._calls.write(name, is_special=True)
        else:
            self._write(self._detokenizer.add(token))

    def message(self) -> dict[str, Any]:
        """Ends the reply, and returns it as a message of OpenAI's chat API.

        Calls that break the format or are cut short are under ``invalid_tool_calls``, each with its text and its error.
        """
        self._flush()
        self._calls.finish()
        message: dict[str, Any] = {
            "role": "assistant",
            "content": self._texts["response"],
            "reasoning_content": self._texts["think"] or None,
            "tool_calls": [],
        }
        for number, call in enumerate(self._calls.calls, 1):
            arguments = call.text if call.error else json.dumps(call.arguments, ensure_ascii=False)
            entry = {
                "id": f"call_{number}",
                "type": "function",
                "function": {"name": call.tool, "arguments": arguments},
            }
            if call.error:
                message.setdefault("invalid_tool_calls", []).append(entry | {"error": call.error})
            else:
                message["tool_calls"].append(entry)
        return message

    def _read_tag(self) -> None:
        """Acts on the tag that has just ended: it switches the channel, belongs to a call, or is only text."""
        spelled = self._tokenizer.decode(self._tag)
        header = self._tokenizer.decode(self._tag[1:-1])
        opens = self._tokenizer.name_of(self._tag[0]) == OPEN
        self._tag = []
        tag = header.partition(" ")[0]
        if tag in _CHANNEL_TAGS:
            self._calls.finish()
            self._has_responded = tag == "response" and not opens
            self._channel = "think" if opens and tag == "think" else "response"
        elif tag in _CALL_TAGS or self._calls.is_active or (opens and self._has_responded):
            self._channel = "response"
            if opens:
                self._calls.open(header, spelled)
            else:
                self._calls.close(header, spelled)
        else:
            self._write(spelled)

    def _flush(self) -> None:
        """Writes out the text that the detokenizer holds back, and any unfinished tag."""
        self._write(self._detokenizer.flush())
        unfinished = self._tokenizer.decode(self._tag)
        self._tag = []
        if unfinished and self._calls.is_active:
            self._calls.write(unfinished, is_special=True)
        else:
            self._write(unfinished)

    def _write(self, text: str) -> None:
        if not text:
            return
        if self._calls.is_active:
            self._calls.write(text)
        else:
            self._texts[self._channel] += text
            self._show(self._channel, text)


@dataclass
class WrittenCall:
    """A tool call as a model wrote it, valid or not."""

    tool: str
    arguments: dict[str, Any] = field(default_factory=dict)
    text: str = ""  # All that the model wrote for it.
    error: str | None = None  # The first way in which it breaks the format.

    def __str__(self) -> str:
        if self.error:
            return f"{self.text} (malformed: {self.error})"
        return f"{self.tool}({json.dumps(self.arguments, ensure_ascii=False)})"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object, and refuses a repeated key."""
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("a key is given twice")
    return value


class CallReader:
    """A streaming parser for the part of a reply from its first tool tag on. `on_call` gets each call as it ends.

    An error outside any call, such as an argument that no call has opened, makes a malformed call with no tool.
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
        """Whether the reply is inside a tool element or a call, so that its text belongs here."""
        return bool(self._open_tags or self._call)

    @property
    def _innermost(self) -> str | None:
        return self._open_tags[-1] if self._open_tags else None

    def open(self, header: str, spelled: str) -> None:
        """Takes an opening tag. `header` is its name and attributes; `spelled` also has its special tokens."""
        tag = header.partition(" ")[0]
        attributes = {k: v.replace("&quot;", '"').replace("&amp;", "&") for k, v in _ATTRIBUTE.findall(header)}
        parent = self._innermost
        if tag == "call":
            self._end_call(f"{parent} is not closed" if parent in ("call", "argument", "json") else None)
            parent = self._innermost
            self._call = WrittenCall(attributes.get("tool", ""))
            if not self._call.tool:
                self._fail("it names no tool")
        if tag not in _CALL_TAGS:
            self._fail(f"there is no element {tag[:40]!r} in a call")
        elif parent != _PARENTS[tag]:
            self._fail(f"{tag} cannot stand in {parent or 'the reply'}")
        elif not _HEADER.fullmatch(header):
            self._fail(f"the attributes of {tag} cannot be read")
        if tag in _CALL_TAGS:
            self._open_tags.append(tag)
            self._attributes = attributes
            self._value = ""
        self._record_text(spelled)

    def close(self, tag: str, spelled: str) -> None:
        """Takes a closing tag, which also closes any elements inside it that are still open."""
        innermost = self._innermost
        if tag != innermost:
            self._fail(
                f"{innermost} is not closed" if tag in self._open_tags else f"{tag[:40]!r} is closed but not open"
            )
        elif tag in ("argument", "json") and self._call:
            self._take_value(self._call, tag)
        self._record_text(spelled)
        while tag in self._open_tags:
            self._open_tags.pop()
        if tag in ("call", "tools"):
            self._end_call(None)

    def write(self, text: str, *, is_special: bool = False) -> None:
        """Takes text, or a special token that belongs to no tag."""
        if is_special:
            self._fail(f"it has a stray {text[:40]}")
        elif self._innermost in ("argument", "json"):
            self._value += text
        elif text.strip():
            self._fail("it has text outside its arguments")
        self._record_text(text)

    def finish(self) -> None:
        """Ends any open call, because the reply ends or goes on with something else."""
        self._end_call(f"{self._open_tags[-1]} is not closed" if self._open_tags else None)
        self._open_tags.clear()

    def _take_value(self, call: WrittenCall, tag: str) -> None:
        """Parses the text of a finished ``argument`` or ``json`` element, and adds it to the call's arguments."""
        kind = "object" if tag == "json" else self._attributes.get("type", "string")
        key = self._attributes.get("key")
        value: Any = self._value
        if kind != "string":
            try:
                # `parse_constant` is called for NaN and Infinity, which are not JSON. `int` raises for them.
                value = json.loads(value, parse_constant=int, object_pairs_hook=_unique)
            except (ValueError, RecursionError):
                self._fail(f"{key or 'json'} is not valid JSON")
                return
        has_right_type = json_type(value) == kind or (kind == "integer" and type(value) is int)
        if not has_right_type:
            self._fail(f"{key or 'json'} is not of the type {kind[:40]}")
        elif tag == "json":
            call.arguments |= value
        elif key is None:
            self._fail("an argument has no key")
        elif key in call.arguments:
            self._fail(f"the argument {key[:40]} is given twice")
        else:
            call.arguments[key] = value

    def _fail(self, error: str) -> None:
        """Marks the current call as malformed. Its first error is the one that is kept."""
        self._call = self._call or WrittenCall("")
        self._call.error = self._call.error or error

    def _record_text(self, text: str) -> None:
        if self._call:
            self._call.text += text

    def _end_call(self, error: str | None) -> None:
        if error:
            self._fail(error)
        # Only the enclosing ``tools`` element stays open.
        self._open_tags = self._open_tags[:1] if self._open_tags[:1] == ["tools"] else []
        if self._call:
            self.calls.append(self._call)
            self._on_call(self._call)
            self._call = None
