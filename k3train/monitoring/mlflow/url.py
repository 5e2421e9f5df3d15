"""Reads and writes ``mlflow.json``, which has the URL of a run's page, for commands that must not wait for MLflow."""

from __future__ import annotations

from contextlib import suppress

from k3train.config.secrets import redact
from k3train.errors import InputError
from k3train.rundir import RunDir
from k3train.storage import locate
from k3train.storage.records import RecordFormat

_FORMAT = RecordFormat(version=1)
_FILE = "mlflow.json"


def mlflow_link(run: RunDir) -> str | None:
    """Returns the URL of the run's MLflow page, or None if the run has not reached a server yet."""
    with suppress(OSError, InputError):
        stored = _FORMAT.read(locate(run.path / _FILE))
        if stored.get("id") == run.identity().id:  # A copied run has another id.
            return redact(str(stored["url"])) if "url" in stored else None
    return None


def save_mlflow_url(run: RunDir, url: str) -> None:
    """Stores the URL, unless the run directory is read-only, as a colleague's may be."""
    with suppress(OSError):
        if mlflow_link(run) != url:
            _FORMAT.write(locate(run.path / _FILE), {"id": run.identity().id, "url": url})
