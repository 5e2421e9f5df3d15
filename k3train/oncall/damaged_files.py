"""Reads a run's files so that a damaged one loses only the parts of the status that need it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from k3train.errors import K3Error
from k3train.rundir import RunDir, anomalies, jobs, lease, timing
from k3train.storage import locate

Value = TypeVar("Value")
Default = TypeVar("Default")


class DamagedFiles:
    """Collects in `notes` a sentence for each file of `run` that cannot be read.

    The constructor checks the small files. `config` is the run's config, or None if that is damaged.
    """

    def __init__(self, run: RunDir) -> None:
        self.notes: list[str] = []
        self._run = run
        self.read("run.json", run.identity, None)
        self.config = self.read("config.yaml", run.config, None)
        self.read("the lease", lambda: lease.check_record(run), None)
        self.read("the job's record", lambda: jobs.newest_record(run), None)
        self.read("released.json", lambda: anomalies.read_released(locate(run.path)), None)
        self.read("timing.json", lambda: timing.stored_timing(run), None)
        self.read("mlflow.json", self._check_mlflow_file, None)

    def read(self, name: str, reader: Callable[[], Value], default: Default) -> Value | Default:
        """Returns what `reader` returns. If it raises anything, notes that under `name` and returns `default`."""
        try:
            return reader()
        except Exception as error:
            names_its_file = isinstance(error, K3Error | OSError)
            note = str(error) if names_its_file else f"{name} of {self._run} cannot be read: {error!r:.200}"
            if note not in self.notes:
                self.notes.append(note)
            return default

    def _check_mlflow_file(self) -> None:
        with suppress(FileNotFoundError):
            locate(self._run.path / "mlflow.json").read_json()
