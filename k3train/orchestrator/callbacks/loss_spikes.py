"""Reports loss spikes and divergence, and asks for a rollback where the config allows one."""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import Any

from k3train.checkpoint.store.rollback import new_rollback
from k3train.checkpoint.store.tiers import REMOTE, Checkpoint, Tier
from k3train.monitoring.spike_detector import LossSpikeDetector
from k3train.orchestrator.callbacks.base import Callback, Metrics, TrainerView
from k3train.rundir.anomalies import AnomalyLog, loss_anomaly
from k3train.rundir.events import Divergence, RollbackFailed, Spike
from k3train.rundir.rollbacks import REQUEST, RollbackHistory, request_rollback


class LossSpikeCallback(Callback):
    """Feeds each step's loss to a `LossSpikeDetector`, and acts on what that finds. It runs on rank 0.

    A spike opens an *anomaly*, which keeps a checkpoint from before the spike from being pruned. A *regime* is a
    stretch of steps whose losses can be compared, such as those on one data mixture. A *course* is the part of the run
    between two rollbacks. A rollback goes back a *margin* of ``resilience.rollback_margin_steps`` before the spike.
    """

    def __init__(
        self, trainer: TrainerView, rollbacks: RollbackHistory, resumed: Checkpoint | None, anomalies: AnomalyLog
    ) -> None:
        self._module = trainer.module
        self._reporter = trainer.reporter
        self._settings = trainer.config.resilience
        self._anomalies = anomalies
        self._course = rollbacks.course
        automatic = [rollback for rollback in rollbacks.rollbacks if rollback.automatic]
        self._rollbacks_left = self._settings.max_rollbacks - len(automatic)
        self._remote_step = resumed.step if resumed and resumed.tier == REMOTE else None
        self._regime: list[int] = []
        self._detector = LossSpikeDetector()

    def state_dict(self) -> dict[str, Any]:
        return {"regime": self._regime, "watch": asdict(self._detector)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._regime = state["regime"]
        self._detector = LossSpikeDetector(**state["watch"])

    @property
    def rollback_target(self) -> int | None:
        """The last step that the next automatic rollback would keep, or None if the run has no rollbacks left."""
        if self._rollbacks_left <= 0:
            return None
        first_bad_step = self._detector.first_step if self._detector.length else self._module.step + 1
        return first_bad_step - 1 - self._settings.rollback_margin_steps

    def post_record(self, trainer: TrainerView, metrics: Metrics) -> None:
        step = trainer.step
        loss = metrics["loss"]
        regime = self._module.loss_regime()
        if regime is None:
            return
        if regime != self._regime:
            self._change_regime(regime, step)
        if not (metrics["tokens"] and math.isfinite(loss)):
            return
        detector = self._detector
        # The last argument is the loss of a uniform guess.
        detector.add(step, loss, self._settings.spike_threshold, math.log(trainer.config.model.vocab_size))
        if detector.has_diverged:
            self._report_divergence(f"is still {loss:.4f} at step {step}")
        elif detector.length:
            first = detector.first_step
            reason = f"the loss spiked at step {first}, from about {detector.usual:.4f}, and has not come back"
            self._anomalies.add(loss_anomaly("spike", first, self._course, reason))
        else:
            self._anomalies.end_spikes(self._course, step)
        if detector.length == 1 and not self._is_recorded(step):
            self._reporter.record(
                Spike(
                    step=step, branch=self._course, loss=loss, expected=detector.usual, grad_norm=metrics["grad_norm"]
                )
            )
        if detector.length == self._settings.rollback_after_steps and self._settings.max_rollbacks:
            try:
                self._request_rollback(step)
            except OSError as error:
                self._reporter.record(RollbackFailed(step=step, reason=str(error)))

    def _change_regime(self, regime: list[int], step: int) -> None:
        """Starts a new baseline for the loss. A spike that is still open can then never be seen to end."""
        if self._detector.length and not self._detector.has_diverged:
            self._report_divergence(f"had not come back when the data changed at step {step}")
        self._regime = regime
        self._detector = self._detector.after_data_change()

    def _report_divergence(self, outcome: str) -> None:
        """Turns the open spike into a divergence, which is an anomaly that no later loss ends."""
        first = self._detector.first_step
        reason = f"the loss rose from about {self._detector.usual:.4f}, and {outcome}"
        if self._anomalies.add(
            loss_anomaly("divergence", first, self._course, f"it diverged at step {first}: {reason}")
        ):
            self._reporter.record(Divergence(step=first, check="loss", reason=reason))
        self._anomalies.end_spikes(self._course, first)

    def _is_recorded(self, step: int) -> bool:
        """Returns whether an earlier attempt has already recorded a spike at this step."""
        try:
            spikes = self._reporter.run.events_of(Spike)
            return any(spike.step == step and spike.branch == self._course for spike in spikes)
        except OSError:
            return False

    def _request_rollback(self, step: int) -> None:
        """Asks for a rollback to the newest checkpoint before the spike's margin, skipping the spike's batches."""
        run = self._reporter.run
        first = self._detector.first_step
        target = self.rollback_target
        if target is None:
            reason = f"it has used the {self._settings.max_rollbacks} of resilience.max_rollbacks"
            self._reporter.record(RollbackFailed(step=step, reason=reason))
            return
        shared = [checkpoint.step for checkpoint in Tier.shared(run).committed()]
        local = [checkpoint.step for checkpoint in Tier.local(run).committed()]
        remote = [self._remote_step] if self._remote_step else []
        saved_steps = sorted({*shared, *remote}) or [0]
        oldest = saved_steps[0]
        # A node-local checkpoint counts only if an older durable one exists. Should the nodes lose theirs, the resume
        # takes that one and runs the steps between again.
        saved_steps += [saved for saved in local if oldest < saved <= target]
        # Where the margin reaches beyond the oldest checkpoint, the rollback goes to that checkpoint.
        to = max((saved for saved in saved_steps if saved <= target), default=oldest)
        if to >= first:
            self._reporter.record(RollbackFailed(step=step, reason=f"no checkpoint is from before step {first}"))
        elif not run.requested(REQUEST):
            # The first and the last step whose batches are skipped.
            skip = (max(to, target) + 1, step)
            reason = f"the loss spiked at step {first}"
            request_rollback(
                run, new_rollback(to, skip, reason, automatic=True, in_remote=to not in (0, *shared, *local))
            )
