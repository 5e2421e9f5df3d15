"""Reports when routing has collapsed onto a few experts."""

from __future__ import annotations

from k3train.config import ModelConfig
from k3train.orchestrator.callbacks.base import Callback, Metrics, TrainerView
from k3train.rundir.events import ExpertCollapse

_STEPS_IN_A_ROW = 10


class RouterCollapseCallback(Callback):
    """Records an event when one expert is overloaded for ten steps in a row. It runs on rank 0.

    An expert is overloaded if nearly every token chooses it, or if it has eight times the mean load.
    """

    def __init__(self, model: ModelConfig) -> None:
        # Loads are relative to the mean, so an expert that every token chooses has the load experts / top-k.
        self._threshold = min(8.0, 0.9 * model.num_experts / model.num_experts_per_token)
        self._overloaded_steps = 0

    def post_record(self, trainer: TrainerView, metrics: Metrics) -> None:
        load = metrics.get("expert_load", 0)
        self._overloaded_steps = self._overloaded_steps + 1 if load >= self._threshold else 0
        if self._overloaded_steps == _STEPS_IN_A_ROW:
            trainer.reporter.record(ExpertCollapse(step=trainer.step, expert_load=load))
