"""Assembles a record's messages and options into a `Conversation`.

It joins the pieces of a reply, matches tool results to their calls, and puts images at their placeholders.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from k3train.data.chat.template import Conversation, Message
from k3train.data.prepare.parsing.dialects import (
    CALLING,
    EFFORT_FIELDS,
    EFFORTS,
    REPLY_ROLES,
    SYSTEM_FIELDS,
    THINKING,
    THINKING_SWITCHES,
    TOOL_CHOICES,
)
from k3train.data.prepare.parsing.media import ListedMedia, is_placeholder
from k3train.data.prepare.parsing.messages import read_messages
from k3train.data.prepare.parsing.parts import joined_thoughts
from k3train.data.prepare.parsing.tools import read_tools, without_padded_arguments, without_padding, written_tools
from k3train.data.prepare.parsing.tracking import TrackedObject
from k3train.data.prepare.records import BrokenRecord, Media, ParseOptions, Untrained, excerpt, parse_if_text

SWITCH_WORDS = {"true": True, "on": True, "enabled": True, "false": False, "off": False, "disabled": False}


def read_conversation(listed: Any, values: dict[str, Any], fields: ParseOptions) -> Conversation:
    """Returns the conversation of the messages in `listed`. The record `values` has its tools, images and options."""
    record = TrackedObject(values)
    return conversation_of(read_messages(listed, record, "messages", fields), record, fields)


def conversation_of(given: list[Message], record: TrackedObject, fields: ParseOptions) -> Conversation:
    """Returns the conversation of messages that `read_messages` gave, with what else their `record` has."""
    messages: list[Message] = []
    for message in given:
        with _errors_numbered(message):
            _append(messages, message)
    for message in messages:
        if message.role == THINKING:
            message.role = "assistant"
    _place_media(messages, record, fields)
    conversation = Conversation([*_system_message(messages, record, fields), *messages], read_tools(record))
    tools = [*conversation.tools, *(tool for message in messages for tool in message.tools)]
    for message in messages:
        message.calls = [without_padded_arguments(call, tools) for call in message.calls]
    _read_options(conversation, record)
    return conversation


@contextmanager
def _errors_numbered(message: Message) -> Iterator[None]:
    """Adds the message's number to an error that the block raises."""
    try:
        yield
    except BrokenRecord as error:
        raise BrokenRecord(f"message {message.number}: {error}") from None


def _append(messages: list[Message], message: Message) -> None:
    """Adds a message to the list, or merges it into the last one if both are pieces of one reply."""
    if message.role == "tool":
        _insert_result(messages, message)
        return
    last = messages[-1] if messages else None
    is_reply = message.role in REPLY_ROLES
    if message.role == CALLING:
        message.name = None  # That is the name of a function, and not the speaker's.
    follows_thinking = last is not None and last.role == THINKING and is_reply
    adds_calls = last is not None and last.role == "assistant" and message.role == CALLING
    if last and (follows_thinking or adds_calls):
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
    """Marks each piece of a message as untrained, so that it stays so once it joins a trained message."""
    message.content = [Untrained(part) if isinstance(part, str) else part for part in message.content]
    message.calls = [replace(call, is_masked=True) for call in message.calls]
    message.masks_reasoning = bool(message.reasoning)


def _insert_result(messages: list[Message], result: Message) -> None:
    """Inserts a tool's result after the reply that called it, in the order of the calls.

    The result finds its call by id, or else by the tool's name. Failing both, it answers the first open call.
    """
    # The results so far for the last reply begin at `first`.
    first = next((index + 1 for index in reversed(range(len(messages))) if messages[index].role != "tool"), 0)
    answered = [message.index for message in messages[first:]]
    caller = messages[first - 1] if first else Message("", [])
    if not caller.calls:  # The reply may have written its calls as text.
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
            raise BrokenRecord(f"tool_call_id {excerpt(result.call_id)} is none of the calls before it: {ids}")
    else:
        matching = [index for index, call in calls.items() if call.tool == result.name] or list(calls)
    waiting = [index for index in matching if index not in answered]
    if not waiting:
        raise BrokenRecord(f"the call of {calls[matching[-1]].tool} has a result already")
    result.index = waiting[0]
    result.name = calls[result.index].tool
    earlier_results = [index for index in answered if index < result.index]
    messages.insert(first + len(earlier_results), result)


