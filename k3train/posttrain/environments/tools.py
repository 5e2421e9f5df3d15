"""Declares Python functions as tools, and runs the model's calls to them.

Whatever the model gets wrong goes back to it as the call's result.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from k3train.plugins import annotations_of
from k3train.posttrain.environments.protocol import TOOL_ERROR, Message, ToolError

Tool = Callable[..., Any] | dict[str, Any]


class _SchemaWithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@lru_cache(maxsize=1024)
def _arguments_model(function: Callable[..., Any]) -> type[BaseModel]:
    """Builds the pydantic model that validates a function's arguments.

    Its fields have a prefix and an alias, since an argument may have the name of an attribute of `BaseModel`.
    """
    fields: dict[str, Any] = {}
    for parameter, kind in annotations_of(function):
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[f"of_{parameter.name}"] = kind, Field(default, alias=parameter.name)
    config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
    return create_model(function.__name__, __config__=config, **fields)


@lru_cache(maxsize=1024)
def _function_declaration(function: Callable[..., Any]) -> dict[str, Any]:
    schema = _arguments_model(function).model_json_schema(schema_generator=_SchemaWithoutTitles)
    docstring = inspect.getdoc(function)
    described = {"description": docstring} if docstring else {}
    parameters = {key: value for key, value in schema.items() if key not in ("title", "additionalProperties")}
    return {"name": function.__name__, **described, "parameters": parameters}


def declaration(tool: Tool) -> dict[str, Any]:
    """Returns a tool's declaration in OpenAI's format."""
    function = None
    if callable(tool):
        function = _function_declaration(tool)
    elif isinstance(tool, dict):
        function = tool.get("function", tool)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise TypeError(f"tools must give functions, or declarations with a name, not {tool!r:.80}")
    return {"type": "function", "function": function}


def run_tool_call(call: dict[str, Any], tools: Sequence[Tool]) -> Message:
    """Runs one tool call, and returns the tool message with its result or its error."""
    try:
        result = _run(call["function"]["name"], call["function"]["arguments"], tools)
    except ToolError as error:
        result = f"{TOOL_ERROR}{error}"
    if not isinstance(result, str):
        result = "Done." if result is None else json.dumps(result, ensure_ascii=False, default=to_jsonable_python)
    return {"role": "tool", "tool_call_id": call["id"], "content": result}


def _run(name: str, text: str, tools: Sequence[Tool]) -> Any:
    """Calls the tool `name` with the JSON arguments in `text`. Raises `ToolError` for the model's mistakes."""
    known = {declaration(tool)["function"]["name"]: tool for tool in tools}
    if name not in known:
        others = f"The tools are {', '.join(known)}." if known else "There are no tools."
        raise ToolError(f"there is no tool {name[:60]!r}. {others}")
    function = known[name]
    if not callable(function):
        raise TypeError(f"the tool {name} is only a declaration, so step must answer its calls")
    try:
        given = orjson.loads(text.strip() or "{}")
    except orjson.JSONDecodeError as error:
        raise ToolError(f"the arguments are not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ToolError("the arguments must be a JSON object")
    try:
        arguments = _arguments_model(function).model_validate(given)
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc']))[:60]}: {fault['msg']}" for fault in error.errors()[:5]]
        raise ToolError("; ".join(faults)) from None
    return function(**{field.removeprefix("of_"): value for field, value in arguments})
