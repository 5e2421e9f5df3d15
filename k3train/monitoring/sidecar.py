"""The entry point and the shared parts of a sidecar: a separate process that follows a run's logs as they grow.

The supervisor, the process that starts and restarts the ranks, runs sidecars for MLflow, alerts and metric sinks.

Usage: ``python -m k3train.monitoring.sidecar SUPERVISOR_PID MODULE RUN_DIR [ARGUMENT...]``, which calls
``MODULE.main(sidecar, *arguments)``. The supervisor signals the end of the run by closing the sidecar's standard input.
If the supervisor is killed instead, the sidecar stays for a few seconds to report that, since nothing else would.
"""

from __future__ import annotations

import importlib
import os
import sys
import threading
import time
from contextlib import suppress

from k3train.rundir import RunDir
from k3train.rundir.events import Event
from k3train.rundir.lease import latest_attempt

_ORPHAN_SECONDS = 12.0  # How long a sidecar may outlive its supervisor.


class Sidecar:
    """A sidecar's view of its run and its supervisor."""

    def __init__(self, run: RunDir, supervisor_pid: int) -> None:
        self.run = run
        self._supervisor_pid = supervisor_pid
        self._run_ended = threading.Event()
        threading.Thread(target=self._watch_supervisor, daemon=True).start()

    def _watch_supervisor(self) -> None:
        while os.read(0, 1024):  # Blocks until the supervisor closes this process's stdin, or dies.
            pass
        time.sleep(0.1)  # A process that is killed closes its files a moment before it is gone.
        self._run_ended.set()
        while not self.is_orphan:
            time.sleep(0.2)
        time.sleep(_ORPHAN_SECONDS)
        os._exit(1)

    @property
    def is_orphan(self) -> bool:
        """Whether the supervisor has exited."""
        return os.getppid() != self._supervisor_pid

    def wait(self, seconds: float) -> bool:
        """Sleeps for `seconds` or until the run ends, and returns whether it has ended."""
        return self._run_ended.wait(seconds)

    def record(self, event: Event) -> None:
        """Appends an event to the event log. An orphan records nothing, since a new supervisor may own the log."""
        with suppress(OSError):
            if not self.is_orphan:
                attempt = latest_attempt(self.run)
                self.run.record(attempt.number if attempt else 0, event)


if __name__ == "__main__":
    _, _supervisor_pid, _module, _path, *_arguments = sys.argv
    _sidecar = Sidecar(RunDir(_path), int(_supervisor_pid))
    os._exit(importlib.import_module(_module).main(_sidecar, *_arguments))
