"""The supervisor's handling of stop signals: its own, and those that an agent reports."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from k3train.errors import K3Error
from k3train.launch.common.faults import Fault
from k3train.launch.slurm.client import SlurmJobStatus
from k3train.launch.supervisor.attempts import Attempts
from k3train.launch.supervisor.local_launcher import LocalLauncher
from k3train.launch.supervisor.node_pool import NodePool
from k3train.rundir.events import JobEnding, JobHeld, RequeueFailed, Signalled, TimedOut

_DOUBLE_PRESS_SECONDS = 1.0  # A second SIGINT within this time is the same Ctrl-C, passed on by another process.


class _Signal(NamedTuple):
    number: int
    time: float


class StopSignals:
    """Collects a job's stop signals, passes the first on to the ranks, and records what Slurm is doing with the job."""

    def __init__(self, launcher: LocalLauncher) -> None:
        self._launcher = launcher
        self._caught: list[_Signal] = []  # By the signal handler, and not handled yet.
        self._first: _Signal | None = None
        self._had_sigterm = False
        self.is_abandoned = False  # Set by a second Ctrl-C, which ends the job without a save.

    @property
    def first(self) -> str | None:
        """The name of the first signal that any process of the job has had."""
        return signal.Signals(self._first.number).name if self._first else None

    def catch(self, number: int) -> None:
        """Notes a signal to this process, for `handle_caught`. It is the signal handler."""
        self._caught.append(_Signal(number, time.monotonic()))

    def pass_on(self, number: int, attempts: Attempts, pool: NodePool) -> None:
        """If this is the job's first signal, records it and has all ranks save and exit."""
        if self._first is None:
            self._first = _Signal(number, time.monotonic())
            attempts.record(Signalled(signal=signal.Signals(number).name))
            pool.signal(number)

    def handle_caught(self, attempts: Attempts, pool: NodePool, exclude: Callable[[Sequence[Fault]], None]) -> None:
        """Handles the signals to this very process. `exclude` gets the lost nodes that Slurm has out of service."""
        while self._caught:
            caught = self._caught.pop(0)
            is_late = self._first is not None and caught.time - self._first.time > _DOUBLE_PRESS_SECONDS
            if caught.number == signal.SIGINT and is_late:
                self.is_abandoned = True
            self.pass_on(caught.number, attempts, pool)
            if caught.number == signal.SIGTERM and not self._had_sigterm:
                self._had_sigterm = True
                if missing := pool.missing():  # Slurm may be ending the job for that very reason.
                    down = self._launcher.out_of_service()
                    exclude([fault for fault in missing if fault.node in down])
                job = self._record_termination(attempts)
                try:
                    self._launcher.on_termination(job)
                except K3Error as error:  # The save matters more.
                    attempts.record(RequeueFailed(reason=str(error)))

    def _record_termination(self, attempts: Attempts) -> SlurmJobStatus | None:
        """Records and returns what Slurm is doing with the job, since SIGKILL may come before the save ends."""
        job_env = self._launcher.job_env
        now = self._launcher.job_state()
        job = now.fate(job_env.restarts) if now else self._launcher.job_status()
        if job == SlurmJobStatus.TIMED_OUT:
            attempts.record(TimedOut())
        if job not in (None, SlurmJobStatus.RUNNING):
            attempts.record(JobEnding(cancelled=job == SlurmJobStatus.CANCELLED))
        if now and now.is_held and job_env.job:
            reason = now.reason or "held"
            attempts.record(JobHeld(job=job_env.job, restarts=now.restarts, reason=reason, released=False))
        return job
