"""``mlflow.json``: where a run's page is, for commands that must not wait for MLflow."""

from __future__ import annotations

from contextlib import suppress

from k3train.config.secrets import redact
from k3train.errors import InputError
from k3train.rundir import RunDir
from k3train.storage import locate

VERSION = 1
_FILE = "mlflow.json"


def mlflow_link(run: RunDir) -> str | None:
    """Nothing until the run has reached a server."""
    with suppress(OSError, InputError):
        value = locate(run.path / _FILE).read_json()
        if value.get("version") == VERSION and value.get("id") == run.identity().id:  # A copy has its own page.
            return redact(str(value["url"])) if "url" in value else None
    return None


def remember_link(run: RunDir, url: str) -> None:
    with suppress(OSError):  # It may be a colleague's run.
        if mlflow_link(run) != url:
            locate(run.path / _FILE).write_json({"version": VERSION, "id": run.identity().id, "url": url})
