"""Tells a conversation from a plain document, and reads it: its messages in order, and its options."""

from __future__ import annotations

from typing import Any

from k3train.data.chat.template import Conversation, Message
from k3train.data.prepare.messages import CALLING, Pictures, first, read_message, read_tools, shown, unpacked
from k3train.data.prepare.records import BrokenRecord, Fields, Segment, field_of, segments

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
# Besides messages and pictures, all that is read of a conversation.
OPTION_FIELDS = (
    *("system", "tools", "functions", "tool_choice", "response_format", "chat_template_kwargs"),
    *("thinking", "enable_thinking", "thinking_effort", "reasoning_effort", "reasoning"),
)
# K3 has three levels. The others are those of OpenAI's API.
EFFORTS = {"low": "low", "high": "high", "max": "max", "minimal": "low", "medium": "high", "xhigh": "max"}
Document = list[Segment] | Conversation


class BrokenConversation(BrokenRecord):
    pass


def lists_messages(value: Any) -> bool:
    item = value[0] if isinstance(value, list) and value else None
    return isinstance(item, dict) and ("role" in item or "from" in item) and "text" not in item


def document(record: Any, fields: Fields) -> Document:
    """A record with a text is plain, whatever else it has, unless ``--text-field`` names its messages."""
    if lists_messages(record):
        record, listed = {}, record
    elif not isinstance(record, dict) or (listed := _messages_of(record, fields)) is None:
        return segments(record, fields)
    try:
        conversation = read_conversation(listed, record, fields)
        if not any(message.trained for message in conversation.messages):
            replies = any(message.role == "assistant" for message in conversation.messages)
            raise BrokenRecord(
                f"nothing to train on: {'every reply has weight 0' if replies else 'there is no assistant message'}"
            )
    except BrokenRecord as error:
        raise BrokenConversation(error) from None
    return conversation


def _messages_of(record: dict[str, Any], fields: Fields) -> Any:
    body = field_of(record, fields.text)
    if lists_messages(body):
        return body
    if fields.text in MESSAGE_FIELDS and isinstance(body, str) and body.lstrip().startswith("[{"):
        return body
    if body in (None, "") and fields.text == "text" and first(record, "texts", "content") is None:
        return first(record, *MESSAGE_FIELDS)
    return None


def read_conversation(listed: Any, record: dict[str, Any], fields: Fields) -> Conversation:
    listed = unpacked(listed, "the list of messages")
    if not isinstance(listed, list) or not listed:
        raise BrokenRecord(f"the messages must be a list of one or more, not {shown(listed)}")
    pictures, messages = Pictures(record, fields), list[Message]()
    for number, raw in enumerate(listed, 1):
        try:
            _append(messages, read_message(raw, pictures), raw)
        except BrokenRecord as error:
            raise BrokenRecord(f"message {number}: {error}") from None
    if not pictures.placed:
        next((message for message in messages if message.role == "user"), messages[0]).content[:0] = pictures.left
    elif 0 < len(pictures.left) < pictures.listed:
        raise BrokenRecord(f"the messages have {pictures.placed} placeholders for {pictures.listed} pictures and clips")
    tools = read_tools(record)
    if messages[0].tools and not tools:
        tools, messages[0].tools = messages[0].tools, []
        messages = messages if any(messages[0].content) else messages[1:]
    if isinstance(system := record.get("system"), str | list) and system and messages and messages[0].role != "system":
        messages.insert(0, read_message({"role": "system", "content": system}, Pictures({}, fields)))
    options = record | _object(record, "chat_template_kwargs")
    conversation = Conversation(messages, tools, tool_choice=_tool_choice(options.get("tool_choice")))
    _read_thinking(conversation, options)
    _read_response_format(conversation, options.get("response_format"))
    return conversation


def _append(messages: list[Message], message: Message, raw: dict[str, Any]) -> None:
    if message.role == "tool":
        _answer(messages, message, first(raw, "tool_call_id", "call_id"))
    elif message.role == CALLING and messages and messages[-1].role == "assistant":
        reply = messages[-1]
        reply.calls += message.calls
        reply.content += message.content
        reply.reasoning = "\n\n".join(filter(None, (reply.reasoning, message.reasoning))) or None
        reply.trained &= message.trained
    else:
        if message.role == CALLING:  # Its name is that of a function, and not the speaker's.
            message.role, message.name = "assistant", None
        messages.append(message)


