"""The types that pass between a rank and its environment workers.

A rank sends pickles: first a list of `TaskSpec`, and then one `CallBatch` at a time. A worker runs users' code, so it
answers only in JSON, with one `WorkerReply` on each line. Chat messages and tools are in OpenAI's format, and an
environment's state is any JSON value.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import orjson

Message = dict[str, Any]
TOOL_ERROR = "Error: "  # The prefix of the result of a tool call that was refused.


class ToolError(Exception):
    """Raised by a tool to refuse a call. The model reads the message, and the episode goes on."""


class EnvironmentFault(Exception):
    """A call to an environment raised, hung or returned an invalid value. It fails one rollout."""


def all_calls(reply: Message) -> list[dict[str, Any]]:
    """Returns a reply's valid and malformed tool calls, in the order in which the model wrote them."""
    valid = reply.get("tool_calls") or ()
    malformed = reply.get("invalid_tool_calls")
    if not malformed:
        return list(valid)
    # A call's id ends in "_" and its number in the reply.
    return sorted([*valid, *malformed], key=lambda call: int(call["id"].rpartition("_")[2]))


class TaskSpec(NamedTuple):
    """What a worker needs to build the environment of one entry of ``rl.tasks``."""

    key: str  # The task's place in the config, for error messages.
    environment: str
    path: str | None
    options: dict[str, Any]
    cache_descriptor: int | None  # The file of a `ProblemCache` that the workers of one pool share.


class StartCall(NamedTuple):
    """Begins an episode. The result is a `ResetResult`. In every call, `task` is an index into ``rl.tasks``."""

    task: int
    problem: int


class ActCall(NamedTuple):
    """Gives the model's reply to the environment. The result is a `StepResult`."""

    task: int
    state: Any
    reply: Message
    last: bool  # The episode ends here, whatever the environment answers.
    verify: bool  # If the episode ends, it is scored too.


class VerifyCall(NamedTuple):
    """Scores a final state. The result is a `StepResult` without messages."""

    task: int
    state: Any


class UnreadFieldsCall(NamedTuple):
    """Asks which fields of the task's file had no effect. The result is a list of names."""

    task: int


class FirstImageCall(NamedTuple):
    """Asks for the first problem of the task's file that has an image. The result is its index, or None."""

    task: int


Call = StartCall | ActCall | VerifyCall | UnreadFieldsCall | FirstImageCall


class CallBatch(NamedTuple):
    """Calls that a worker runs in order."""

    deadline: float  # By `time.monotonic`. After it, no call but the first may begin.
    calls: list[bytes]  # Each a `Call`, pickled when it was submitted, so that later changes do not reach it.


class ReplyKind(IntEnum):
    """What a worker's reply means, and so what its value is."""

    READY = 0  # The environments are built. The value lists each task's number of problems.
    DONE = 1  # The value is the result of the next call.
    FAULT = 2  # The value says why the next call failed, or why the environments could not be built.
    LATE = 3  # The deadline has passed, so the rest of the batch will not run.


class WorkerReply(NamedTuple):
    """One message from a worker to its rank."""

    kind: ReplyKind
    value: Any = None

    def to_line(self) -> bytes:
        return orjson.dumps([self.kind, self.value], option=orjson.OPT_APPEND_NEWLINE)

    @classmethod
    def from_line(cls, line: bytes | bytearray) -> WorkerReply:
        kind, value = orjson.loads(line)
        return cls(ReplyKind(kind), value)


@dataclass(frozen=True)
class ResetResult:
    """The beginning of an episode: a validated `Problem`, with the environment's first state and its tools."""

    prompt: str | list[Message]  # Plain text is continued as it stands, outside the chat format.
    state: Any
    id: str  # Identifies the problem in the file of reference lengths, wherever it stands in its own file.
    tools: list[dict[str, Any]]
    max_turns: int
    max_tokens: int | None  # Generated tokens, over all turns.
    reference_length: float | None


@dataclass(frozen=True)
class StepResult:
    """The environment's answer to one turn of the model."""

    messages: list[Message]  # Empty if the episode is over.
    state: Any
    score: float | None  # The verifier's, if the episode is over and the call asked for it.
    parts: dict[str, float] = field(default_factory=dict)  # The named parts of that score.
