"""One answer to one prompt, at any point of its making, and its form as bytes."""

from __future__ import annotations

import json
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from k3train.posttrain.environments.protocol import Message
from k3train.posttrain.rl.prompt_sampler import PromptRef

_ARRAYS = {"tokens": "i", "log_probs": "f", "steps": "i"}


class RolloutPhase(StrEnum):
    """In all but `WRITING` and the last two, it waits for its environment."""

    STARTING = "starting"
    WRITING = "writing"
    ACTING = "acting"
    VERIFYING = "verifying"
    DONE = "done"
    FAILED = "failed"


@dataclass(eq=False)
class Rollout:
    """`state` is the environment's snapshot from before any call that is under way, so the call can be repeated."""

    draw: PromptRef
    answer: int
    phase: RolloutPhase = RolloutPhase.STARTING
    # For each token. One that the model made has its log-probability then, and the step; all others have zeros.
    tokens: array[int] = field(default_factory=lambda: array("i"))
    log_probs: array[float] = field(default_factory=lambda: array("f"))
    steps: array[int] = field(default_factory=lambda: array("i"))
    id: str = ""
    prompt: str | list[Message] = ""
    messages: list[Message] = field(default_factory=list)  # After the prompt.
    state: Any = None
    reference_length: float | None = None
    counts_thinking: bool = False
    turn_start: int = 0
    turns_left: int = 0
    tokens_left: int = 0
    generated: int = 0
    thought: int = 0
    truncated: bool = False
    score: float | None = None
    review: dict[str, Any] = field(default_factory=dict)  # The judge's verdicts on it.
    fault: str | None = None

    @property
    def is_open(self) -> bool:
        return self.phase is not RolloutPhase.DONE and self.phase is not RolloutPhase.FAILED

    @property
    def length(self) -> int:
        """What an effort budget counts."""
        return self.thought if self.counts_thinking else self.generated

    def read(self, ids: Sequence[int]) -> None:
        """Adds tokens that are not the model's, and so are never trained on. Its next turn follows them."""
        self.tokens.extend(ids)
        self.log_probs.extend([0.0] * len(ids))
        self.steps.extend([0] * len(ids))
        self.phase, self.turn_start = RolloutPhase.WRITING, len(self.tokens)

    def write(self, token: int, log_prob: float, step: int) -> None:
        self.tokens.append(token)
        self.log_probs.append(log_prob)
        self.steps.append(step)
        self.generated, self.tokens_left = self.generated + 1, self.tokens_left - 1

    def to_bytes(self) -> bytes:
        """Deflated: a line of JSON, and then the three arrays, little-endian."""
        record = json.dumps({name: value for name, value in vars(self).items() if name not in _ARRAYS})
        return zlib.compress(b"".join([record.encode(), b"\n", *(getattr(self, name) for name in _ARRAYS)]), 1)

    @classmethod
    def from_bytes(cls, data: bytes) -> Rollout:
        """What follows the end of the stream is ignored."""
        line, _, values = zlib.decompressobj().decompress(data).partition(b"\n")
        record = json.loads(line)
        each = len(values) // len(_ARRAYS)
        for index, (name, kind) in enumerate(_ARRAYS.items()):
            record[name] = array(kind, values[index * each : (index + 1) * each])
        return cls(**record | {"draw": PromptRef(*record["draw"]), "phase": RolloutPhase(record["phase"])})
