"""Reads an assistant's reply from its tokens, as they come."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from k3train.data.chat.calls import TAGS, CallReader
from k3train.data.detokenizer import StreamingDetokenizer
from k3train.data.tokenizer import CLOSE, END_OF_MESSAGE, OPEN, SEPARATOR, Tokenizer

_CHANNEL_TAGS = ("think", "response", "message")


class ReplyParser:
    """A reply that is being read. `show` gets a channel (think, response or call) and its next text.

    What breaks the format in the thinking or the response stays as text. What breaks it in a call makes that invalid.
    """

    def __init__(self, tokenizer: Tokenizer, show: Callable[[str, str], None], *, thinking: bool) -> None:
        self._tokenizer = tokenizer
        self._show = show
        self._stream = StreamingDetokenizer(tokenizer)
        self._channel = "think" if thinking else "response"
        self._tag: list[int] = []  # From an open or close id, while its separator has not come.
        self._has_responded = False  # After the response only calls can come, however their tags are spelled.
        self._texts = {"think": "", "response": ""}
        self._calls = CallReader(lambda call: show("call", str(call)))

    @property
    def is_thinking(self) -> bool:
        return self._channel == "think"

    def add(self, token: int) -> None:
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
            self._write(self._stream.add(token))

    def message(self) -> dict[str, Any]:
        """The reply in OpenAI's form, after its last token.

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
        spelled = self._tokenizer.decode(self._tag)
        header = self._tokenizer.decode(self._tag[1:-1])
        opens = self._tokenizer.name_of(self._tag[0]) == OPEN
        self._tag = []
        tag = header.partition(" ")[0]
        if tag in _CHANNEL_TAGS:
            self._calls.finish()
            self._has_responded = tag == "response" and not opens
            self._channel = "think" if opens and tag == "think" else "response"
        elif tag in TAGS or self._calls.is_active or (opens and self._has_responded):
            self._channel = "response"
            (self._calls.open if opens else self._calls.close)(header, spelled)
        else:
            self._write(spelled)

    def _flush(self) -> None:
        self._write(self._stream.flush())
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
