"""All the watches, as the loop sees them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from k3train.checkpoint.coordination import to_first_rank
from k3train.checkpoint.store.tiers import Checkpoint
from k3train.orchestrator.callbacks.determinism import DeterminismCheck
from k3train.orchestrator.callbacks.loss_spikes import LossSpikeCallback
from k3train.orchestrator.callbacks.profiler import ProfilerCallback
from k3train.orchestrator.callbacks.stragglers import StragglerCallback
from k3train.orchestrator.callbacks.weight_checksums import WeightChecksumCallback
from k3train.orchestrator.train_module import TrainModule
from k3train.rundir.anomalies import AnomalyLog, of_corruption
from k3train.rundir.events import Divergence
from k3train.rundir.reporter import RankReporter
from k3train.rundir.rollbacks import RollbackHistory

Line = dict[str, Any]


class CallbackList:
    """All ranks make one once the trainer holds its state.

    `saved` is the state of the checkpoint `resumed`. Only rank 0 has `anomalies`.
    """

    def __init__(
        self,
        trainer: TrainModule,
        link: RankReporter,
        lineage: RollbackHistory,
        kernels: object,
        resumed: Checkpoint | None,
        saved: dict[str, Any],
        anomalies: AnomalyLog | None,
    ) -> None:
        config = trainer.config
        mesh = trainer.mesh
        nodes = to_first_rank(link.node)
        self._trainer = trainer
        self.tracing = ProfilerCallback(config, mesh, link)
        self._link = link
        self._branch = lineage.branch
        self._anomalies = anomalies
        self._timing = StragglerCallback(trainer, link, nodes)
        self._weights = WeightChecksumCallback(trainer.model, link, nodes, self._report)
        trainer.before_update = self._weights.before_update
        trainer.untraced = self.tracing.paused
        self._on_first_rank: tuple[LossSpikeCallback, DeterminismCheck] | None = None
        if anomalies:
            self._on_first_rank = (
                LossSpikeCallback(trainer, link, lineage, resumed, saved.get("spikes"), anomalies),
                DeterminismCheck(
                    config, mesh.device, kernels, link, lineage, trainer.step, saved.get("replay"), self._report
                ),
            )

    def _report(self, finding: Divergence) -> None:
        self._link.record(finding)
        self._add_corruption(finding)

    def _add_corruption(self, finding: Divergence) -> None:
        if self._anomalies and self._on_first_rank:
            self._on_first_rank[1].start_own_course()
            every = self._trainer.config.resilience.compare_every_steps
            self._anomalies.add(of_corruption(replace(finding, attempt=self._link.attempt), self._branch, every))

    @property
    def found_corruption(self) -> bool:
        """Whether this rank has found its own weights changed in the last step."""
        return self._weights.changed_at == self._trainer.step

    def hear_of_corruption(self, step: int) -> None:
        """Some rank's `found_corruption` was true. Its event, with the details, goes to the journal by itself."""
        self._add_corruption(Divergence(step=step, check="weights", reason="a rank found its weights changed"))

    def state(self) -> dict[str, Any]:
        if self._on_first_rank is None:
            return {}
        spikes, replay = self._on_first_rank
        return {"spikes": spikes.state(), "replay": replay.state()}

    @property
    def course(self) -> str | None:
        return self._on_first_rank[1].course if self._on_first_rank else None

    @property
    def way_back(self) -> int | None:
        return self._on_first_rank[0].way_back if self._on_first_rank else None

    def around(self, train_step: Callable[[], Line], *, warming: bool) -> Line:
        """The times of a step that is `warming` up, or is traced, are not the usual ones."""
        if warming:
            self._timing.forget()
        with self.tracing.step(self._trainer.step + 1):
            return train_step() if warming or self.tracing.is_on else self._timing.around(train_step)

    def check_weights(self) -> None:
        """Straight after the update, since a change before this goes unseen."""
        self._weights.after_step(self._trainer.step)

    def after_step(self, line: Line) -> None:
        for watch in self._on_first_rank or ():
            watch.after_step(line)
        self.tracing.after_step()

    def close(self) -> None:
        self.tracing.after_step(is_last=True)
        self._timing.flush()
