"""Brings a list of messages, in any of the dialects of `dialects`, into one form."""

from __future__ import annotations

import re
from typing import Any

from k3train.data.chat.template import Message
from k3train.data.prepare import dialects
from k3train.data.prepare.dialects import CALLING, THINKING, PartKind
from k3train.data.prepare.masks import mask_of, read_masks_that_are_off
from k3train.data.prepare.media import media_of
from k3train.data.prepare.parts import body_of, kind_of, media_in, text_in, thought_in, thought_of
from k3train.data.prepare.records import BrokenRecord, Fields, Untrained, as_list, shown, unpacked
from k3train.data.prepare.thinking import joined_thoughts, split_thinking
from k3train.data.prepare.tools import as_json, read_call, read_calls, read_tools
from k3train.data.prepare.tracking import TrackedObject, as_text, folded
from k3train.errors import did_you_mean

_OF_THE_MODEL = ("assistant", CALLING, THINKING)
_KEYS_OF_MESSAGES = "|".join((*dialects.ROLE_FIELDS, *dialects.CONTENT_FIELDS))
_MESSAGES_AS_TEXT = re.compile(rf"""\s*\[\s*\{{\s*["']({_KEYS_OF_MESSAGES})["']""")


def lists_messages(value: Any) -> bool:
    """Whether a value is a list that begins with a message."""
    item = value[0] if isinstance(value, list) and value else None
    return isinstance(item, dict) and any(folded(str(key)) in dialects.ROLE_FIELDS for key in item)


def messages_in(value: Any) -> list[Any] | None:
    """The messages in a field that may also hold other things: a list, its JSON text, or a single message."""
    if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
        try:
            value = unpacked(value, "")
        except BrokenRecord:
            return None
    listed = _rows(value)
    return listed if lists_messages(listed) else None


def _rows(value: Any) -> Any:
    """A list of objects, also from one object, or from the object of lists in which Arrow may keep them."""
    if not isinstance(value, dict):
        return value
    columns = list(value.values())
    if columns and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return [value]


def read_messages(listed: Any, record: TrackedObject, name: str, fields: Fields) -> list[Message]:
    """The messages in the record's field `name`. Their roles may still be `CALLING` and `THINKING`."""
    listed = _rows(unpacked(listed, "the list of messages"))
    if not isinstance(listed, list) or not listed:
        raise BrokenRecord(f"the messages must be a list of one or more, not {shown(listed)}")
    messages = []
    for number, given in enumerate(listed, 1):
        try:
            if isinstance(given, str) and given.startswith("{"):
                given = unpacked(given, "it")
            if not isinstance(given, dict):
                raise BrokenRecord(f"it must be an object with a role and content, not {shown(given)}")
            messages += _MessageReader(record.child(given, name), number, fields).read()
        except BrokenRecord as error:
            raise BrokenRecord(f"message {number}: {error}") from None
    return messages


