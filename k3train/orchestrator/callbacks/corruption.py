"""Records silent data corruption, whichever callback has found it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from k3train.config import Config
from k3train.rundir.anomalies import AnomalyLog, corruption_anomaly
from k3train.rundir.events import Divergence
from k3train.rundir.reporter import RankReporter


class CorruptionReporter:
    """Records each finding of corruption as an event and, on rank 0, as an anomaly.

    An open anomaly marks later checkpoints as suspect, and keeps the last sound one from being pruned. `course` is the
    number of rollbacks that the run has had.
    """

    def __init__(self, config: Config, reporter: RankReporter, course: int, anomalies: AnomalyLog | None) -> None:
        self._compare_every_steps = config.resilience.compare_every_steps
        self._reporter = reporter
        self._course = course
        self._anomalies = anomalies
        self._listeners: list[Callable[[], None]] = []

    def add_listener(self, listener: Callable[[], None]) -> None:
        """Has rank 0 call `listener` at each finding."""
        self._listeners.append(listener)

    def report(self, finding: Divergence) -> None:
        """Records a finding of this rank."""
        self._reporter.record(finding)
        self._open_anomaly(finding)

    def report_from_any_rank(self, step: int) -> None:
        """Notes that some rank has found its weights changed. That rank has recorded the event with the details."""
        self._open_anomaly(Divergence(step=step, check="weights", reason="a rank found its weights changed"))

    def _open_anomaly(self, finding: Divergence) -> None:
        if not self._anomalies:
            return
        for listener in self._listeners:
            listener()
        finding = replace(finding, attempt=self._reporter.attempt)
        self._anomalies.add(corruption_anomaly(finding, self._course, self._compare_every_steps))
