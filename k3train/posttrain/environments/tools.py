"""Python functions as tools. Whatever the model gets wrong comes back to it as the call's result."""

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
from k3train.posttrain.environments.interface import ToolError
from k3train.posttrain.environments.protocol import TOOL_ERROR, Message

Tool = Callable[..., Any] | dict[str, Any]


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@lru_cache(maxsize=1024)
def _arguments_of(function: Callable[..., Any]) -> type[BaseModel]:
    """The fields go by aliases, since an argument may be named like one of a model's own attributes."""
    fields: dict[str, Any] = {}
    for parameter, kind in annotations_of(function):
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[f"of_{parameter.name}"] = kind, Field(default, alias=parameter.name)
    config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
    return create_model(function.__name__, __config__=config, **fields)


@lru_cache(maxsize=1024)
def _declared(function: Callable[..., Any]) -> dict[str, Any]:
    schema = _arguments_of(function).model_json_schema(schema_generator=_Untitled)
    described = {"description": text} if (text := inspect.getdoc(function)) else {}
    parameters = {key: value for key, value in schema.items() if key not in ("title", "additionalProperties")}
    return {"name": function.__name__, **described, "parameters": parameters}


def declaration(tool: Tool) -> dict[str, Any]:
    function = _declared(tool) if callable(tool) else tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise TypeError(f"tools must give functions, or declarations with a name, not {tool!r:.80}")
    return {"type": "function", "function": function}


def answer(call: dict[str, Any], tools: Sequence[Tool]) -> Message:
    try:
        result = _run(call["function"]["name"], call["function"]["arguments"], tools)
    except ToolError as error:
        result = f"{TOOL_ERROR}{error}"
    if not isinstance(result, str):
        result = "Done." if result is None else json.dumps(result, ensure_ascii=False, default=to_jsonable_python)
    return {"role": "tool", "tool_call_id": call["id"], "content": result}


def _run(name: str, text: str, tools: Sequence[Tool]) -> Any:
    known = {declaration(tool)["function"]["name"]: tool for tool in tools}
    if name not in known:
        others = f"The tools are {', '.join(known)}." if known else "There are no tools."
        raise ToolError(f"there is no tool {name[:60]!r}. {others}")
    if not callable(function := known[name]):
        raise TypeError(f"the tool {name} is only a declaration, so step must answer its calls")
    try:
        given = orjson.loads(text.strip() or "{}")
    except orjson.JSONDecodeError as error:
        raise ToolError(f"the arguments are not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ToolError("the arguments must be a JSON object")
    try:
        arguments = _arguments_of(function).model_validate(given)
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc']))[:60]}: {fault['msg']}" for fault in error.errors()[:5]]
        raise ToolError("; ".join(faults)) from None
    return function(**{field.removeprefix("of_"): value for field, value in arguments})
