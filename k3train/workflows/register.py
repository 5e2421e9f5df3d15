"""``k3 checkpoint register``: finds an export's run and its MLflow, and enters the export in the model registry."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any
from urllib.parse import quote

from k3train.checkpoint.store.export_record import ExportRecord
from k3train.config.secrets import TRACKING_VARIABLE, redact, with_credentials, with_escaped_password
from k3train.config.tracking import checked_tracking_uri
from k3train.errors import InputError, K3Error
from k3train.monitoring.mlflow import registry
from k3train.monitoring.mlflow.client import is_server
from k3train.monitoring.mlflow.sidecar import describe_mlflow_error
from k3train.oncall import ui
from k3train.rundir import RunDir
from k3train.storage import locate


class Registration:
    """The entry of an export as a version of the model `name`. Constructing it checks what it can, and sends nothing.

    The export's run is looked for at `run_dir`, and where `record` says. The tracking URI is `uri`, or else the run's.
    """

    def __init__(self, record: ExportRecord, name: str, uri: str | None, run_dir: str | None = None) -> None:
        self._name = name
        self._given_uri = uri
        self._run = _find_run(record, filter(None, [run_dir, record.run_dir]))
        self._uri = ui.destination(self._run, uri) if self._run else _uri_without_run(record, uri)
        registry.check_registrable(name, self._uri)

    def enter(self, export: str) -> dict[str, Any]:
        """Brings the run's MLflow page up to date, and registers the finished `export`. Returns what --json prints."""
        folder = locate(export)
        record = ExportRecord.read(folder)
        experiment = self._run.config().mlflow.experiment if self._run else record.experiment
        if self._run:
            ui.sync(self._run, self._given_uri)
        try:
            entry = registry.register(self._uri, self._name, folder, record, experiment)
        except Exception as error:  # MLflow passes on the errors of HTTP, SQL and artifact stores as they are.
            reason = describe_mlflow_error(error, self._uri)
            raise K3Error(f"MLflow at {redact(self._uri)} has not registered it: {reason}") from None
        server = redact(self._uri).partition("?")[0].rstrip("/")
        page = f"{server}/#/models/{quote(entry.name)}/versions/{entry.version}"
        return asdict(entry) | {"url": page if is_server(self._uri) else None}


def _find_run(record: ExportRecord, paths: Iterable[str]) -> RunDir | None:
    """Returns the run that made the export's weights, if it is at one of `paths`."""
    for path in paths:
        with suppress(InputError, OSError):
            run = RunDir.open(path)
            if record.run_id in (None, run.identity().id):
                return run
    return None


def _uri_without_run(record: ExportRecord, uri: str | None) -> str:
    uri = uri or os.environ.get(TRACKING_VARIABLE)
    if not uri:
        raise InputError(
            f"the export's run is no longer in {record.run_dir}, so its MLflow is not known. Name that in --uri or "
            f"{TRACKING_VARIABLE}."
        )
    try:
        return with_escaped_password(with_credentials(checked_tracking_uri(uri)))
    except ValueError as error:
        raise InputError(f"--uri {error}") from None
