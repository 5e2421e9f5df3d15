"""The ``mlflow`` and ``monitoring`` sections: where a run's metrics go."""

from __future__ import annotations

import os

from pydantic import field_validator

from k3train.config.deferred import is_deferred, resolved
from k3train.config.fields import (
    Line,
    Section,
)
from k3train.config.plugins import Plugins
from k3train.errors import InputError


class MlflowConfig(Section):
    """The ``mlflow`` section: the server to which the run is mirrored."""

    enabled: bool = True
    """Whether to feed MLflow during training. `k3 ui` and `k3 sync` work either way."""
    uri: Line | None = None
    """The tracking URI. By default `MLFLOW_TRACKING_URI`, or else `mlflow.db` beside the run directory. A literal
    password in it is [never saved](#secrets).
    """
    experiment: Line = "k3train"
    """The experiment's name. On Databricks, a path."""

    @field_validator("uri")
    @classmethod
    def _usable(cls, uri: str | None) -> str | None:
        return uri if uri is None or is_deferred(uri) else _tracking_uri(uri)

    def resolved_uri(self) -> str | None:
        """Returns the URI with its environment variables filled in. The result is never saved."""
        uri = resolved("mlflow.uri", self.uri)
        try:
            return _tracking_uri(uri) if uri else None
        except ValueError as error:
            raise InputError(f"mlflow.uri, with its variables filled in, {error}") from None


class MonitoringConfig(Section):
    """The ``monitoring`` section: where metrics go besides MLflow."""

    sinks: Plugins = ()
    """[Metric sinks](monitoring.md#metric-sinks), as a list of [plugins](#plugins): `tensorboard`, `wandb`,
    `prometheus`, or your own.
    """


def _tracking_uri(uri: str) -> str:
    """Checks a tracking URI, and makes the path of an SQLite file absolute."""
    if uri.startswith("sqlite:///"):
        return "sqlite:///" + os.path.abspath(os.path.expanduser(uri.removeprefix("sqlite:///")))
    if "://" not in uri and uri != "databricks":
        raise ValueError("must be a URL such as http://host:5000 or sqlite:///mlflow.db")
    return uri
