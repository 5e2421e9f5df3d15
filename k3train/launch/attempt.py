"""One attempt at a run, as seen by a launcher: the lease, the ranks, signals, the terminal and MLflow."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from k3train.config import Config
from k3train.config.saving import as_dict, differences
from k3train.config.secrets import TRACKING_VARIABLE
from k3train.errors import EXIT_STOPPED, InputError, K3Error
from k3train.launch.checks import check_run
from k3train.launch.children import on_stop_signal, spawn
from k3train.launch.placement import Placement, Rendezvous
from k3train.launch.ranks import Ranks, log_file
from k3train.launch.slurm.scheduler import job_is_over
from k3train.launch.status import refuse_if_queued
from k3train.monitoring.console import Console
from k3train.monitoring.tracking import tracking_uri
from k3train.rundir import RunDir
from k3train.rundir.checkpoints import committed
from k3train.rundir.lease import Lease, attempt_folder
from k3train.storage import locate

# How long MLflow may take to catch up after each kind of end. A requeue must come before the time limit does.
_MLFLOW_PATIENCE_SECONDS = {"finished": 120, "failed": 30, "stopped": 20, "requeued": 3}
_DOUBLE_PRESS_SECONDS = 1.0


class Launcher:
    """`may_requeue` is given inside a submitted job, and says whether a stop should lead to a requeue.

    `early_signals` are those that the caller catches before the launcher takes over.
    """

    def __init__(
        self,
        config: Config,
        placement: Placement,
        may_requeue: Callable[[], bool] | None = None,
        early_signals: Sequence[int] = (),
    ) -> None:
        self._early_signals = early_signals
        self._config, self._placement, self._may_requeue = config, placement, may_requeue
        self._run = RunDir(config.run.dir)
        self._ranks: Ranks | None = None
        self._lease: Lease | None = None
        self._signal: tuple[str, float] | None = None

    def run(self) -> str:
        """How the attempt ended: finished, stopped or requeued. A failure is raised."""
        with ExitStack() as stack:
            rendezvous = Rendezvous(self._placement, self._run.path)
            stack.callback(rendezvous.close)
            return self._lead(rendezvous, stack) if self._placement.leads else self._follow(rendezvous, stack)

    def _on_signal(self, number: int) -> None:
        if self._signal is None:
            self._signal = signal.Signals(number).name, time.monotonic()
            if self._lease:
                self._run.record(self._lease.number, "signal", signal=self._signal[0])
        elif number == signal.SIGINT and time.monotonic() - self._signal[1] > _DOUBLE_PRESS_SECONDS:
            number = signal.SIGKILL  # A second Ctrl-C does not wait for the save.
        if self._ranks:
            self._ranks.signal(number)

    def _work(self, rendezvous: Rendezvous, meeting: dict[str, object], logs: Path) -> int:
        self._ranks = Ranks(self._config, self._placement, meeting, rendezvous.listener, logs)
        for number in self._early_signals:
            self._on_signal(number)
        if self._signal:
            self._ranks.signal(signal.SIGTERM)
        return self._ranks.wait()

    def _follow(self, rendezvous: Rendezvous, stack: ExitStack) -> str:
        stack.enter_context(on_stop_signal(self._on_signal))
        meeting = rendezvous.wait(self._config.parallel.timeout_seconds)
        if meeting.get("cancelled"):
            return "stopped"
        logs = self._run.attempt_logs(meeting["attempt"])
        if self._placement.kind == "torchrun":  # Only its rank 0 learns the attempt's number.
            logs = self._run.logs / "torchrun" / f"rank-{self._placement.first_rank}-{os.getpid()}"
        return "stopped" if self._work(rendezvous, meeting, logs) == EXIT_STOPPED else "finished"

    def _lead(self, rendezvous: Rendezvous, stack: ExitStack) -> str:
        config, run, placement = self._config, self._run, self._placement
        submitted = self._may_requeue is not None
        if submitted and run.requested("stop"):
            rendezvous.tell({"cancelled": True})
            return "stopped"
        if not submitted:
            check_run(config)
            refuse_if_queued(run)
        run.create()
        lease = self._lease = Lease(run, job_is_over, placement.job, placement.restarts)
        reason: str | None = "the launcher was interrupted"
        state, feeder = "failed", None
        earlier_config = run.config_file.read_bytes() if run.config_file.exists() else None
        try:
            stack.enter_context(on_stop_signal(self._on_signal))
            if not submitted:
                run.withdraw("stop")
            for journal in (run.metrics, run.events):
                journal.drop_torn_line()
            logs = run.attempt_logs(lease.number)
            stack.callback(Console(run, config.train.steps, log_file(logs)).close)
            self._record_start(lease)
            if submitted:
                check_run(config)  # Much can change while a job waits.
            feeder = self._start_feeder(lease.number, logs)
            state, reason = self._outcome(self._work(rendezvous, rendezvous.open(lease.number), logs))
        except (K3Error, OSError) as error:
            reason = str(error)
            trained = next(run.metrics.backward(), {}).get("attempt") == lease.number
            if isinstance(error, InputError) and earlier_config and not trained:
                # The next resume must not inherit the mistake.
                locate(run.config_file).write_bytes(earlier_config)
            raise
        finally:
            checkpoints = committed(run)
            with suppress(OSError):
                run.record(lease.number, state, step=checkpoints[-1].step if checkpoints else 0, reason=reason)
            lease.release(state, reason)
            self._ranks = self._lease = None
            if feeder:
                self._finish_feeder(feeder, lease.number, _MLFLOW_PATIENCE_SECONDS[state])
        return state

    def _outcome(self, status: int) -> tuple[str, str | None]:
        if status != EXIT_STOPPED:
            return "finished", None
        if self._run.requested("stop"):
            return "stopped", "k3 stop"
        reason = self._signal[0] if self._signal else "a signal to another process"
        return "requeued" if self._may_requeue and self._may_requeue() else "stopped", reason

    def _record_start(self, lease: Lease) -> None:
        run, values = self._run, as_dict(self._config)
        run.save_config(self._config)
        locate(lease.folder / "config.json").write_json(values)
        run.record(
            lease.number, "start", host=socket.gethostname(), job=self._placement.job, ranks=self._placement.world_size
        )
        earlier = (locate(attempt_folder(run, number) / "config.json") for number in range(lease.number - 1, 0, -1))
        if (file := next((f for f in earlier if f.is_file()), None)) and (
            changes := differences(file.read_json(), values)
        ):
            run.record(lease.number, "config_changed", changes=changes)

    def _start_feeder(self, attempt: int, logs: Path) -> subprocess.Popen[bytes] | None:
        """Compute nodes leave the default SQLite file alone: it is not safe on a shared file system."""
        settings = self._config.mlflow
        if not settings.enabled or (settings.uri is None and "SLURM_JOB_ID" in os.environ):
            return None
        # Credentials go by the environment: the saved config has none.
        environment = os.environ | {TRACKING_VARIABLE: tracking_uri(self._config)}
        with open(log_file(logs), "ab") as log:
            arguments = [str(self._run), str(attempt)]
            return spawn(
                "k3train.monitoring.feeder", arguments, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment
            )

    def _finish_feeder(self, feeder: subprocess.Popen[bytes], attempt: int, patience: int) -> None:
        try:
            feeder.communicate(timeout=patience)
        except subprocess.TimeoutExpired:
            feeder.kill()
            feeder.wait()
            self._run.record(attempt, "mlflow_behind", reason=f"it had not caught up {patience} s after the end")
