"""The prompts that a step has finished, with a few numbers for each answer that every rank knows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.rollout import Phase, Rollout
from k3train.posttrain.rl.syllabus import Draw


def summed(mesh: Mesh, values: np.ndarray) -> np.ndarray:
    """Where one rank has each value and the others have 0, the sum is exact."""
    return mesh.dp.all_reduce(torch.from_numpy(values).to(mesh.device)).cpu().numpy()


class Harvest:
    """`own` are the rollouts on this rank. Each array is [prompts, answers], with NaN for what is unknown."""

    def __init__(
        self,
        mesh: Mesh,
        draws: Sequence[Draw],
        answers: int,
        own: Sequence[Rollout],
        reference_of: Callable[[Rollout], float | None],
    ) -> None:
        self.draws, self.own = draws, own
        self._prompts = {draw.serial: index for index, draw in enumerate(draws)}
        facts = np.zeros((7, len(draws), answers))
        for rollout in own:
            sizes = len(rollout.tokens), rollout.generated, rollout.length
            unknown = [np.nan if value is None else value for value in (rollout.score, reference_of(rollout))]
            facts[:, *self.place(rollout)] = rollout.phase is Phase.DONE, rollout.truncated, *sizes, *unknown
        facts = summed(mesh, facts)
        self.done, self.truncated = facts[:2].astype(bool)
        self.tokens, self.generated, self.length = facts[2:5].astype(np.int64)
        self.score, self.reference = facts[5:]

    def place(self, rollout: Rollout) -> tuple[int, int]:
        return self._prompts[rollout.draw.serial], rollout.answer
