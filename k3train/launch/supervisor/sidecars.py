"""The processes beside a supervisor that tell others of its run: MLflow's feeder, and the one that sends alerts."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from k3train.config import Config
from k3train.config.deferred import is_deferred
from k3train.config.secrets import TRACKING_VARIABLE
from k3train.errors import InputError
from k3train.launch.common.subprocesses import signals_held
from k3train.launch.supervisor.local_launcher import log_file
from k3train.monitoring.mlflow.client import tracking_uri
from k3train.monitoring.provenance import add_to_origin, code_digest, process_began, source_commit
from k3train.rundir import RunDir
from k3train.rundir.events import AlertFailed, Event, MlflowBehind

_FEEDER = "k3train.monitoring.mlflow.sidecar"
_ALERTS = "k3train.monitoring.alerts"
# How long each may take to catch up after each kind of end. A requeue must come before the time limit does.
_PATIENCE_SECONDS = {
    _ALERTS: {"finished": 20, "failed": 30, "stopped": 5, "requeued": 3},
    _FEEDER: {"finished": 120, "failed": 30, "stopped": 20, "requeued": 3},
}


def check_observers(config: Config) -> None:
    """Refuses a start whose MLflow or webhook is named by a variable that is not set, or cannot work."""
    if config.mlflow.enabled:
        uri = config.mlflow.resolved_uri() or os.environ.get(TRACKING_VARIABLE, "")
        if uri.startswith("databricks") and not (name := config.mlflow.experiment).startswith("/"):
            raise InputError(
                f"on Databricks an experiment is named by its path, and mlflow.experiment={name} is none. "
                f"Set mlflow.experiment=/Users/YOUR-ADDRESS/{name} or /Shared/{name}."
            )
    if config.alerts.wanted and is_deferred(config.alerts.webhook or ""):
        config.alerts.url()


class Sidecars:
    """`submitted` says that this process is a job's batch script."""

    def __init__(self, config: Config, *, submitted: bool) -> None:
        self._config = config
        self._run = RunDir(config.run.dir)
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._offset = self._run.events.size()
        self._commit = source_commit()
        # A command's imports are part of the run's start. A user's own program may have been at other things.
        is_command = getattr(sys.modules["__main__"], "__package__", None) == "k3train" or sys.argv[0].endswith("/k3")
        self._launched: float | None = process_began() if submitted or is_command else time.time()

    def announce(self, attempt: int) -> None:
        launched = self._launched
        self._launched = None
        add_to_origin(
            self._run, attempt, code=code_digest(), commit=self._commit, **({"launched": launched} if launched else {})
        )

    def start(self, attempt: int) -> None:
        """Those that are not running. Compute nodes leave the default SQLite file alone: a shared one is not safe."""
        if self._config.alerts.wanted:
            self._start(_ALERTS, attempt, str(self._offset))
        if self._config.mlflow.enabled and ("SLURM_JOB_ID" not in os.environ or self._names_mlflow()):
            self._start(_FEEDER, attempt)

    def _names_mlflow(self) -> bool:
        with suppress(InputError):  # The feeder reports it.
            return self._config.mlflow.resolved_uri() is not None
        return True

    def _start(self, module: str, attempt: int, *arguments: str) -> None:
        if module in self._processes and self._processes[module].poll() is None:
            return
        command = [sys.executable, "-P", "-m", "k3train.monitoring.sidecar", str(os.getpid()), module, str(self._run)]
        # Credentials go by the environment: the saved config has none.
        environment = dict(os.environ)
        with suppress(InputError):
            environment[TRACKING_VARIABLE] = tracking_uri(self._config)
        with suppress(OSError), open(log_file(self._run.attempt_logs(attempt)), "ab") as log, signals_held():
            self._processes[module] = subprocess.Popen(
                [*command, *arguments], stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment
            )

    def end(self, attempt: int, state: str, record: Callable[[Event], None]) -> bool:
        """Waits for them to tell of the end, and gives whether they have. The journal and the lease have it by now."""
        self.start(attempt)
        began = time.monotonic()
        for process in self._processes.values():
            assert process.stdin is not None
            process.stdin.close()
        for module, process in self._processes.items():
            patience = _PATIENCE_SECONDS[module][state]
            try:
                process.wait(max(began + patience - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
                reason = f"it had not caught up {patience} s after the end"
                record(MlflowBehind(reason=reason) if module == _FEEDER else AlertFailed(reason=reason))
        add_to_origin(self._run, attempt, left=time.time())
        return not any(process.returncode for process in self._processes.values())
