"""Reads a list of messages, in any dialect that `dialects` names, into `Message` objects.

A message's content is a text, or a list of parts: objects that each hold text, an image, thinking, a call or a result.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from k3train.data.chat.template import Message
from k3train.data.prepare.parsing import dialects
from k3train.data.prepare.parsing.dialects import CALLING, THINKING, PartKind
from k3train.data.prepare.parsing.masks import mark_redundant_masks_read, mask_of, with_masked_spans
from k3train.data.prepare.parsing.media import media_of
from k3train.data.prepare.parsing.parts import (
    body_of,
    joined_thoughts,
    kind_of,
    media_in,
    split_thinking,
    text_in,
    thought_in,
    thought_of,
    unknown_part,
)
from k3train.data.prepare.parsing.tools import as_json, read_call, read_calls, read_tools
from k3train.data.prepare.parsing.tracking import TrackedObject, as_text, folded
from k3train.data.prepare.records import BrokenRecord, ParseOptions, Untrained, as_list, excerpt, parse_if_text
from k3train.errors import did_you_mean

# Matches text that spells a list of objects, in JSON or in Python's notation, with a known role in one of them.
_MESSAGES_AS_TEXT = re.compile(
    rf"""\s*\[\s*\{{.*?["'](?:role|from)["']:\s*["'](?:{"|".join(dialects.ROLES)})["']""", re.DOTALL
)


def lists_messages(value: Any) -> bool:
    """Returns whether a value is a list that begins with a message."""
    item = value[0] if isinstance(value, list) and value else None
    return isinstance(item, dict) and any(folded(str(key)) in dialects.ROLE_FIELDS for key in item)


def messages_in(record: TrackedObject, name: str) -> Any:
    """Returns the unparsed messages in a field, or None if it holds something else.

    Only in a CSV file can text be a list of messages. Elsewhere it is text, such as a reply that is written in JSON.
    """
    value = record.peek(name)
    if isinstance(value, str):
        return value if record.has_only_text and _MESSAGES_AS_TEXT.match(value) else None
    listed = _as_object_list(value)
    first = listed[0] if isinstance(listed, list) and listed else None
    # OpenAI's Responses API has items with no role.
    is_item = isinstance(first, dict) and first.get("type") in ("reasoning", "function_call")
    return listed if lists_messages(listed) or is_item else None


def _as_object_list(value: Any) -> Any:
    """Returns an object as a list of objects, and any other value as it is.

    Arrow may store a list of objects as one object of equally long lists, which is transposed back. Any other object
    becomes a list of one.
    """
    if not isinstance(value, dict):
        return value
    columns = list(value.values())
    if columns and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return [value]


def read_messages(listed: Any, record: TrackedObject, name: str, fields: ParseOptions) -> list[Message]:
    """Reads `listed`, which was found in the record's field `name`.

    The roles may still be `CALLING` and `THINKING`, which `conversations` merges into replies.
    """
    listed = _as_object_list(parse_if_text(listed, "the list of messages"))
    if not isinstance(listed, list) or not listed:
        raise BrokenRecord(f"the messages must be a list of one or more, not {excerpt(listed)}")
    messages = []
    for number, given in enumerate(listed, 1):
        try:
            if isinstance(given, str) and given.startswith("{"):
                given = parse_if_text(given, "it")
            if not isinstance(given, dict):
                raise BrokenRecord(f"it must be an object with a role and content, not {excerpt(given)}")
            messages += _MessageReader(record.child(given, name), number, fields).read()
        except BrokenRecord as error:
            raise BrokenRecord(f"message {number}: {error}") from None
    return messages


class _MessageReader:
    """Reads one message. Tool results that it holds as parts become messages of their own."""

    def __init__(self, source: TrackedObject, number: int, fields: ParseOptions) -> None:
        self._source = source
        self._fields = fields
        self._message = Message("", [], number=number)
        self._results: list[Message] = []
        self._thoughts: list[str] = []

    def read(self) -> list[Message]:
        """Returns the message, and a tool message for each result that it holds.

        The results come first, unless the message makes calls itself.
        """
        source = self._source
        message = self._message
        role = source.get(*dialects.ROLE_FIELDS)
        kind = kind_of(source) if role is None else None
        if kind in dialects.ROLES_OF_PARTS:
            message.role = dialects.ROLES_OF_PARTS[kind]
            self._read_part(source, kind)
            has_content = True
        else:
            message.role = self._role(role)
            has_content = self._read_fields()
        if message.role in dialects.REPLY_ROLES:
            message.trained = mask_of(source) is not False
            message.content = with_masked_spans(message.content, source)
            self._separate_thinking()
        else:
            mark_redundant_masks_read(source)
            if message.calls or any(self._thoughts):
                held = "tool_calls" if message.calls else "thinking"
                raise BrokenRecord(f"only the assistant has {held}, and this is a {message.role} turn")
        if not (has_content or message.content or message.calls or message.tools or message.reasoning):
            raise BrokenRecord(f"it has no content{' and no tool_calls' if message.role == 'assistant' else ''}")
        is_only_results = self._results and not (any(message.content) or message.calls or message.reasoning)
        if is_only_results:
            return self._results
        return [message, *self._results] if message.calls else [*self._results, message]

    def _role(self, given: Any) -> str:
        """Returns the standard role for any dialect's name of it."""
        if isinstance(given, dict):
            given = given.get("role")
        role = dialects.ROLES.get(str(given).strip().lower())
        if role is None:
            found = "it has no role" if given is None else f"the role {excerpt(given)} is unknown"
            near = "" if given is None else did_you_mean(str(given), dialects.ROLES)
            raise BrokenRecord(f"{found}.{near} The roles are system, user, assistant and tool")
        if role == "assistant" and self._source.get("channel") == dialects.THINKING_CHANNEL:
            return THINKING
        return role

    def _read_fields(self) -> bool:
        """Reads a message that has a role. Returns whether it has a content field, even an empty one."""
        source = self._source
        message = self._message
        if source.peek("type") == "message":
            source.mark_read("type")
        if name := source.filled(*dialects.NAME_FIELDS):
            message.name = str(name)
        if name := source.first_filled(*dialects.CALL_FIELDS):
            message.calls = read_calls(source.get(name), source, name)
        if message.role == "system":
            message.tools = read_tools(source)
        if message.role == "tool":
            message.call_id = source.filled(*dialects.CALL_ID_FIELDS)
        if message.role in dialects.REPLY_ROLES:
            for name in filter(source.first_filled, dialects.THINKING_FIELDS):
                self._thoughts.append(thought_in(source.get(name), source, name))
        images = as_list(source.get("images"))
        if self._fields.images:
            message.content += [media_of(image, self._fields) for image in images]
        name = source.first_filled(*dialects.CONTENT_FIELDS) or "content"
        content = as_text(source.get(name, *dialects.CONTENT_FIELDS))
        is_tool_output = message.role == "tool" and content is not None and name != "parts" and not _are_parts(content)
        if message.role == CALLING and not message.calls:
            self._read_calling(content, name)
        elif is_tool_output:
            message.content.append(_as_output(content))
        else:
            self._read_content(content, source, name)
        return content is not None and (message.role != CALLING or bool(message.calls))

    def _read_calling(self, content: Any, name: str) -> None:
        """Reads a message whose content is its calls, perhaps after some thinking."""
        if content is None and self._source.first_filled(*dialects.ARGUMENT_FIELDS):
            self._message.calls = [read_call(self._source)]
            return
        if isinstance(content, str) and not content.lstrip().startswith(("{", "[")):
            thought, content = split_thinking(content)
            self._thoughts.append(thought)
        self._message.calls = read_calls(content, self._source, name)

    def _read_content(self, content: Any, parent: TrackedObject, name: str) -> None:
        if content is None:
            return
        for given in content if isinstance(content, list) else [content]:
            if isinstance(given, str):
                self._message.content.append(given)
            elif isinstance(given, dict):
                part = parent.child(given, name)
                self._read_part(part, kind_of(part))
            else:
                raise BrokenRecord(f"content must be text, or a list of parts, not {excerpt(given)}")

    def _read_part(self, part: TrackedObject, kind: PartKind | None) -> None:
        """Adds a part to the message's content, thinking, calls or results, as its kind says."""
        message = self._message
        is_masked = message.role in dialects.REPLY_ROLES and part is not self._source and mask_of(part) is False
        match kind:
            case PartKind.TEXT:
                message.content.append(Untrained(text_in(part)) if is_masked else text_in(part))
            case PartKind.IMAGE | PartKind.VIDEO:
                message.content += media_in(part, kind, self._fields)
            case PartKind.THINKING:
                self._thoughts.append(thought_of(part))
                message.masks_reasoning = message.masks_reasoning or is_masked
            case PartKind.CALL:
                name = part.first_filled("value", "text", "content")
                calls = read_calls(part.get(name), part, name) if name else [read_call(body_of(part, kind))]
                message.calls += [replace(call, is_masked=is_masked) for call in calls]
            case PartKind.RESULT:
                self._results.append(self._result_in(body_of(part, kind)))
            case PartKind.ENCRYPTED:
                pass
            case None:
                raise unknown_part(part)

    def _result_in(self, part: TrackedObject) -> Message:
        """Returns the tool message for a part that holds a result."""
        outer = self._message
        name = part.filled(*dialects.NAME_FIELDS) or (outer.name if outer.role == "tool" else None)
        result = Message("tool", [], None if name is None else str(name), number=outer.number)
        result.call_id = part.filled(*dialects.CALL_ID_FIELDS) or outer.call_id
        field = part.first_filled(*dialects.RESULT_FIELDS) or "content"
        output = part.get(field)
        if not _are_parts(output):
            result.content = [] if output is None else [_as_output(output)]
            return result
        for inner in (part.child(given, field) for given in output):
            kind = kind_of(inner)
            if kind not in (PartKind.TEXT, PartKind.IMAGE, PartKind.VIDEO):
                raise unknown_part(inner)
            if kind is PartKind.TEXT:
                result.content.append(text_in(inner))
            else:
                result.content += media_in(inner, kind, self._fields)
        return result

    def _separate_thinking(self) -> None:
        """Moves any thinking at the start of a reply's text into its `reasoning`, with that of its other fields."""
        message = self._message
        if message.role == THINKING:
            self._thoughts += [part for part in message.content if isinstance(part, str)]
            message.content = []
        opening = message.content[0] if message.content else None
        if isinstance(opening, str):
            thought, message.content[0] = split_thinking(opening)
            self._thoughts.append(thought)
        elif isinstance(opening, Untrained):
            thought, rest = split_thinking(str(opening.content))
            message.content[0] = Untrained(rest)
            message.masks_reasoning = message.masks_reasoning or bool(thought)
            self._thoughts.append(thought)
        message.reasoning = joined_thoughts(self._thoughts)


def _as_output(value: Any) -> str:
    """Returns a tool's output as text. What is not text already is written as JSON."""
    return value if isinstance(value, str) else as_json(value, "the result")


def _are_parts(content: Any) -> bool:
    """Returns whether a tool's output is a list of typed parts, and not data that happens to be a list."""
    if not isinstance(content, list) or not content or not all(isinstance(part, dict) for part in content):
        return False
    kinds = {dialects.PART_TYPES.get(str(part.get("type"))) for part in content}
    return kinds <= {PartKind.TEXT, PartKind.IMAGE, PartKind.VIDEO, PartKind.RESULT}