def _place_media(messages: list[Message], record: TrackedObject, fields: ParseOptions) -> None:
    """Puts the record's images and videos at their placeholders, or else before the first user message's text.

    A tag such as ``<image>`` in an assistant's reply stays text, unless the other turns have placeholders for only some
    of the images.
    """
    inputs = [message for message in messages if message.role != "assistant"]
    texts = [part for message in inputs for part in message.content if isinstance(part, str)]
    listed = ListedMedia(record, fields, texts)
    for message in inputs:
        message.content = listed.with_placeholders(message.content)
    placeholders = sum(is_placeholder(part) for message in messages for part in message.content)
    has_media = any(isinstance(part, Media) for message in messages for part in message.content)
    for message in messages:
        if message.role == "assistant" and 0 < placeholders < listed.count:
            message.content = listed.with_placeholders(message.content)
        with _errors_numbered(message):
            message.content = listed.filled(message.content)
    if not has_media:
        opening = next((message for message in messages if message.role == "user"), messages[0])
        opening.content[:0] = listed.unplaced
    elif listed.placed and listed.unplaced:
        raise BrokenRecord(f"the messages have {listed.placed} placeholders for {listed.count} images and videos")


def _system_message(messages: list[Message], record: TrackedObject, fields: ParseOptions) -> list[Message]:
    """Returns the message for the record's ``system`` field, if any, as a list.

    If the messages begin with a different system message, the field stays unread, and so is reported as unused.
    """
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
            record.mark_read(name)
        return []
    record.mark_read(name)
    return read_messages([{"role": "system", "content": content}], record, name, fields)


def _read_options(conversation: Conversation, record: TrackedObject) -> None:
    """Sets the conversation's thinking, effort, tool choice and response format from the record.

    Options in ``chat_template_kwargs`` override the record's own.
    """
    name = "chat_template_kwargs"
    keywords = record.inner(name) or record.child(_as_object(record.get(name), name), name)
    for source in (record, keywords):
        _read_effort(conversation, source)
    for source in (record, keywords):
        _read_switches(conversation, source)
    conversation.tool_choice = _tool_choice(keywords.filled("tool_choice") or record.filled("tool_choice"))
    _read_response_format(conversation, keywords.filled("response_format") or record.filled("response_format"))


def _as_object(given: Any, name: str) -> dict[str, Any]:
    value = parse_if_text(given, name) or {}
    if not isinstance(value, dict):
        raise BrokenRecord(f"{name} must be an object, not {excerpt(value)}")
    return value


def _read_effort(conversation: Conversation, source: TrackedObject) -> None:
    effort = source.filled(*EFFORT_FIELDS, "reasoning.effort")
    if not effort:
        return
    level = str(effort).lower()
    if level not in (*EFFORTS, "none"):
        raise BrokenRecord(f"the effort must be low, high or max, not {excerpt(effort)}")
    conversation.thinking = level != "none"
    conversation.effort = EFFORTS.get(level, "max")


def _read_switches(conversation: Conversation, source: TrackedObject) -> None:
    """Reads the fields that turn thinking on or off. Datasets also keep text under those names, which stays unread."""
    for name in filter(source.key, reversed(THINKING_SWITCHES)):
        name = f"{name}.type" if isinstance(source.peek(name), dict) else name
        switch = SWITCH_WORDS.get(str(source.peek(name)).lower())
        if switch is not None:
            source.mark_read(name)
            conversation.thinking = switch


def _tool_choice(given: Any) -> str | None:
    """Returns required, none or None. K3 cannot ask for one function by name, so that counts as required."""
    choice = parse_if_text(given, "tool_choice") if isinstance(given, str) and given.lstrip().startswith("{") else given
    if isinstance(choice, dict):
        choice = choice.get("type") or "function"
    if choice is not None and not (isinstance(choice, str) and choice in TOOL_CHOICES):
        raise BrokenRecord(f"tool_choice must be auto, required, none or a function, not {excerpt(choice)}")
    return TOOL_CHOICES.get(choice or "auto")


def _read_response_format(conversation: Conversation, given: Any) -> None:
    if isinstance(given, str) and given.lstrip().startswith("{"):
        given = parse_if_text(given, "response_format")
    outer = without_padding(given) if isinstance(given, dict) else {"type": given or "text"}
    kind = outer.get("type", outer or "text")
    if kind not in ("text", "json_object", "json_schema"):
        raise BrokenRecord(f"response_format must be of type text, json_object or json_schema, not {excerpt(kind)}")
    conversation.response_format = None if kind == "text" else kind
    if kind == "json_schema":
        inner = _as_object(outer.get("json_schema"), "json_schema")
        conversation.schema = (
            _as_object(inner.get("schema"), "schema") or inner or _as_object(outer.get("schema"), "schema")
        )
        if not conversation.schema:
            raise BrokenRecord("response_format of type json_schema needs json_schema.schema")
