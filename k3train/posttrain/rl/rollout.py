"""The record of one rollout at any point of its episode, and its serialization."""

from __future__ import annotations

import json
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from k3train.data.dataset import MediaItem
from k3train.posttrain.environments.protocol import Message
from k3train.posttrain.rl.prompt_sampler import PromptRef

_ARRAYS = {"tokens": "i", "log_probs": "f", "steps": "i"}  # The per-token fields, with their type codes.
_NOT_SERIALIZED = "experts", "images"  # At kilobytes for each token, they would not fit a row in a checkpoint.


class RolloutPhase(StrEnum):
    """Where a rollout stands in its episode."""

    STARTING = "starting"  # It waits for its environment to pose the problem.
    WRITING = "writing"  # The model is generating its turn.
    ACTING = "acting"  # It waits for its environment to answer that turn.
    VERIFYING = "verifying"  # It ran out of room, and waits for its score.
    DONE = "done"
    FAILED = "failed"


@dataclass(eq=False)
class Rollout:
    """One answer to one prompt, finished or not.

    Checkpoints store its fields by name, and `prompt_ref` as ``draw``.
    """

    prompt_ref: PromptRef
    answer: int  # Its index in its group.
    phase: RolloutPhase = RolloutPhase.STARTING
    # One entry for each token. A generated token has its log-probability when it was sampled, and the training step
    # that sampled it. Tokens of the prompt and of the environment have 0 in both.
    tokens: array[int] = field(default_factory=lambda: array("i"))
    log_probs: array[float] = field(default_factory=lambda: array("f"))
    steps: array[int] = field(default_factory=lambda: array("i"))
    id: str = ""  # The id of its problem.
    prompt: str | list[Message] = ""
    messages: list[Message] = field(default_factory=list)  # All turns after the prompt.
    state: Any = None  # The environment's snapshot from before any pending call, so that a resume can repeat the call.
    reference_length: float | None = None  # The problem's own, if it has one.
    counts_thinking: bool = False  # Whether only `thought` counts against its effort budget, a limit on length.
    turn_start: int = 0  # The index in `tokens` at which the model's current turn begins.
    turns_left: int = 0
    tokens_left: int = 0
    generated: int = 0  # Tokens that the model generated, over all turns.
    thought: int = 0  # Those of them that were thinking.
    truncated: bool = False  # Whether a limit on tokens cut it short.
    score: float | None = None  # The verifier's.
    parts: dict[str, float] = field(default_factory=dict)  # The named parts of that score, if the verifier gave any.
    review: dict[str, Any] = field(default_factory=dict)  # The judge's verdicts on it.
    fault: str | None = None  # Why it failed.
    # The experts that an engine chose, [positions, layers, experts for each token], at the first positions of `tokens`.
    experts: np.ndarray | None = None
    images: Sequence[tuple[int, MediaItem]] = ()  # The prompt's, each with the index of its first placeholder token.

    @property
    def is_open(self) -> bool:
        """Whether the episode is still going on."""
        return self.phase is not RolloutPhase.DONE and self.phase is not RolloutPhase.FAILED

    @property
    def length(self) -> int:
        """The number of tokens that an effort budget counts."""
        return self.thought if self.counts_thinking else self.generated

    @property
    def first_step(self) -> int | None:
        """The training step that sampled its first token, if it has one."""
        steps = np.array(self.steps)
        return int(steps[steps > 0][0]) if self.generated else None

    @property
    def positions_with_experts(self) -> int:
        return 0 if self.experts is None else len(self.experts)

    def append_experts(self, experts: np.ndarray) -> None:
        """Appends the experts of the next positions. The last token has not been read yet, and so has none."""
        joined = experts if self.experts is None else np.concatenate([self.experts, experts])
        self.experts = joined[: len(self.tokens) - 1].astype(np.uint16, copy=False)

    def append_context(self, ids: Sequence[int]) -> None:
        """Appends tokens of the prompt or the environment, which are never trained on, and begins the model's turn."""
        self.tokens.extend(ids)
        self.log_probs.extend([0.0] * len(ids))
        self.steps.extend([0] * len(ids))
        self.phase = RolloutPhase.WRITING
        self.turn_start = len(self.tokens)

    def append_generated(self, token: int, log_prob: float, step: int) -> None:
        """Appends a token that the model sampled in training step `step`."""
        self.tokens.append(token)
        self.log_probs.append(log_prob)
        self.steps.append(step)
        self.generated += 1
        self.tokens_left -= 1

    def to_bytes(self) -> bytes:
        """Serializes the rollout as a zlib stream of one line of JSON and then the three arrays, little-endian.

        Its experts and images are left out.
        """
        record: dict[str, Any] = {"draw": self.prompt_ref}
        apart = "prompt_ref", *_ARRAYS, *_NOT_SERIALIZED
        record |= {name: value for name, value in vars(self).items() if name not in apart}
        arrays = [getattr(self, name) for name in _ARRAYS]
        return zlib.compress(b"".join([json.dumps(record).encode(), b"\n", *arrays]), 1)

    @classmethod
    def from_bytes(cls, data: bytes) -> Rollout:
        """Reverses `to_bytes`. Padding after the end of the stream is ignored."""
        line, _, values = zlib.decompressobj().decompress(data).partition(b"\n")
        record = json.loads(line)
        array_bytes = len(values) // len(_ARRAYS)
        for index, (name, kind) in enumerate(_ARRAYS.items()):
            record[name] = array(kind, values[index * array_bytes : (index + 1) * array_bytes])
        record["prompt_ref"] = PromptRef(*record.pop("draw"))
        record["phase"] = RolloutPhase(record["phase"])
        return cls(**record)
