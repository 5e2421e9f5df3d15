"""Which MLflow a run belongs to, and a client for it that cannot wait for long."""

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
# By default one call to a dead server blocks for four minutes, and the client reports to its makers.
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
    """With its variables filled in, and its credentials."""
    uri = config.mlflow.resolved_uri()
    uri = with_credentials(uri) if uri else os.environ.get(TRACKING_VARIABLE)
    return with_escaped_password(uri) if uri else f"{SQLITE}{Path(config.run.dir).parent / 'mlflow.db'}"


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://", "databricks"))


def connect(uri: str) -> MlflowClient:
    for name, value in QUIET_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    for noisy in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    if uri.startswith(SQLITE):
        _create_database(Path(uri.removeprefix(SQLITE)))
    return MlflowClient(uri)


def databricks_host(uri: str) -> str:
    """The workspace's URL, which is in the user's Databricks profile or environment."""
    from mlflow.utils.databricks_utils import get_databricks_host_creds

    return get_databricks_host_creds(uri).host.rstrip("/")


def artifact_root(uri: str) -> str | None:
    """Beside an SQLite file, where MLflow would use the working directory of whoever came first."""
    return (
        (Path(uri.removeprefix(SQLITE)).absolute().parent / "mlartifacts").as_uri() if uri.startswith(SQLITE) else None
    )


def _create_database(path: Path) -> None:
    """MLflow builds its tables in many steps. A kill or a second process in between would leave them unusable."""
    if path.exists():
        return
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}-{uuid.uuid4().hex}")  # Beside it: BeeGFS links only within a folder.
    try:
        SqlAlchemyStore(f"{SQLITE}{draft}", artifact_root(f"{SQLITE}{path}")).engine.dispose()
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)