def _answer(messages: list[Message], result: Message, call_id: Any) -> None:
    """Puts a tool's result among its neighbours in the order of the calls. It finds its call by id, name or turn."""
    caller = next((index for index in reversed(range(len(messages))) if messages[index].role != "tool"), None)
    if caller is None or not (calls := messages[caller].calls):
        raise BrokenRecord("a tool's result must follow an assistant message with tool_calls")
    answered = [message.index for message in messages[caller + 1 :]]
    matching = list(range(1, len(calls) + 1))
    if call_id not in (None, "") and any(call.id not in (None, "") for call in calls):
        if not (matching := [index for index in matching if str(calls[index - 1].id) == str(call_id)]):
            ids = ", ".join(str(call.id) for call in calls)
            raise BrokenRecord(f"tool_call_id {shown(call_id)} is none of the calls before it: {ids}")
    else:
        matching = [index for index in matching if calls[index - 1].tool == result.name] or matching
    if not (waiting := [index for index in matching if index not in answered]):
        raise BrokenRecord(f"the call of {calls[matching[-1] - 1].tool} has a result already")
    result.index, result.name = waiting[0], calls[waiting[0] - 1].tool
    messages.insert(caller + 1 + sum(index < result.index for index in answered), result)


def _object(record: dict[str, Any], name: str) -> dict[str, Any]:
    value = unpacked(record.get(name), name) or {}
    if not isinstance(value, dict):
        raise BrokenRecord(f"{name} must be an object, not {shown(value)}")
    return {key: item for key, item in value.items() if item is not None}


def _read_thinking(conversation: Conversation, options: dict[str, Any]) -> None:
    """Datasets also use ``thinking`` and ``reasoning`` as columns of their own, whose texts say nothing here."""
    nested = options.get("reasoning")
    effort = first(options, "thinking_effort", "reasoning_effort") or (
        isinstance(nested, dict) and nested.get("effort")
    )
    if effort:
        if (level := str(effort).lower()) not in (*EFFORTS, "none"):
            raise BrokenRecord(f"the effort must be low, high or max, not {shown(effort)}")
        conversation.thinking, conversation.effort = level != "none", EFFORTS.get(level, "max")
    for switch in map(options.get, ("thinking", "enable_thinking")):
        if isinstance(switch, dict) and switch.get("type") in ("enabled", "disabled"):
            switch = switch["type"] == "enabled"
        if isinstance(switch, bool):
            conversation.thinking = switch


def _tool_choice(choice: Any) -> str | None:
    """K3 has no message that asks for one function by name."""
    if isinstance(choice, str) and choice.lstrip().startswith("{"):
        choice = unpacked(choice, "tool_choice")
    if isinstance(choice, dict):
        choice = "required" if choice.get("type", "function") == "function" else choice["type"]
    if choice not in (None, "", "auto", "required", "none"):
        raise BrokenRecord(f"tool_choice must be auto, required, none or a function, not {shown(choice)}")
    return choice if choice in ("required", "none") else None


def _read_response_format(conversation: Conversation, given: Any) -> None:
    if isinstance(given, str) and given.lstrip().startswith("{"):
        given = unpacked(given, "response_format")
    kind = given.get("type", given) if isinstance(given, dict) and given else given or "text"
    if kind not in ("text", "json_object", "json_schema"):
        raise BrokenRecord(f"response_format must be of type text, json_object or json_schema, not {shown(kind)}")
    conversation.response_format = None if kind == "text" else kind
    if kind == "json_schema":
        outer = given if isinstance(given, dict) else {}
        inner = _object(outer, "json_schema")
        conversation.schema = _object(inner, "schema") or inner or _object(outer, "schema")
        if not conversation.schema:
            raise BrokenRecord("response_format of type json_schema needs json_schema.schema")
