"""Enters an export in MLflow's model registry, by reference: no weight is uploaded."""

from __future__ import annotations

import time
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from k3train.checkpoint.store.export_record import ExportRecord
from k3train.config.tracking import MlflowConfig
from k3train.errors import InputError
from k3train.monitoring.format import one_line
from k3train.monitoring.mlflow.client import artifact_root, connect, is_server
from k3train.monitoring.mlflow.labels import markdown_text
from k3train.monitoring.mlflow.run import MlflowRun, find_course, find_or_create_experiment
from k3train.storage import LocalPath, StoragePath

if TYPE_CHECKING:
    from mlflow import MlflowClient

_LONGEST_NAME = 256
_LONGEST_TEXT = 4000
_REFERENCE_FILE = "reference.json"
# An export is registered already if a version has the same values of these tags.
_IDENTITY_TAGS = ("k3.export", "k3.run_id", "k3.step", "k3.weights")


@dataclass(frozen=True)
class Registered:
    """A version of a registered model. The fields are the keys of ``k3 checkpoint register --json``."""

    name: str
    version: int
    source: str | None
    mlflow_run_id: str | None
    is_new: bool  # False if the export had been registered under this name before.


def check_registrable(name: str, uri: str) -> None:
    """Refuses a name that the registry would refuse, and a registry that takes no reference."""
    if not name.strip() or not name.isprintable() or len(name) > _LONGEST_NAME or set(name) & set("/:\\'\"%"):
        raise InputError(
            f"{name!r} cannot name a registered model. Use up to {_LONGEST_NAME} characters, without quotes, slashes, "
            "colons or %."
        )
    if uri.startswith("databricks"):
        raise InputError("Databricks' registry copies a model's files, and takes no reference. Name another in --uri.")


def register(uri: str, name: str, folder: StoragePath, record: ExportRecord, experiment: str | None) -> Registered:
    """Adds the export in `folder` as a version of the model `name`, unless it is one. `experiment` has its run."""
    client = connect(uri)
    tags = _tags(folder, record)
    _find_or_create_model(client, name)
    for found in client.search_model_versions(f"name = '{name}' AND tags.`k3.step` = '{record.step}'"):
        if all(found.tags.get(key) == tags.get(key) for key in _IDENTITY_TAGS):
            return Registered(name, int(found.version), found.source, found.run_id, is_new=False)
    run_id = _run_id(client, uri, record, experiment or MlflowConfig().experiment)
    source = _source(client, uri, run_id, folder, record)
    version = client.create_model_version(name, source, run_id, tags, description=_description(folder, record))
    return Registered(name, int(version.version), source, run_id, is_new=True)


def _find_or_create_model(client: MlflowClient, name: str) -> None:
    from mlflow.exceptions import MlflowException

    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


def _run_id(client: MlflowClient, uri: str, record: ExportRecord, experiment: str) -> str:
    """Returns the MLflow run that made the exported step. If MLflow lacks it, it makes one for ``k3 sync`` to fill."""
    if record.run_id and (found := find_course(client, experiment, record.run_id, record.rollbacks)):
        return found.info.run_id
    experiment_id = find_or_create_experiment(client, experiment, artifact_root(uri))
    made = MlflowRun(client, experiment_id, record.run_id or uuid.uuid4().hex, record.run, time.time())
    made.set_status("FINISHED", time.time())
    return made.id


def _source(client: MlflowClient, uri: str, run_id: str, folder: StoragePath, record: ExportRecord) -> str:
    """Returns the version's source: the export's own address, where MLflow allows that.

    A server takes no local path outside a run's artifacts. There the source is an artifact that names the folder.
    """
    if not isinstance(folder, LocalPath):
        return str(folder)
    if not is_server(uri):
        return Path(folder).as_uri()
    artifacts = f"exports/step-{record.step:08d}-{xxhash.xxh3_64_hexdigest(str(folder).encode())[:8]}"
    client.log_dict(run_id, {"export": str(folder), **asdict(record)}, f"{artifacts}/{_REFERENCE_FILE}")
    return f"{client.get_run(run_id).info.artifact_uri}/{artifacts}"


def _tags(folder: StoragePath, record: ExportRecord) -> dict[str, str]:
    values = {
        "export": folder,
        "run": record.run,
        "run_dir": record.run_dir,
        "run_id": record.run_id,
        "step": record.step,
        "tokens_seen": record.tokens_seen,
        "datasets": ", ".join(f"{each.path} ({each.fingerprint[:16]})" for each in record.datasets) or None,
        "pretrained": record.pretrained,
        "commit": record.commit,
        "code": record.code,
        "weights": record.weights,
    }
    return {f"k3.{key}": one_line(value, _LONGEST_TEXT) for key, value in values.items() if value is not None}


def _description(folder: StoragePath, record: ExportRecord) -> str:
    text = f"Step {record.step} of {record.run}, in {record.weights}. The weights are in {folder}"
    return markdown_text(text)[:_LONGEST_TEXT]
