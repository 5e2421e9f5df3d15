"""All the callbacks of a run, in the order in which they are called."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from k3train.checkpoint.coordination import gather_to_rank0
from k3train.checkpoint.store.tiers import Checkpoint
from k3train.orchestrator.callbacks.base import Callback, Metrics, TrainerView
from k3train.orchestrator.callbacks.corruption import CorruptionReporter
from k3train.orchestrator.callbacks.determinism import DeterminismCallback
from k3train.orchestrator.callbacks.loss_spikes import LossSpikeCallback
from k3train.orchestrator.callbacks.model_stats import ModelStatsCallback
from k3train.orchestrator.callbacks.profiler import ProfilerCallback
from k3train.orchestrator.callbacks.router_collapse import RouterCollapseCallback
from k3train.orchestrator.callbacks.stragglers import StragglerCallback
from k3train.orchestrator.callbacks.system_stats import SystemStatsCallback
from k3train.orchestrator.callbacks.user import UserCallback
from k3train.orchestrator.callbacks.weight_checksums import WeightChecksumCallback
from k3train.rundir.anomalies import AnomalyLog
from k3train.rundir.rollbacks import RollbackHistory


class CallbackList(Callback):
    """Calls each hook of the built-in callbacks and of the user's. All ranks build it together, after any resume.

    Args:
        resumed: The checkpoint that the run has resumed from, if any.
        kernels: The chosen kernel backends, on which the run's exact numbers depend.
        anomalies: The run's log of anomalies. Only rank 0 has it, so only rank 0 gets the callbacks that write to it.
    """

    def __init__(
        self,
        trainer: TrainerView,
        user_callbacks: Sequence[UserCallback],
        rollbacks: RollbackHistory,
        resumed: Checkpoint | None,
        kernels: object,
        anomalies: AnomalyLog | None,
    ) -> None:
        nodes = gather_to_rank0(trainer.reporter.node)
        self._user_callbacks = user_callbacks
        self.profiler = ProfilerCallback(trainer)
        self.corruption = CorruptionReporter(trainer.config, trainer.reporter, rollbacks.course, anomalies)
        self.weight_checksums = WeightChecksumCallback(trainer, nodes, self.corruption)
        self._callbacks: list[Callback] = [
            # This one comes first, so that its timing ends before the collectives of the others.
            StragglerCallback(trainer, nodes, self.profiler),
            self.profiler,
            ModelStatsCallback(),
            SystemStatsCallback(),
            *user_callbacks,
            # This one comes after the user's callbacks, whose post_optim_step may change the weights.
            self.weight_checksums,
        ]
        self.loss_spikes: LossSpikeCallback | None = None
        self.determinism: DeterminismCallback | None = None
        self._built_in_by_state_key: dict[str, Callback] = {}
        if anomalies:
            self.loss_spikes = LossSpikeCallback(trainer, rollbacks, resumed, anomalies)
            self.determinism = DeterminismCallback(trainer, kernels, rollbacks, self.corruption)
            self._built_in_by_state_key = {"spikes": self.loss_spikes, "replay": self.determinism}
            self._callbacks += [self.loss_spikes, self.determinism, RouterCollapseCallback(trainer.config.model)]

    def pre_train(self, trainer: TrainerView) -> None:
        for callback in self._callbacks:
            callback.pre_train(trainer)

    def pre_step(self, trainer: TrainerView) -> None:
        for callback in self._callbacks:
            callback.pre_step(trainer)

    def pre_optim_step(self, trainer: TrainerView) -> None:
        for callback in self._callbacks:
            callback.pre_optim_step(trainer)

    def post_optim_step(self, trainer: TrainerView, metrics: Metrics) -> None:
        for callback in self._callbacks:
            callback.post_optim_step(trainer, metrics)

    def post_step(self, trainer: TrainerView, metrics: Metrics) -> None:
        for callback in self._callbacks:
            callback.post_step(trainer, metrics)

    def post_record(self, trainer: TrainerView, metrics: Metrics) -> None:
        for callback in self._callbacks:
            callback.post_record(trainer, metrics)

    def close(self) -> None:
        for callback in self._callbacks:
            callback.close()

    def state_dict(self) -> dict[str, Any]:
        """Returns the callbacks' part of a checkpoint's state. The user's lie under ``callbacks``, by name."""
        state = {key: callback.state_dict() for key, callback in self._built_in_by_state_key.items()}
        user_states = {callback.name: callback.state_dict() for callback in self._user_callbacks}
        if any(user_states.values()):
            state["callbacks"] = user_states
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the callbacks from a checkpoint's state. One that the checkpoint lacks starts afresh."""
        for key, callback in self._built_in_by_state_key.items():
            if saved := state.get(key):
                callback.load_state_dict(saved)
        for user_callback in self._user_callbacks:
            if saved := state.get("callbacks", {}).get(user_callback.name):
                user_callback.load_state_dict(saved)
