"""Makes a `Conversation` of a record's messages, with replies whole, results in order and pictures in place."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from k3train.data.chat.template import Conversation, Message
from k3train.data.prepare.dialects import CALLING, REPLY_ROLES, SYSTEM_FIELDS, THINKING
from k3train.data.prepare.media import ListedMedia, is_placeholder
from k3train.data.prepare.messages import read_messages
from k3train.data.prepare.options import read_options
from k3train.data.prepare.records import BrokenRecord, Fields, Media, Untrained, shown
from k3train.data.prepare.thinking import joined_thoughts
from k3train.data.prepare.tools import read_tools, without_padded_arguments, written_tools
from k3train.data.prepare.tracking import TrackedObject


def read_conversation(listed: Any, values: dict[str, Any], fields: Fields) -> Conversation:
    """The conversation of a list of messages, with the options among `values`."""
    record = TrackedObject(values)
    return conversation_of(read_messages(listed, record, "messages", fields), record, fields)


def conversation_of(given: list[Message], record: TrackedObject, fields: Fields) -> Conversation:
    messages: list[Message] = []
    for message in given:
        with _naming(message):
            _append(messages, message)
    for message in messages:
        if message.role == THINKING:
            message.role = "assistant"
    _place_media(messages, record, fields)
    conversation = Conversation([*_system_message(messages, record, fields), *messages], read_tools(record))
    tools = [*conversation.tools, *(tool for message in messages for tool in message.tools)]
    for message in messages:
        message.calls = [without_padded_arguments(call, tools) for call in message.calls]
    read_options(conversation, record)
    return conversation


@contextmanager
def _naming(message: Message) -> Iterator[None]:
    try:
        yield
    except BrokenRecord as error:
        raise BrokenRecord(f"message {message.number}: {error}") from None


def _append(messages: list[Message], message: Message) -> None:
    """Adds a message, or joins it to the reply of which it is a piece."""
    if message.role == "tool":
        _insert_result(messages, message)
        return
    last = messages[-1] if messages else None
    is_reply = message.role in REPLY_ROLES
    if message.role == CALLING:
        message.name = None  # That is the name of a function, and not the speaker's.
    if last and ((last.role == THINKING and is_reply) or (last.role == "assistant" and message.role == CALLING)):
        if last.trained != message.trained:
            _mask_pieces(message if last.trained else last)
        last.role = message.role
        last.name = last.name or message.name
        last.calls += message.calls
        last.content += message.content
        last.reasoning = joined_thoughts([last.reasoning, message.reasoning])
        last.masks_reasoning = last.masks_reasoning or message.masks_reasoning
        last.trained = last.trained or message.trained
    else:
        messages.append(message)
    if messages[-1].role == CALLING:
        messages[-1].role = "assistant"


def _mask_pieces(message: Message) -> None:
    """Keeps all that a message has out of the loss, before it joins one that is trained on."""
    message.content = [Untrained(part) if isinstance(part, str) else part for part in message.content]
    message.calls = [replace(call, is_masked=True) for call in message.calls]
    message.masks_reasoning = bool(message.reasoning)


def _insert_result(messages: list[Message], result: Message) -> None:
    """Puts a tool's result among its neighbours in the order of the calls. It finds its call by id, name or turn."""
    first = next((index + 1 for index in reversed(range(len(messages))) if messages[index].role != "tool"), 0)
    answered = [message.index for message in messages[first:]]
    caller = messages[first - 1] if first else Message("", [])
    if not caller.calls:
        written = written_tools("".join(part for part in caller.content if isinstance(part, str)))
        result.name = result.name or next(iter(written[len(answered) :]), None)
        if result.name is None:
            raise BrokenRecord("a tool's result must follow an assistant message with tool_calls, or name its tool")
        result.index = len(answered) + 1
        messages.append(result)
        return
    calls = dict(enumerate(caller.calls, 1))
    if result.call_id is not None and any(call.id not in (None, "") for call in caller.calls):
        matching = [index for index, call in calls.items() if str(call.id) == str(result.call_id)]
        if not matching:
            ids = ", ".join(str(call.id) for call in caller.calls)
            raise BrokenRecord(f"tool_call_id {shown(result.call_id)} is none of the calls before it: {ids}")
    else:
        matching = [index for index, call in calls.items() if call.tool == result.name] or list(calls)
    waiting = [index for index in matching if index not in answered]
    if not waiting:
        raise BrokenRecord(f"the call of {calls[matching[-1]].tool} has a result already")
    result.index = waiting[0]
    result.name = calls[result.index].tool
    messages.insert(first + sum(index < result.index for index in answered), result)


def _place_media(messages: list[Message], record: TrackedObject, fields: Fields) -> None:
    """Gives the record's pictures and clips to the placeholders. With none, they open the first user message.

    A tag in a reply is text, unless the other turns have placeholders for only some of the pictures.
    """
    inputs = [message for message in messages if message.role != "assistant"]
    texts = [part for message in inputs for part in message.content if isinstance(part, str)]
    listed = ListedMedia(record, fields, texts)
    for message in inputs:
        message.content = listed.with_placeholders(message.content)
    placeholders = sum(is_placeholder(part) for message in messages for part in message.content)
    has_own = any(isinstance(part, Media) for message in messages for part in message.content)
    for message in messages:
        if message.role == "assistant" and 0 < placeholders < listed.count:
            message.content = listed.with_placeholders(message.content)
        with _naming(message):
            message.content = listed.filled(message.content)
    if not has_own:
        next((message for message in messages if message.role == "user"), messages[0]).content[:0] = listed.left
    elif listed.placed and listed.left:
        raise BrokenRecord(f"the messages have {listed.placed} placeholders for {listed.count} pictures and clips")


def _system_message(messages: list[Message], record: TrackedObject, fields: Fields) -> list[Message]:
    """The record's own system message. It stays unread if the messages begin with another."""
    name = record.first_filled(*SYSTEM_FIELDS)
    if name is None:
        return []
    content = record.peek(name)
    if isinstance(content, dict):
        content = content.get("parts")
    if not isinstance(content, str | list):
        return []
    if messages[0].role == "system" and any(messages[0].content):
        if messages[0].content == [content]:
            record.get(name)
        return []
    record.get(name)
    return read_messages([{"role": "system", "content": content}], record, name, fields)
