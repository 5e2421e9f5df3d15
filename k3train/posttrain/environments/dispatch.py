"""Runs one call on an environment inside a worker, and validates what the environment returns.

A value that breaks the interface raises `EnvironmentFault`. The `state` of a result is already serialized.
"""

from __future__ import annotations

import json
import numbers
from dataclasses import replace
from typing import Any

import orjson
import xxhash

from k3train.posttrain.environments.interface import Environment, Problem
from k3train.posttrain.environments.protocol import (
    TOOL_ERROR,
    ActCall,
    Call,
    EnvironmentFault,
    FirstImageCall,
    Message,
    ResetResult,
    StartCall,
    StepResult,
    UnreadFieldsCall,
    VerifyCall,
    all_calls,
)
from k3train.posttrain.environments.scores import score_of
from k3train.text import replace_surrogates

# Makes orjson refuse dataclasses and dates, which would come back from JSON as something else.
_STRICT = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME


def id_of(prompt: str | list[Message]) -> str:
    """Returns the default id of a problem, which is a hash of its prompt."""
    return xxhash.xxh3_64_hexdigest(orjson.dumps(prompt, option=orjson.OPT_SORT_KEYS))


def run_call(environment: Environment, call: Call) -> ResetResult | StepResult | list[str] | int | None:
    """Runs a call from the rank on the environment of its task."""
    match call:
        case StartCall():
            return start(environment, call.problem)
        case ActCall():
            return act(environment, call.state, call.reply, call.last, call.verify)
        case VerifyCall():
            return verify(environment, call.state)
        case FirstImageCall():
            return getattr(environment, "first_with_image", None)
        case UnreadFieldsCall():
            return [str(name) for name in getattr(environment, "unread_fields", ())]


def start(environment: Environment, index: int) -> ResetResult:
    """Begins an episode of problem `index`."""
    problem = environment.start(index)
    if not isinstance(problem, Problem):
        raise EnvironmentFault(f"start must return a k3train.Problem, not {problem!r:.80}")
    tools = []
    if listed := environment.tools():
        from k3train.posttrain.environments.tools import declaration

        tools = [declaration(tool) for tool in listed]
    _check_prompt(problem.prompt)
    if isinstance(problem.prompt, str) and tools:
        raise EnvironmentFault('tools need a prompt of messages, such as [{"role": "user", "content": "..."}]')
    return ResetResult(
        prompt=problem.prompt,
        state=_snapshot(environment),
        id=id_of(problem.prompt) if problem.id is None else str(problem.id),
        tools=tools,
        max_turns=_positive(problem, "max_turns", int),
        max_tokens=None if problem.max_tokens is None else _positive(problem, "max_tokens", int),
        reference_length=None if problem.reference_length is None else _positive(problem, "reference_length", float),
    )


def act(environment: Environment, state: Any, reply: Message, last: bool, should_verify: bool) -> StepResult:
    """Gives the model's reply to the environment in `state`. `ActCall` explains the arguments."""
    environment.restore(state)
    reply = _without_surrogates(reply)
    if reply.get("invalid_tool_calls"):
        messages = _errors_for(reply)
    else:
        call_ids = [call["id"] for call in reply.get("tool_calls") or ()]
        messages = _checked_messages(environment.step(reply), call_ids)
    snapshot = _snapshot(environment)
    is_over = last or not messages
    if is_over and should_verify:
        # The state goes through JSON, so that the score is the same as that of a later `VerifyCall`.
        return replace(verify(environment, orjson.loads(orjson.dumps(snapshot))), state=snapshot)
    return StepResult(messages=[] if is_over else messages, state=snapshot, score=None)


def _errors_for(reply: Message) -> list[Message]:
    """Returns a tool message with an error for each call of a reply that has a malformed call.

    None of that reply's calls reaches the environment, not even the valid ones.
    """
    reasons = {call["id"]: "it was not run, since another call is malformed" for call in reply["tool_calls"]}
    reasons |= {call["id"]: f"the call is malformed: {call['error']}" for call in reply["invalid_tool_calls"]}
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": f"{TOOL_ERROR}{reasons[call['id']]}"}
        for call in all_calls(reply)
    ]


def verify(environment: Environment, state: Any) -> StepResult:
    """Returns the end of an episode, with the verifier's score for `state`."""
    environment.restore(state)
    score = score_of(environment.verify())
    return StepResult(messages=[], state=None, score=score.total, parts=score.parts)


def _positive(problem: Problem, name: str, kind: type) -> Any:
    """Returns the problem's field `name` as a `kind`, which is int or float. It must be above 0."""
    value: Any = getattr(problem, name)
    if not isinstance(value, numbers.Integral if kind is int else numbers.Real) or not 0 < float(value) < 2**63:
        noun = "whole number" if kind is int else "number"
        raise EnvironmentFault(f"{name} must be a {noun} above 0, not {value!r:.80}")
    return kind(value)


def _is_text_message(message: Any, *roles: str) -> bool:
    return isinstance(message, dict) and message.get("role") in roles and isinstance(message.get("content"), str)


def _check_prompt(prompt: Any) -> None:
    if not isinstance(prompt, str | list) or not prompt:
        raise EnvironmentFault(f"a prompt must be text or a list of messages, and not empty: {prompt!r:.80}")
    if isinstance(prompt, list) and not all(_is_text_message(message, "system", "user") for message in prompt):
        from k3train.data.prepare.parsing.tracking import TrackedObject
        from k3train.data.prepare.records import BrokenRecord
        from k3train.posttrain.environments.problem_file import prompt_messages
        from k3train.storage import locate

        try:
            # This only validates the messages. The empty object stands for a record with no other fields.
            prompt_messages(prompt, TrackedObject({}), "prompt", locate("."))
        except BrokenRecord as error:
            raise EnvironmentFault(f"the prompt: {error}") from None


def _without_surrogates(value: Any) -> Any:
    """Replaces lone surrogates in a JSON value. A model can write one as an escape, and no snapshot could hold it."""
    if isinstance(value, dict):
        return {key: _without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_surrogates(item) for item in value]
    return replace_surrogates(value, "?") if isinstance(value, str) and not value.isascii() else value


def _checked_messages(given: Any, unanswered_ids: list[str]) -> list[Message]:
    """Turns what `Environment.step` returned into messages. Each tool message must answer one of the calls."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}] if given else []
    if not isinstance(given, list | tuple | None):
        raise EnvironmentFault(f"step must return a list of messages, text or None, not {given!r:.80}")
    for message in given or ():
        if not _is_text_message(message, "tool", "user"):
            raise EnvironmentFault(f"a message from step needs the role tool or user, and text: {message!r:.120}")
        if message["role"] == "user":
            unanswered_ids = []
        elif message.get("tool_call_id") in unanswered_ids:
            unanswered_ids.remove(message["tool_call_id"])
        else:
            raise EnvironmentFault(
                "a tool message from step must have the tool_call_id of a call that has no result yet, and come "
                f"before any user message: {message!r:.120}"
            )
    return _without_surrogates(list(given or ()))


def _snapshot(environment: Environment) -> orjson.Fragment:
    """Returns the environment's snapshot, serialized as JSON."""
    state = environment.snapshot()
    try:
        text = orjson.dumps(state, option=_STRICT)
        if b"null" in text:  # orjson writes NaN as null, so the standard library checks for NaN.
            json.dumps(state, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise EnvironmentFault(f"the snapshot must be JSON: {error}") from None
    return orjson.Fragment(text)
