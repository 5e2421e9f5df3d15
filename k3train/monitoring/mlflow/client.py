"""Finds a run's MLflow tracking URI, and connects to it with short timeouts and no telemetry."""

from __future__ import annotations

import logging
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from k3train.config import Config
from k3train.config.secrets import TRACKING_VARIABLE, with_credentials, with_escaped_password

if TYPE_CHECKING:
    from mlflow import MlflowClient

SQLITE = "sqlite:///"
# By default one call to a dead server blocks for four minutes, and the client sends telemetry.
QUIET_ENVIRONMENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def tracking_uri(config: Config) -> str:
    """Returns the tracking URI, with its variables filled in and with its credentials.

    It is ``mlflow.uri``, or else MLFLOW_TRACKING_URI, or else an SQLite file beside the run directory.
    """
    uri = config.mlflow.resolved_uri()
    uri = with_credentials(uri) if uri else os.environ.get(TRACKING_VARIABLE)
    return with_escaped_password(uri) if uri else f"{SQLITE}{Path(config.run.dir).parent / 'mlflow.db'}"


def is_server(uri: str) -> bool:
    """Returns whether `uri` names a tracking server rather than a database."""
    return uri.startswith(("http://", "https://", "databricks"))


def connect(uri: str) -> MlflowClient:
    """Returns a client for `uri`, and creates the database if it names an SQLite file that does not exist."""
    for name, value in QUIET_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    for noisy in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    if uri.startswith(SQLITE):
        _create_database(Path(uri.removeprefix(SQLITE)))
    return MlflowClient(uri)


def databricks_host(uri: str) -> str:
    """Returns the workspace's URL, which is in the user's Databricks profile or environment."""
    from mlflow.utils.databricks_utils import get_databricks_host_creds

    return get_databricks_host_creds(uri).host.rstrip("/")


def artifact_root(uri: str) -> str | None:
    """Returns the folder for the artifacts of an SQLite database, which is beside it. A server chooses its own.

    MLflow's default would be the working directory of whoever creates the experiment.
    """
    if not uri.startswith(SQLITE):
        return None
    return (Path(uri.removeprefix(SQLITE)).absolute().parent / "mlartifacts").as_uri()


def _create_database(path: Path) -> None:
    """Creates an SQLite database atomically, unless it exists.

    MLflow builds its tables in many steps. A kill or a second process in between would leave them unusable.
    """
    if path.exists():
        return
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    path.parent.mkdir(parents=True, exist_ok=True)
    # It is built in the same folder, because BeeGFS has no hard links across folders.
    temporary = path.with_name(f".{path.name}-{uuid.uuid4().hex}")
    try:
        SqlAlchemyStore(f"{SQLITE}{temporary}", artifact_root(f"{SQLITE}{path}")).engine.dispose()
        with suppress(FileExistsError):
            os.link(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
