"""Notices when routing has collapsed onto a few experts."""

from __future__ import annotations

from k3train.config import ModelConfig

_STEPS = 10


class RouterCollapseCallback:
    """Collapse is an expert that nearly every token chooses, or that has eight times its share, ten steps running."""

    def __init__(self, model: ModelConfig) -> None:
        self._threshold = min(8.0, 0.9 * model.num_experts / model.num_experts_per_token)
        self._steps = 0

    def begins(self, busiest_over_mean: float | None) -> bool:
        self._steps = self._steps + 1 if (busiest_over_mean or 0) >= self._threshold else 0
        return self._steps == _STEPS
