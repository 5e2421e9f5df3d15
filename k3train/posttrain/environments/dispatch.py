"""Carries out one call on an environment, and holds what it gives to the interface. Each gives a line of JSON."""

from __future__ import annotations

import json
import math
import numbers
from typing import Any

import orjson
import xxhash

from k3train.posttrain.environments.interface import Environment, Problem
from k3train.posttrain.environments.protocol import TOOL_ERROR, EnvironmentFault, Message, all_calls

# These would come back from JSON as something else.
_STRICT = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME


def id_of(prompt: str | list[Message]) -> str:
    return xxhash.xxh3_64_hexdigest(orjson.dumps(prompt, option=orjson.OPT_SORT_KEYS))


def start(environment: Environment, index: int) -> dict[str, Any]:
    if not isinstance(problem := environment.start(index), Problem):
        raise EnvironmentFault(f"start must return a k3train.Problem, not {problem!r:.80}")
    tools = []
    if listed := environment.tools():
        from k3train.posttrain.environments.tools import declaration

        tools = [declaration(tool) for tool in listed]
    _check_prompt(problem.prompt)
    if isinstance(problem.prompt, str) and tools:
        raise EnvironmentFault('tools need a prompt of messages, such as [{"role": "user", "content": "..."}]')
    return {
        "prompt": problem.prompt,
        "state": _snapshot(environment),
        "id": id_of(problem.prompt) if problem.id is None else str(problem.id),
        "tools": tools,
        "max_turns": _positive(problem, "max_turns", int),
        "max_tokens": None if problem.max_tokens is None else _positive(problem, "max_tokens", int),
        "reference_length": None if problem.reference_length is None else _positive(problem, "reference_length", float),
    }


def act(environment: Environment, state: Any, reply: Message, last: bool, verified: bool) -> dict[str, Any]:
    environment.restore(state)
    reply = _mended(reply)
    if reply.get("invalid_tool_calls"):
        messages = _errors_for(reply)
    else:
        messages = _messages(environment.step(reply), [call["id"] for call in reply.get("tool_calls") or ()])
    snapshot = _snapshot(environment)
    over = last or not messages
    # From the snapshot, so that the score is the same as that of a later call of `verify`.
    score = verify(environment, orjson.loads(orjson.dumps(snapshot))) if over and verified else None
    return {"messages": [] if over else messages, "state": snapshot, "score": score}


def _errors_for(reply: Message) -> list[Message]:
    """The results of a reply with a malformed call. The environment sees no part of such a reply."""
    reasons = {call["id"]: "it was not run, since another call is malformed" for call in reply["tool_calls"]}
    reasons |= {call["id"]: f"the call is malformed: {call['error']}" for call in reply["invalid_tool_calls"]}
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": f"{TOOL_ERROR}{reasons[call['id']]}"}
        for call in all_calls(reply)
    ]


def unread_fields(environment: Environment) -> list[str]:
    return [str(name) for name in getattr(environment, "unread_fields", ())]


def verify(environment: Environment, state: Any) -> float:
    environment.restore(state)
    score: Any = environment.verify()
    if not hasattr(score, "__float__") or not math.isfinite(score):
        raise EnvironmentFault(f"verify must return a finite number, not {score!r:.80}")
    return float(score)


def _positive(problem: Problem, name: str, kind: type) -> Any:
    value: Any = getattr(problem, name)
    if not isinstance(value, numbers.Integral if kind is int else numbers.Real) or not 0 < float(value) < 2**63:
        raise EnvironmentFault(f"{name} must be a {'whole ' * (kind is int)}number above 0, not {value!r:.80}")
    return kind(value)


def _is_plain(message: Any, *roles: str) -> bool:
    return isinstance(message, dict) and message.get("role") in roles and isinstance(message.get("content"), str)


def _check_prompt(prompt: Any) -> None:
    if not isinstance(prompt, str | list) or not prompt:
        raise EnvironmentFault(f"a prompt must be text or a list of messages, and not empty: {prompt!r:.80}")
    if isinstance(prompt, list) and not all(_is_plain(message, "system", "user") for message in prompt):
        from k3train.data.prepare.parsing.tracking import TrackedObject
        from k3train.data.prepare.records import BrokenRecord
        from k3train.posttrain.environments.problem_file import text_messages

        try:
            text_messages(prompt, TrackedObject({}), "prompt")
        except BrokenRecord as error:
            raise EnvironmentFault(f"the prompt: {error}") from None


def _mended(value: Any) -> Any:
    """A model can write half a surrogate pair as an escape, and no snapshot could hold it."""
    if isinstance(value, dict):
        return {key: _mended(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_mended(item) for item in value]
    return value.encode(errors="replace").decode() if isinstance(value, str) and not value.isascii() else value


def _messages(given: Any, calls: list[str]) -> list[Message]:
    if isinstance(given, str):
        given = [{"role": "user", "content": given}] if given else []
    if not isinstance(given, list | tuple | None):
        raise EnvironmentFault(f"step must return a list of messages, text or None, not {given!r:.80}")
    for message in given or ():
        if not _is_plain(message, "tool", "user"):
            raise EnvironmentFault(f"a message from step needs the role tool or user, and text: {message!r:.120}")
        if message["role"] == "user":
            calls = []
        elif message.get("tool_call_id") in calls:
            calls.remove(message["tool_call_id"])
        else:
            raise EnvironmentFault(
                "a tool message from step must have the tool_call_id of a call that has no result yet, and come "
                f"before any user message: {message!r:.120}"
            )
    return _mended(list(given or ()))


def _snapshot(environment: Environment) -> orjson.Fragment:
    state = environment.snapshot()
    try:
        text = orjson.dumps(state, option=_STRICT)
        if b"null" in text:  # That is also what orjson makes of NaN.
            json.dumps(state, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise EnvironmentFault(f"the snapshot must be JSON: {error}") from None
    return orjson.Fragment(text)
