"""Reads the options beside a conversation's messages: thinking, the choice of tools and the response format."""

from __future__ import annotations

from typing import Any

from k3train.data.chat.template import Conversation
from k3train.data.prepare.dialects import EFFORT_FIELDS, EFFORTS, THINKING_SWITCHES, TOOL_CHOICES
from k3train.data.prepare.records import BrokenRecord, shown, unpacked
from k3train.data.prepare.tools import without_padding
from k3train.data.prepare.tracking import TrackedObject

SWITCH_WORDS = {"true": True, "on": True, "enabled": True, "false": False, "off": False, "disabled": False}


def read_options(conversation: Conversation, record: TrackedObject) -> None:
    """Sets the conversation's options. Those in ``chat_template_kwargs`` count for more than the record's own."""
    name = "chat_template_kwargs"
    keywords = record.inner(name) or record.child(_object(record.get(name), name), name)
    for source in (record, keywords):
        _read_effort(conversation, source)
    for source in (record, keywords):
        _read_switches(conversation, source)
    conversation.tool_choice = _tool_choice(keywords.filled("tool_choice") or record.filled("tool_choice"))
    _read_response_format(conversation, keywords.filled("response_format") or record.filled("response_format"))


def _object(given: Any, name: str) -> dict[str, Any]:
    value = unpacked(given, name) or {}
    if not isinstance(value, dict):
        raise BrokenRecord(f"{name} must be an object, not {shown(value)}")
    return value


def _read_effort(conversation: Conversation, source: TrackedObject) -> None:
    effort = source.filled(*EFFORT_FIELDS, "reasoning.effort")
    if not effort:
        return
    level = str(effort).lower()
    if level not in (*EFFORTS, "none"):
        raise BrokenRecord(f"the effort must be low, high or max, not {shown(effort)}")
    conversation.thinking = level != "none"
    conversation.effort = EFFORTS.get(level, "max")


def _read_switches(conversation: Conversation, source: TrackedObject) -> None:
    """Datasets also keep texts under the switches' names. Those stay unread here."""
    for name in filter(source.key, reversed(THINKING_SWITCHES)):
        name = f"{name}.type" if isinstance(source.peek(name), dict) else name
        if (switch := SWITCH_WORDS.get(str(source.peek(name)).lower())) is not None:
            source.get(name)
            conversation.thinking = switch


def _tool_choice(given: Any) -> str | None:
    """K3 has no message that asks for one function by name, so that counts as ``required``."""
    choice = unpacked(given, "tool_choice") if isinstance(given, str) and given.lstrip().startswith("{") else given
    if isinstance(choice, dict):
        choice = choice.get("type") or "function"
    if choice is not None and not (isinstance(choice, str) and choice in TOOL_CHOICES):
        raise BrokenRecord(f"tool_choice must be auto, required, none or a function, not {shown(choice)}")
    return TOOL_CHOICES.get(choice or "auto")


def _read_response_format(conversation: Conversation, given: Any) -> None:
    if isinstance(given, str) and given.lstrip().startswith("{"):
        given = unpacked(given, "response_format")
    outer = without_padding(given) if isinstance(given, dict) else {"type": given or "text"}
    kind = outer.get("type", outer or "text")
    if kind not in ("text", "json_object", "json_schema"):
        raise BrokenRecord(f"response_format must be of type text, json_object or json_schema, not {shown(kind)}")
    conversation.response_format = None if kind == "text" else kind
    if kind == "json_schema":
        inner = _object(outer.get("json_schema"), "json_schema")
        conversation.schema = _object(inner.get("schema"), "schema") or inner or _object(outer.get("schema"), "schema")
        if not conversation.schema:
            raise BrokenRecord("response_format of type json_schema needs json_schema.schema")
