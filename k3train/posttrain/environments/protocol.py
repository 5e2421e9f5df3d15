"""What passes between a rank and its environments. Messages and tools are in OpenAI's form, and states are JSON."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
TOOL_ERROR = "Error: "  # Begins the result of a call that was refused.


def all_calls(reply: Message) -> list[dict[str, Any]]:
    """A reply's sound and malformed calls, in the order in which the model wrote them."""
    calls = [*(reply.get("tool_calls") or ()), *(reply.get("invalid_tool_calls") or ())]
    return (
        sorted(calls, key=lambda call: int(call["id"].rpartition("_")[2])) if reply.get("invalid_tool_calls") else calls
    )


class EnvironmentFault(Exception):
    """A call threw, hung or gave what it must not. It costs one rollout."""


@dataclass(frozen=True)
class ResetResult:
    """A `prompt` that is text is continued as it stands, outside the chat format."""

    prompt: str | list[Message]
    state: Any
    id: str  # Names the problem for its reference length, wherever it stands in its file.
    tools: list[dict[str, Any]]
    max_turns: int
    max_tokens: int | None  # Generated, over all turns.
    reference_length: float | None


@dataclass(frozen=True)
class StepResult:
    """With no `messages` for the model, the episode is over, and `score` is the verifier's if that was asked."""

    messages: list[Message]
    state: Any
    score: float | None