class _MessageReader:
    """Reads one message. Results that it holds as parts become messages of their own, before it."""

    def __init__(self, source: TrackedObject, number: int, fields: Fields) -> None:
        self._source = source
        self._fields = fields
        self._message = Message("", [], number=number)
        self._results: list[Message] = []
        self._thoughts: list[str] = []

    def read(self) -> list[Message]:
        source = self._source
        message = self._message
        role = source.get(*dialects.ROLE_FIELDS)
        if role is None and (kind := kind_of(source)) in dialects.ROLES_OF_PARTS:
            message.role = dialects.ROLES_OF_PARTS[kind]
            self._read_part(source, kind)
            has_content = True
        else:
            message.role = self._role(role)
            has_content = self._read_fields()
        if message.role in _OF_THE_MODEL:
            message.trained = mask_of(source) is not False
            self._separate_thinking()
        else:
            read_masks_that_are_off(source)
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
        if isinstance(given, dict):
            given = given.get("role")
        role = dialects.ROLES.get(str(given).strip().lower())
        if role is None:
            found = "it has no role" if given is None else f"the role {shown(given)} is unknown"
            near = "" if given is None else did_you_mean(str(given), dialects.ROLES)
            raise BrokenRecord(f"{found}.{near} The roles are system, user, assistant and tool")
        if role == "assistant" and self._source.get("channel") == dialects.THINKING_CHANNEL:
            return THINKING
        return role

    def _read_fields(self) -> bool:
        """Reads a message that has a role, and tells whether it has any content, even an empty one."""
        source = self._source
        message = self._message
        if source.peek("type") == "message":
            source.get("type")
        if name := source.filled(*dialects.NAME_FIELDS):
            message.name = str(name)
        if name := source.first_filled(*dialects.CALL_FIELDS):
            message.calls = read_calls(source.get(name), source, name)
        if message.role == "system":
            message.tools = read_tools(source)
        if message.role == "tool":
            message.call_id = source.filled(*dialects.CALL_ID_FIELDS)
        if message.role in _OF_THE_MODEL:
            for name in filter(source.first_filled, dialects.THINKING_FIELDS):
                self._thoughts.append(thought_in(source.get(name), source, name))
        pictures = as_list(source.get("images"))
        if self._fields.images:
            message.content += [media_of(picture, self._fields) for picture in pictures]
        name = source.first_filled(*dialects.CONTENT_FIELDS) or "content"
        content = as_text(source.get(name, *dialects.CONTENT_FIELDS))
        if message.role == CALLING and not message.calls:
            self._read_calling(content, name)
        elif message.role == "tool":
            self._read_result(content, source, name)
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

    def _read_result(self, content: Any, parent: TrackedObject, name: str) -> None:
        """Reads a tool's output. What is neither text nor parts is data, and becomes JSON."""
        if isinstance(content, str | None) or name == "parts" or _are_parts(content):
            self._read_content(content, parent, name)
        else:
            self._message.content.append(as_json(content, "the result"))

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
                raise BrokenRecord(f"content must be text, or a list of parts, not {shown(given)}")

    def _read_part(self, part: TrackedObject, kind: PartKind | None) -> None:
        message = self._message
        match kind:
            case PartKind.TEXT:
                text = text_in(part)
                is_masked = message.role == "assistant" and mask_of(part) is False
                message.content.append(Untrained(text) if is_masked else text)
            case PartKind.PICTURE | PartKind.CLIP:
                message.content += media_in(part, kind, self._fields)
            case PartKind.THINKING:
                self._thoughts.append(thought_of(part))
            case PartKind.CALL if name := part.first_filled("value", "text", "content"):
                message.calls += read_calls(part.get(name), part, name)
            case PartKind.CALL:
                message.calls.append(read_call(body_of(part, kind)))
            case PartKind.RESULT:
                self._results.append(self._result_in(body_of(part, kind)))
            case PartKind.ENCRYPTED:
                pass
            case None:
                raise BrokenRecord(
                    f"a part must be text, a picture, thinking, a call or a result, not {shown(part.values)}"
                )

    def _result_in(self, part: TrackedObject) -> Message:
        reader = _MessageReader(part, self._message.number, self._fields)
        result = reader._message
        result.role = "tool"
        result.call_id = part.filled(*dialects.CALL_ID_FIELDS) or self._message.call_id
        name = part.filled(*dialects.NAME_FIELDS) or (self._message.name if self._message.role == "tool" else None)
        result.name = None if name is None else str(name)
        field = part.first_filled(*dialects.RESULT_FIELDS) or "content"
        reader._read_result(part.get(field), part, field)
        return result

    def _separate_thinking(self) -> None:
        message = self._message
        if message.role == THINKING:
            self._thoughts += [part for part in message.content if isinstance(part, str)]
            message.content = []
        if message.content and isinstance(message.content[0], str):
            thought, message.content[0] = split_thinking(message.content[0])
            self._thoughts.append(thought)
        message.reasoning = joined_thoughts(self._thoughts)


def _are_parts(content: Any) -> bool:
    """Whether a tool's output is a list of parts, and not data that happens to be a list."""
    if not isinstance(content, list) or not content or not all(isinstance(part, dict) for part in content):
        return False
    return all(map(_is_output_part, content))


def _is_output_part(part: dict[str, Any]) -> bool:
    if "type" not in part:
        return list(part) == ["text"]
    kind = dialects.PART_TYPES.get(str(part["type"]))
    return kind in (PartKind.TEXT, PartKind.PICTURE, PartKind.CLIP, PartKind.RESULT)
