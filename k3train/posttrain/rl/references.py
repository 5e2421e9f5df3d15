"""Each problem's reference length, which an effort budget and the judge's length rule multiply."""

from __future__ import annotations

from k3train.config import Config
from k3train.posttrain.rl.rollout import Rollout


class References:
    def __init__(self, config: Config) -> None:
        self._tasks = config.rl.tasks

    def of(self, rollout: Rollout) -> float | None:
        return rollout.reference_length
