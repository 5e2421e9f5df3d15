"""Opens the default MLflow database, which lies beside the run directory, to ``run.group``."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from k3train.config import Config
from k3train.errors import InputError
from k3train.monitoring.mlflow.client import SQLITE, tracking_uri
from k3train.rundir.group import group_may
from k3train.storage import sharing


def share_database(config: Config, mlflow_runs: Iterable[str] = ()) -> None:
    """Shares the database, and the artifacts of the MLflow runs with these ids. What is a colleague's is left."""
    if found := _database_and_gid(config):
        database, gid = found
        artifacts = database.with_name("mlartifacts")
        for path in (database, artifacts):
            with suppress(OSError):
                sharing.grant(path, gid, inheritable=False)
        for folder in (artifacts / run_id for run_id in mlflow_runs):
            with suppress(OSError):
                sharing.grant(folder, gid)
                sharing.grant_below(folder, gid)


def database_warnings(config: Config) -> list[str]:
    """Shares a database that exists, and warns if the group cannot write its folder, as SQLite's journal needs."""
    found = _database_and_gid(config)
    if found is None:
        return []
    share_database(config)
    database, gid = found
    if group_may(database.parent, gid, os.W_OK | os.X_OK):
        return []
    folder = shlex.quote(str(database.parent))
    return [
        f"the group cannot write {database}, so what a colleague trains would not reach MLflow. Name a server in "
        f"mlflow.uri, or: chgrp {config.run.group} {folder} && chmod g+rwx {folder}"
    ]


def _database_and_gid(config: Config) -> tuple[Path, int] | None:
    """Returns the database's path and the group's id, if the run is shared and uses the default database."""
    run = Path(config.run.dir)
    database = run.parent / "mlflow.db"
    gid = sharing.shared_gid(run) if config.mlflow.enabled else None
    with suppress(InputError):  # The URI names a variable that is not set.
        if gid is not None and tracking_uri(config) == f"{SQLITE}{database}":
            return database, gid
    return None
