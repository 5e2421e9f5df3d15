"""The interface that users implement to define an RL environment. docs/environments.md has an example."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from k3train.posttrain.environments.protocol import Message, ToolError

__all__ = ["Environment", "Problem", "ToolError"]


@dataclass(frozen=True)
class Problem:
    """How an episode begins. `prompt` is chat messages in OpenAI's format, or plain text for the model to continue."""

    prompt: str | list[Message]
    _: KW_ONLY
    max_turns: int = 16
    max_tokens: int | None = None  # Generated tokens, over all turns.
    reference_length: float | None = None  # In tokens. An effort budget is a multiple of it.
    id: str | None = None  # Names it in the file of reference lengths. By default, a hash of the prompt.


class Environment(ABC):
    """Poses problems, answers the model's turns, and scores the final state.

    One object serves many interleaved episodes: `restore` runs before each call, and `snapshot` after it. So whatever
    an episode changes belongs in `state`, unless those two methods are overridden.
    """

    state: Any

    @abstractmethod
    def __len__(self) -> int:
        """Returns the number of problems."""

    @abstractmethod
    def start(self, index: int) -> Problem:
        """Sets `state` for the beginning of a problem, and returns the problem. An index must always give the same."""

    @abstractmethod
    def verify(self) -> float | Mapping[str, float | None]:
        """Returns the score of the final state, usually from 0 to 1, or its named parts.

        The score is the sum of the parts, unless an entry named ``score`` gives it. A part that is None is absent.
        """

    def tools(self) -> Sequence[Callable[..., Any] | dict[str, Any]]:
        """Returns the functions that the model may call. It sees their names, annotations and docstrings.

        A declaration in OpenAI's format is shown as it stands, and `step` must then answer its calls.
        """
        return ()

    def step(self, reply: Message) -> list[Message] | str | None:
        """Answers the model's turn with tool or user messages, or with a user's text. None ends the episode.

        By default it runs the reply's tool calls in order, so a reply without any is the last.
        """
        if not reply.get("tool_calls"):
            return None
        # It imports pydantic, which a worker without tools need not load.
        from k3train.posttrain.environments.tools import run_tool_call

        return [run_tool_call(call, self.tools()) for call in reply["tool_calls"]]

    def snapshot(self) -> Any:
        """Returns all that `restore` needs, as JSON values."""
        if not hasattr(self, "state"):
            raise AttributeError("start must set self.state, unless snapshot and restore are overridden")
        return self.state

    def restore(self, snapshot: Any) -> None:
        """Returns the environment to the state of an earlier `snapshot`."""
        self.state = snapshot
