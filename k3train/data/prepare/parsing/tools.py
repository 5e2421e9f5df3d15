"""Reads the tools that a conversation declares, and the calls that its replies make."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from k3train.data.chat.template import ToolCall
from k3train.data.prepare.parsing.dialects import (
    ARGUMENT_FIELDS,
    CALL_ID_FIELDS,
    NAME_FIELDS,
    SCHEMA_FIELDS,
    TOOL_FIELDS,
)
from k3train.data.prepare.parsing.tracking import TrackedObject
from k3train.data.prepare.records import BrokenRecord, as_list, excerpt, parse_if_text, parse_json

# Arrow pads each object with a null for every key that only other records have. In a JSON schema these keywords hold
# values, so a null under them is meant, and is not such padding.
_VALUE_KEYWORDS = ("default", "const", "enum", "examples")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
# The start of a call that a reply writes in its text, and the tool's name in it: "name": "NAME", or <function=NAME>.
_WRITTEN_CALL = re.compile(r"<(?:tool_call|functioncall)>")
_WRITTEN_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"']+)|<function=([^>]+)>""")


def as_json(value: Any, what: str) -> str:
    """Returns a value as JSON text, or raises `BrokenRecord` that names it as `what`."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, RecursionError) as error:
        raise BrokenRecord(f"{what} cannot be written as JSON: {error}") from None


def without_padding(schema: Any, *, names: bool = False) -> Any:
    """Returns a JSON schema without the nulls that Arrow adds for keys that only other records have.

    With `names`, the schema's own keys are names of properties, and so none of them is a keyword.
    """
    if isinstance(schema, list):
        return [without_padding(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _VALUE_KEYWORDS and not names:
            kept[key] = value
        elif value is not None:
            kept[key] = without_padding(value, names=key == "properties" and not names)
    return kept


def read_tools(source: TrackedObject) -> list[Any]:
    """Returns the tools of a record or a system message, each in the format of OpenAI's chat API."""
    tools: list[Any] = []
    for entry in as_list(parse_if_text(source.filled(*TOOL_FIELDS), "tools")):
        tool = parse_if_text(entry, "a tool")
        as_json(tool, "tools")
        tool = without_padding(tool)
        # Gemini's API lists several functions in one tool.
        grouped = TrackedObject(tool).get("function_declarations") if isinstance(tool, dict) else None
        tools += map(_declaration, grouped if isinstance(grouped, list) else [tool])
    return tools


def _declaration(tool: Any) -> dict[str, Any]:
    """Wraps a bare function as ``{"type": "function", "function": ...}``. One that is wrapped already stays."""
    function = (tool.get("function") or tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BrokenRecord(f"a tool needs the name of a function: {excerpt(tool)}")
    if function is not tool:
        return tool
    renamed = {"parameters" if key in SCHEMA_FIELDS else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": renamed}


def read_calls(given: Any, parent: TrackedObject, name: str) -> list[ToolCall]:
    """Reads the calls that were found in `parent`'s field `name`: one or a list, as objects or as JSON text."""
    if isinstance(given, str) and given.lstrip().startswith("<tool_call>"):
        given = _TAGGED_CALL.findall(given) or given
    calls = []
    for entry in as_list(parse_if_text(given, "the call")):
        call = parse_if_text(entry, "a tool call")
        if not isinstance(call, dict):
            raise BrokenRecord(f"a tool call needs the name of a function: {excerpt(call)}")
        calls.append(read_call(parent.child(call, name)))
    return calls


def read_call(call: TrackedObject) -> ToolCall:
    """Reads one call. Arguments that are not valid JSON are kept as text."""
    call.mark_read("type")
    call.mark_read("index")
    function = call.inner("function") or call
    name = function.get(*NAME_FIELDS)
    if not isinstance(name, str) or not name:
        raise BrokenRecord(f"a tool call needs the name of a function: {excerpt(call.values)}")
    given = function.get(*ARGUMENT_FIELDS)
    call_id = call.get(*CALL_ID_FIELDS, "id")
    try:
        arguments = _parsed(_parsed(given))  # Some are encoded twice.
    except BrokenRecord:
        return ToolCall(name, str(given), call_id)
    if not isinstance(arguments, dict | None):
        raise BrokenRecord(f"the arguments of {name} must be a JSON object, not {excerpt(arguments)}")
    as_json(arguments, f"the arguments of {name}")
    return ToolCall(name, arguments or {}, call_id)


def _parsed(value: Any) -> Any:
    if not isinstance(value, str | bytes):
        return value
    return parse_json(value) if value.strip() else None


def without_padded_arguments(call: ToolCall, tools: Sequence[Any]) -> ToolCall:
    """Returns the call without the null arguments that its tool does not declare, which are Arrow's padding."""
    if isinstance(call.arguments, str) or None not in call.arguments.values():
        return call
    function: dict[str, Any] = next((tool["function"] for tool in tools if tool["function"]["name"] == call.tool), {})
    parameters = function.get("parameters")
    declared = parameters.get("properties") if isinstance(parameters, dict) else None
    if not isinstance(declared, dict):
        return call
    kept = {key: value for key, value in call.arguments.items() if value is not None or key in declared}
    return replace(call, arguments=kept)


def written_tools(text: str) -> list[str]:
    """Returns the names of the tools that a reply calls in its text, as in ``<tool_call>``, in order."""
    return list(filter(None, map(_written_tool, _WRITTEN_CALL.split(text)[1:])))


def _written_tool(call: str) -> str | None:
    """Returns the tool's name in one such call. JSON is parsed, since an argument may be called "name" too."""
    with suppress(ValueError, RecursionError, KeyError, TypeError):
        return str(json.JSONDecoder().raw_decode(call.strip())[0]["name"])
    match = _WRITTEN_NAME.search(call)
    return match and (match[1] or match[2])
