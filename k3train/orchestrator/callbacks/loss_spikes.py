"""Rank 0 reports a spike of the loss or a divergence, and asks for a rollback where the config allows one."""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import Any

from k3train.checkpoint.store.rollback import new_rollback
from k3train.checkpoint.store.tiers import REMOTE, Checkpoint, Tier
from k3train.monitoring.spike_detector import LossSpikeDetector
from k3train.orchestrator.train_module import TrainModule
from k3train.rundir.anomalies import AnomalyLog, of_loss
from k3train.rundir.events import Divergence, RollbackFailed, Spike
from k3train.rundir.reporter import RankReporter
from k3train.rundir.rollbacks import REQUEST, RollbackHistory, ask_for


class LossSpikeCallback:
    """`saved` is what `state` gave when the checkpoint `resumed` was made."""

    def __init__(
        self,
        trainer: TrainModule,
        link: RankReporter,
        lineage: RollbackHistory,
        resumed: Checkpoint | None,
        saved: dict[str, Any] | None,
        anomalies: AnomalyLog,
    ) -> None:
        self._anomalies = anomalies
        self._trainer = trainer
        self._link = link
        self._settings = trainer.config.resilience
        self._branch = lineage.branch
        self._left = self._settings.max_rollbacks - sum(rollback.automatic for rollback in lineage.rollbacks)
        self._in_remote = resumed.step if resumed and resumed.tier == REMOTE else None
        self._regime: list[int] = saved["regime"] if saved else []
        self._watch = LossSpikeDetector(**saved["watch"]) if saved else LossSpikeDetector()

    def state(self) -> dict[str, Any]:
        return {"regime": self._regime, "watch": asdict(self._watch)}

    @property
    def way_back(self) -> int | None:
        """The last step that the next automatic rollback would keep, if there may be one."""
        first = self._watch.first_step if self._watch.length else self._trainer.step + 1
        return first - 1 - self._settings.rollback_margin_steps if self._left > 0 else None

    def after_step(self, line: dict[str, Any]) -> None:
        step = line["step"]
        loss = line["loss"]
        if (regime := self._trainer.loss_regime()) is None:
            return
        if regime != self._regime:
            if self._watch.length and not self._watch.has_diverged:
                self._report_divergence(f"had not come back when the data changed at step {step}")
            self._regime = regime
            self._watch = self._watch.for_other_data()
        if not (line["tokens"] and math.isfinite(loss)):
            return
        watch = self._watch
        watch.add(step, loss, self._settings.spike_threshold, math.log(self._trainer.config.model.vocab_size))
        if watch.has_diverged:
            self._report_divergence(f"is still {loss:.4f} at step {step}")
        elif watch.length:
            reason = f"the loss spiked at step {watch.first_step}, from about {watch.usual:.4f}, and has not come back"
            self._anomalies.add(of_loss("spike", watch.first_step, self._branch, reason))
        else:
            self._anomalies.end_spikes(self._branch, step)
        if watch.length == 1 and not self._is_known(step):
            self._link.record(
                Spike(step=step, branch=self._branch, loss=loss, expected=watch.usual, grad_norm=line["grad_norm"])
            )
        if watch.length == self._settings.rollback_after_steps and self._settings.max_rollbacks:
            try:
                self._ask(step)
            except OSError as error:
                self._link.record(RollbackFailed(step=step, reason=str(error)))

    def _report_divergence(self, outcome: str) -> None:
        """The spike becomes an anomaly that no later loss ends."""
        first = self._watch.first_step
        reason = f"the loss rose from about {self._watch.usual:.4f}, and {outcome}"
        if self._anomalies.add(of_loss("divergence", first, self._branch, f"it diverged at step {first}: {reason}")):
            self._link.record(Divergence(step=first, check="loss", reason=reason))
        self._anomalies.end_spikes(self._branch, first)

    def _is_known(self, step: int) -> bool:
        try:
            return any(spike.step == step and spike.branch == self._branch for spike in self._link.run.events_of(Spike))
        except OSError:
            return False

    def _ask(self, step: int) -> None:
        run = self._link.run
        first = self._watch.first_step
        way_back = self.way_back
        if way_back is None:
            reason = f"it has used the {self._settings.max_rollbacks} of resilience.max_rollbacks"
            return self._link.record(RollbackFailed(step=step, reason=reason))
        shared, local = ([c.step for c in tier.committed()] for tier in (Tier.shared(run), Tier.local(run)))
        steps = sorted({*shared, *filter(None, [self._in_remote])}) or [0]
        # Should the nodes lose theirs, the resume takes an older one and repeats the steps between.
        steps += [kept for kept in local if steps[0] < kept <= way_back]
        # Where the margin reaches beyond the oldest checkpoint, that one has to do.
        to = max((kept for kept in steps if kept <= way_back), default=steps[0])
        if to >= first:
            self._link.record(RollbackFailed(step=step, reason=f"no checkpoint is from before step {first}"))
        elif not run.requested(REQUEST):
            skip = (max(to, way_back) + 1, step)
            reason = f"the loss spiked at step {first}"
            ask_for(run, new_rollback(to, skip, reason, automatic=True, in_remote=to not in (0, *shared, *local)))
