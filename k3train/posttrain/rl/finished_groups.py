"""The prompts that a step has finished, with a few numbers for each answer that every rank knows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from k3train.parallel.mesh import Mesh
from k3train.posttrain.environments.protocol import TOOL_ERROR, all_calls
from k3train.posttrain.rl.prompt_sampler import PromptRef
from k3train.posttrain.rl.rollout import Rollout, RolloutPhase


def summed(mesh: Mesh, values: np.ndarray) -> np.ndarray:
    """Where one rank has each value and the others have 0, the sum is exact."""
    return mesh.dp.all_reduce(torch.from_numpy(values).to(mesh.device)).cpu().numpy()


def _call_counts(rollout: Rollout) -> tuple[int, int, int]:
    """All its tool calls; those that are malformed; and the sound ones that their tool refused."""
    calls = malformed = refused = 0
    was_run = False
    for message in rollout.messages:
        if message["role"] == "assistant":
            calls += len(all_calls(message))
            malformed += len(message.get("invalid_tool_calls") or ())
            was_run = not message.get("invalid_tool_calls")
        elif was_run and message["role"] == "tool" and message["content"].startswith(TOOL_ERROR):
            refused += 1
    return calls, malformed, refused


class FinishedGroups:
    """`own` are the rollouts on this rank. Each array is [prompts, answers], with NaN for what is unknown."""

    def __init__(
        self,
        mesh: Mesh,
        draws: Sequence[PromptRef],
        answers: int,
        own: Sequence[Rollout],
        reference_of: Callable[[Rollout], float | None],
    ) -> None:
        self.draws = draws
        self.own = own
        self._prompts = {draw.serial: index for index, draw in enumerate(draws)}
        facts = np.zeros((11, len(draws), answers))
        for rollout in own:
            sizes = len(rollout.tokens), rollout.generated, rollout.length
            unknown = [np.nan if value is None else value for value in (rollout.score, reference_of(rollout))]
            flags = rollout.phase is RolloutPhase.DONE, rollout.truncated, isinstance(rollout.prompt, list)
            facts[:, *self.place(rollout)] = *flags, *sizes, *_call_counts(rollout), *unknown
        facts = summed(mesh, facts)
        self.done, self.truncated, self.is_chat = facts[:3].astype(bool)
        self.tokens, self.generated, self.length = facts[3:6].astype(np.int64)
        self.calls, self.malformed_calls, self.tool_errors = facts[6:9].astype(np.int64)
        self.score, self.reference = facts[9:]

    def place(self, rollout: Rollout) -> tuple[int, int]:
        return self._prompts[rollout.draw.serial], rollout.answer
