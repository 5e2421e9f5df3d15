"""Reads an assistant's reply from its tokens, as they come."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from k3train.data.decoding import TextStream
from k3train.data.tokenizer import CLOSE, END_OF_MESSAGE, OPEN, SEPARATOR, Tokenizer

_ATTRIBUTE = re.compile(r' (\w+)="([^"]*)"')
_TAGS = ("think", "response", "tools", "call", "argument", "json", "message")


class Reply:
    """`show` gets a channel (think, response or call) and its next text. What breaks the format stays as text."""

    def __init__(self, tokenizer: Tokenizer, show: Callable[[str, str], None], *, thinking: bool) -> None:
        self._tokenizer, self._show, self._stream = tokenizer, show, TextStream(tokenizer)
        self._inside = "think" if thinking else "response"
        self._tag: list[int] = []  # From an open or close id, while its separator has not come.
        self._texts = {"think": "", "response": "", "argument": "", "json": ""}
        self._calls: list[dict[str, str]] = []
        self._call: tuple[str, dict[str, Any]] | None = None
        self._argument: dict[str, str] = {}

    @property
    def is_thinking(self) -> bool:
        return self._inside == "think"

    def add(self, token: int) -> None:
        name = self._tokenizer.name_of(token)
        if name in (OPEN, CLOSE):
            self._flush()
            self._tag = [token]
        elif name == END_OF_MESSAGE or token == self._tokenizer.info.eos_id:
            self._flush()
        elif not self._tag:
            self._write(self._stream.add(token))
        elif name != SEPARATOR:
            self._tag.append(token)
        else:
            tag, self._tag = [*self._tag, token], []
            header = self._tokenizer.decode(tag[1:-1])
            if header.partition(" ")[0] not in _TAGS:
                self._write(self._tokenizer.decode(tag))
            elif self._tokenizer.name_of(tag[0]) == OPEN:
                self._open(header)
            else:
                self._close(header)

    def message(self) -> dict[str, Any]:
        """In OpenAI's form, after the last token. A call that was cut short is in it as far as it came."""
        self._flush()
        self._close("call")
        calls = [{"id": f"call_{n}", "type": "function", "function": call} for n, call in enumerate(self._calls, 1)]
        texts = {"content": self._texts["response"], "reasoning_content": self._texts["think"] or None}
        return {"role": "assistant", **texts, "tool_calls": calls}

    def _flush(self) -> None:
        self._write(self._stream.flush() + self._tokenizer.decode(self._tag))
        self._tag = []

    def _write(self, text: str) -> None:
        self._texts[self._inside] += text
        if text and self._inside in ("think", "response"):
            self._show(self._inside, text)

    def _open(self, header: str) -> None:
        tag = header.partition(" ")[0]
        attributes = {k: v.replace("&quot;", '"').replace("&amp;", "&") for k, v in _ATTRIBUTE.findall(header)}
        self._close("call" if tag == "call" else "argument")  # Whatever was left open.
        self._inside = tag if tag == "think" or (self._call and tag in self._texts) else "response"
        if tag == "call":
            self._call = attributes.get("tool", ""), {}
        elif tag == "argument":
            self._argument = attributes

    def _close(self, tag: str) -> None:
        if self._call and self._inside == "argument":
            value, self._texts["argument"] = self._texts["argument"], ""
            if self._argument.get("type", "string") != "string":
                with suppress(ValueError, RecursionError):
                    value = json.loads(value)
            self._call[1][self._argument.get("key", "")] = value
        if self._call and tag == "call":
            (name, arguments), self._call = self._call, None
            text, self._texts["json"] = self._texts["json"] or json.dumps(arguments, ensure_ascii=False), ""
            self._calls.append({"name": name, "arguments": text})
            self._show("call", f"{name}({text})")
        self._inside = "response"
