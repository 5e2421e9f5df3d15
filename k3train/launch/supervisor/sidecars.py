"""Starts and stops a supervisor's sidecars.

These processes feed MLflow, the metric sinks and the alert webhook, and start the side jobs for benchmarks.
"""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from k3train.config import Config
from k3train.config.deferred import is_deferred
from k3train.config.secrets import TRACKING_VARIABLE
from k3train.errors import InputError
from k3train.launch.common.subprocesses import signals_held
from k3train.launch.supervisor.local_launcher import log_file
from k3train.monitoring.mlflow.client import tracking_uri
from k3train.monitoring.provenance import add_to_origin, code_digest, process_began, source_commit
from k3train.monitoring.sinks.registry import configured_sinks
from k3train.rundir import RunDir
from k3train.rundir.events import AlertFailed, BenchmarksFailed, Event, MlflowBehind, SinkFailed

# The seconds that a sidecar gets to catch up, by how the run ended. A requeue must happen before the time limit does.
_ALERTS_TIMEOUTS = {"finished": 20, "failed": 30, "stopped": 5, "requeued": 3}
_MLFLOW_TIMEOUTS = {"finished": 120, "failed": 30, "stopped": 20, "requeued": 3}
_BENCHMARKS_TIMEOUTS = {"finished": 60, "failed": 20, "stopped": 15, "requeued": 3}
_SINK_TIMEOUTS = {"finished": 30, "failed": 20, "stopped": 15, "requeued": 3}


def check_mlflow_and_webhook(config: Config) -> None:
    """Raises `InputError` if the MLflow server or the webhook is named by a variable that is unset, or cannot work."""
    if config.mlflow.enabled:
        uri = config.mlflow.resolved_uri() or os.environ.get(TRACKING_VARIABLE, "")
        name = config.mlflow.experiment
        if uri.startswith("databricks") and not name.startswith("/"):
            raise InputError(
                f"on Databricks an experiment is named by its path, and mlflow.experiment={name} is none. "
                f"Set mlflow.experiment=/Users/YOUR-ADDRESS/{name} or /Shared/{name}."
            )
    if config.alerts.wanted and is_deferred(config.alerts.webhook or ""):
        config.alerts.url()


@dataclass
class _SidecarProcess:
    """One sidecar: how to start it, and its process once it has been started."""

    module: str
    """The module whose ``main(sidecar, *arguments)`` it runs."""
    arguments: list[str]
    timeouts: Mapping[str, int]
    failure_event: Callable[..., Event]
    """Makes the event that reports a timeout, from the keyword `reason`."""
    environment: dict[str, str] = field(default_factory=dict)
    """The variables that it gets besides the supervisor's."""
    has_watchdog_retry: bool = True
    """Whether the run's watchdog job can finish its work if it fails."""
    process: subprocess.Popen[bytes] | None = None


class Sidecars:
    """The sidecars of one supervisor. It also records each attempt's code version and launch times.

    `submitted` says that this process is a Slurm job's batch script.
    """

    def __init__(self, config: Config, *, submitted: bool) -> None:
        self._run = RunDir(config.run.dir)
        self._sidecars = _wanted_sidecars(config, self._run, submitted=submitted)
        self._commit = source_commit()
        # The imports of the k3 command count as start-up time. A user's own program may have done other work first.
        is_command = getattr(sys.modules["__main__"], "__package__", None) == "k3train" or sys.argv[0].endswith("/k3")
        self._launched: float | None = process_began() if submitted or is_command else time.time()

    def record_origin(self, attempt: int) -> None:
        """Writes the attempt's code version to its ``origin.json``, and for the first attempt the launch time too."""
        launch_time = {"launched": self._launched} if self._launched else {}
        self._launched = None
        add_to_origin(self._run, attempt, code=code_digest(), commit=self._commit, **launch_time)

    def start(self, attempt: int) -> None:
        """Starts each sidecar that is not running. Its output goes to the log of `attempt`."""
        launcher = [sys.executable, "-P", "-m", "k3train.monitoring.sidecar", str(os.getpid())]
        for sidecar in self._sidecars:
            if sidecar.process and sidecar.process.poll() is None:
                continue
            with suppress(OSError), open(log_file(self._run.attempt_logs(attempt)), "ab") as log, signals_held():
                sidecar.process = subprocess.Popen(
                    [*launcher, sidecar.module, str(self._run), *sidecar.arguments],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    env=os.environ | sidecar.environment,
                )

    def end(self, attempt: int, state: str, record: Callable[[Event], None]) -> bool:
        """Tells the sidecars that the run has ended in `state`, and waits for them until their timeouts.

        Returns whether MLflow and the webhook are up to date. The event log and the lease must already have the end.
        """
        self.start(attempt)
        began = time.monotonic()
        for sidecar in self._sidecars:
            if sidecar.process and sidecar.process.stdin:
                sidecar.process.stdin.close()  # The end of its input tells it to catch up and exit.
        is_up_to_date = True
        for sidecar in sorted(self._sidecars, key=lambda sidecar: sidecar.timeouts[state]):
            if sidecar.process is None:
                continue
            timeout = sidecar.timeouts[state]
            try:
                sidecar.process.wait(max(began + timeout - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                sidecar.process.kill()
                sidecar.process.wait()
                record(sidecar.failure_event(reason=f"it had not caught up {timeout} s after the end"))
            if sidecar.process.returncode and sidecar.has_watchdog_retry:
                is_up_to_date = False
        add_to_origin(self._run, attempt, left=time.time())
        return is_up_to_date


def _wanted_sidecars(config: Config, run: RunDir, *, submitted: bool) -> list[_SidecarProcess]:
    sidecars = []
    if config.alerts.wanted:
        offset = str(run.events.size())
        sidecars.append(_SidecarProcess("k3train.monitoring.alerts", [offset], _ALERTS_TIMEOUTS, AlertFailed))
    tracking = {}
    if feeds_mlflow(config):
        with suppress(InputError):  # The credentials go through the environment, since the saved config has none.
            tracking[TRACKING_VARIABLE] = tracking_uri(config)
        module = "k3train.monitoring.mlflow.sidecar"
        sidecars.append(_SidecarProcess(module, [], _MLFLOW_TIMEOUTS, MlflowBehind, tracking))
    # A run that has dropped its tasks may still have holds to release, and side jobs to cancel.
    if config.benchmarks.tasks or (run.path / "benchmarks" / "jobs").exists():
        module = "k3train.launch.benchmarks.sidecar"
        where = ["slurm" if submitted else "local"]
        sidecars.append(
            _SidecarProcess(module, where, _BENCHMARKS_TIMEOUTS, BenchmarksFailed, tracking, has_watchdog_retry=False)
        )
    for sink in configured_sinks(config):
        failure_event = functools.partial(SinkFailed, sink=sink.name)
        module = "k3train.monitoring.sinks.sidecar"
        sidecars.append(_SidecarProcess(module, [sink.name], _SINK_TIMEOUTS, failure_event, has_watchdog_retry=False))
    return sidecars


def feeds_mlflow(config: Config) -> bool:
    """Returns whether this process's job sends the run to MLflow.

    A Slurm job leaves the default SQLite file alone, because SQLite is not safe on a shared file system.
    """
    if not config.mlflow.enabled:
        return False
    if "SLURM_JOB_ID" not in os.environ:
        return True
    try:
        return config.mlflow.resolved_uri() is not None
    except InputError:
        return True  # The sidecar reports the error.
