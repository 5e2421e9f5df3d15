"""The `Conversation` type, and its rendering in K3's chat format. docs/chat.md shows the format."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from k3train.data.prepare.records import Media, Untrained
from k3train.data.tokenizer import CLOSE, END_OF_MESSAGE, OPEN, SEPARATOR, Tokenizer
from k3train.errors import InputError

_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}


@dataclass(frozen=True)
class ToolCall:
    """A call that an assistant message makes."""

    tool: str
    arguments: dict[str, Any] | str  # A string is arguments that are not valid JSON.
    id: Any = None
    is_masked: bool = False  # Keeps it out of the loss, even in a reply that is trained on.


@dataclass
class Message:
    """One turn of a conversation, whatever dialect it was written in."""

    role: str  # system, user, assistant or tool
    content: list[str | Media | Untrained]
    name: str | None = None  # The speaker's, or the tool's.
    index: int = 0  # For a tool's result: the number, from 1, of the call that it answers.
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)  # The tools that a system message declares mid-conversation.
    trained: bool = False  # Whether the loss covers it.
    masks_reasoning: bool = False  # Keeps the reasoning out of the loss, even if the rest is trained on.
    call_id: Any = None  # For a tool's result: the id of the call that it answers.
    number: int = 0  # Its position in its record, from 1, for error messages.


@dataclass
class Conversation:
    """Messages, and the options that the chat format turns into system messages, called option messages."""

    messages: list[Message]
    tools: list[Any] = field(default_factory=list)
    thinking: bool | None = None  # None means that it thinks if any message has reasoning.
    effort: str = "max"  # The thinking effort: low, high or max.
    tool_choice: str | None = None  # required or none
    response_format: str | None = None  # json_object or json_schema
    schema: Any = None  # For the response format json_schema.
    declares_options: bool = True  # False if it continues tokens that already have the thinking effort's message.

    @property
    def thinks(self) -> bool:
        return any(message.reasoning for message in self.messages) if self.thinking is None else self.thinking


def check_chat_tokens(tokenizer: Tokenizer) -> None:
    """Raises `InputError` unless the tokenizer has the special tokens of the chat format."""
    if missing := [name for name in (OPEN, CLOSE, SEPARATOR, END_OF_MESSAGE) if name not in tokenizer.special]:
        raise InputError(
            f"K3's chat format needs the special tokens {', '.join(missing)}, which the tokenizer "
            f"{tokenizer.info.name} lacks. Use K3's own, or bytes."
        )


class RenderedChat:
    """Renders a conversation into `pieces`: texts, special ids and images, each with whether the loss covers it.

    Each text is to be tokenized alone. The loss covers what the model would generate. With `prompt`, the pieces end
    where the generation of the next reply starts. `special` has the tokenizer's special ids, and `wording` has the text
    of each option message, both by name.
    """

    def __init__(
        self, conversation: Conversation, special: Mapping[str, int], wording: Mapping[str, str], *, prompt: bool
    ) -> None:
        self.pieces: list[tuple[str | int | Media, bool]] = []
        self.options: set[str] = set()  # The names of the option messages that it holds.
        self._special = special
        self._wording = wording
        self._trained = False
        self._results = 0  # How many tool results have come since the last reply.
        self._thinks = conversation.thinks
        messages = conversation.messages
        if conversation.tools:
            self._add_option("tool-declare", _sorted_json(conversation.tools))
        if self._thinks and conversation.declares_options:
            self._add_option("thinking-effort", conversation.effort)
        # The messages for the tool choice and the response format go just before the reply that they apply to.
        reply = len(messages) if prompt else _reply_to_options(conversation)
        self._add_messages(messages[:reply])
        if conversation.tool_choice:
            self._add_option(f"tool-choice {conversation.tool_choice}")
        if conversation.response_format:
            self._add_option(f"response-format {conversation.response_format}", _sorted_json(conversation.schema))
        self._add_messages(messages[reply:])
        if prompt:
            self._begin_reply(None)

    def _add(self, pieces: Iterable[str | int | Media | Untrained]) -> None:
        for piece in pieces:
            if isinstance(piece, Untrained):
                self.pieces.append((str(piece.content), False))
            elif piece != "":
                self.pieces.append((piece, self._trained and not isinstance(piece, Media)))

    def _open(self, tag: str, **attributes: object) -> None:
        self._add([self._special[OPEN], tag])
        for name, value in attributes.items():
            if value is not None:
                self._add([f" {name}", '="', str(value).replace("&", "&amp;").replace('"', "&quot;"), '"'])
        self._add([self._special[SEPARATOR]])

    def _close(self, tag: str) -> None:
        self._add([self._special[CLOSE], tag, self._special[SEPARATOR]])

    @contextmanager
    def _element(self, tag: str, **attributes: object) -> Iterator[None]:
        self._open(tag, **attributes)
        yield
        self._close(tag)

    @contextmanager
    def _masked(self, is_masked: bool) -> Iterator[None]:
        """Keeps what is added inside the block out of the loss, if `is_masked`."""
        trained = self._trained
        self._trained = trained and not is_masked
        yield
        self._trained = trained

    def _add_turn(self, body: Iterable[str | Media | Untrained], **attributes: object) -> None:
        with self._element("message", **attributes):
            self._add(body)
        self._add([self._special[END_OF_MESSAGE]])

    def _add_option(self, name: str, value: str = "") -> None:
        """Adds the option message `name`, with `value` in place of the ``{}`` in its wording."""
        self.options.add(name)
        self._add_turn([self._wording[name].replace("{}", value)], role="system", type=name.partition(" ")[0])

    def _add_messages(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if message.role == "assistant":
                self._add_reply(message)
                self._results = 0
            elif message.role == "tool":
                self._results += 1
                self._add_turn(message.content, role="tool", tool=message.name, index=self._results)
            else:
                if any(message.content) or not message.tools:
                    self._add_turn(message.content, role=message.role, name=message.name)
                if message.tools:
                    self._add_option("tool-declare (mid-conversation)", _sorted_json(message.tools))

    def _begin_reply(self, name: str | None) -> None:
        self._open("message", role="assistant", name=name)
        self._open("think" if self._thinks else "response")

    def _add_reply(self, message: Message) -> None:
        """Adds an assistant message: its thinking, its response, and then any calls."""
        self._begin_reply(message.name)
        self._trained = message.trained
        if self._thinks:
            with self._masked(message.masks_reasoning):
                self._add([message.reasoning or ""])
                self._close("think")
            self._open("response")
        self._add(message.content)
        self._close("response")
        if message.calls:
            with self._masked(all(call.is_masked for call in message.calls)), self._element("tools"):
                for index, call in enumerate(message.calls, 1):
                    with self._masked(call.is_masked), self._element("call", tool=call.tool, index=index):
                        self._add_arguments(call.arguments)
        self._close("message")
        self._add([self._special[END_OF_MESSAGE]])
        self._trained = False

    def _add_arguments(self, arguments: dict[str, Any] | str) -> None:
        if isinstance(arguments, str):
            # Arguments that are not valid JSON stay in the context, but the model is not taught to write them.
            with self._masked(True), self._element("json", type="object"):
                self._add([arguments])
            return
        for key, value in arguments.items():
            with self._element("argument", key=key, type=json_type(value)):
                self._add([value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)])


def json_type(value: Any) -> str:
    """Returns the name that the chat format gives to the type of an argument."""
    return _JSON_TYPES.get(type(value), "null")


def _sorted_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def _reply_to_options(conversation: Conversation) -> int:
    """Returns the index of the reply that ``tool_choice`` and ``response_format`` apply to.

    That is the last reply or, if a call is required, the last that makes one.
    """
    replies = [index for index, message in enumerate(conversation.messages) if message.role == "assistant"]
    calling = [index for index in replies if conversation.messages[index].calls]
    return (calling if calling and conversation.tool_choice == "required" else replies)[-1]
