"""What users implement. docs/environments.md has an example."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from k3train.posttrain.environments.protocol import Message


class ToolError(Exception):
    """A tool refuses a call. The model reads the message, and the episode goes on."""


@dataclass(frozen=True)
class Problem:
    """How an episode begins. A `prompt` is chat messages in OpenAI's form, or plain text that the model continues."""

    prompt: str | list[Message]
    _: KW_ONLY
    max_turns: int = 16
    max_tokens: int | None = None  # Generated, over all turns.
    reference_length: float | None = None
    id: str | None = None  # Names it in the file of reference lengths. By default, a hash of the prompt.


class Environment(ABC):
    """One object plays many episodes by turns: `restore` comes before each call, and `snapshot` after it.

    So whatever an episode changes belongs in `state`, unless those two are overridden.
    """

    state: Any

    @abstractmethod
    def __len__(self) -> int:
        """The number of problems."""

    @abstractmethod
    def start(self, index: int) -> Problem:
        """Sets the state in which that problem begins, which must be the same each time."""

    @abstractmethod
    def verify(self) -> float:
        """The reward for the final state, usually from 0 to 1."""

    def tools(self) -> Sequence[Callable[..., Any] | dict[str, Any]]:
        """Functions, which the model knows by their names, annotations and docstrings.

        A declaration in OpenAI's form is shown as it stands, and `step` must then answer its calls.
        """
        return ()

    def step(self, reply: Message) -> list[Message] | str | None:
        """Answers the model's turn with tool or user messages, or a user's text. Nothing ends the episode.

        By default it runs the reply's calls in order, so a reply with none is the last.
        """
        if not reply.get("tool_calls"):
            return None
        from k3train.posttrain.environments.tools import answer

        return [answer(call, self.tools()) for call in reply["tool_calls"]]

    def snapshot(self) -> Any:
        """All that `restore` needs, as JSON values."""
        if not hasattr(self, "state"):
            raise AttributeError("start must set self.state, unless snapshot and restore are overridden")
        return self.state

    def restore(self, snapshot: Any) -> None:
        self.state = snapshot
