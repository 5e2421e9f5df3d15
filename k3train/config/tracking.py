"""The ``mlflow`` and ``monitoring`` sections: where a run's metrics go."""

from __future__ import annotations

import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from k3train.config.deferred import is_deferred, resolved
from k3train.config.fields import (
    Line,
    Section,
)
from k3train.config.plugins import Plugins
from k3train.errors import InputError

# A setting whose keys the user chooses. Unlike those of `private.OPTION_KEYS`, its values are public.
TAGS_KEY = "mlflow.tags"
_TAG_NAME = re.compile(r"[\w -]+([./][\w -]+)*")
_LONGEST_TAG_NAME = 250
_LONGEST_TEXT = 4000  # Of a tag or the notes. MLflow's limit is 5,000, and links to other runs follow the notes.


def _flat_tags(value: Any, prefix: str = "") -> dict[str, Any]:
    """Returns tags by their dotted names, which the loader has split. A tag without a value is left out."""
    if not isinstance(value, dict | None):
        raise ValueError("takes names with values, as in mlflow.tags.team=pretraining")
    tags: dict[str, Any] = {}
    for name, item in (value or {}).items():
        if isinstance(item, dict):
            tags |= _flat_tags(item, f"{prefix}{name}.")
        elif item is not None:
            tags[f"{prefix}{name}"] = item
    return tags


def _check_tags(tags: dict[str, str]) -> dict[str, str]:
    for name, value in tags.items():
        if name.startswith(("k3.", "mlflow.")):
            raise ValueError(f"cannot set {name}: names that begin with k3. or mlflow. are reserved")
        if not _TAG_NAME.fullmatch(name) or len(name) > _LONGEST_TAG_NAME:
            raise ValueError(
                f"cannot have the name {name[:_LONGEST_TAG_NAME]!r}: MLflow takes up to {_LONGEST_TAG_NAME} letters, "
                "digits, spaces, _ and -, with single dots or slashes between them"
            )
        if any(part.isdigit() for part in name.split(".")):  # A saved config would read it as the index of a list.
            raise ValueError(f"cannot have the name {name}: a name, or a part of it between dots, cannot be a number")
        if len(value) > _LONGEST_TEXT:
            raise ValueError(f"has {len(value):,} characters in {name}, and the limit is {_LONGEST_TEXT:,}")
    return tags


def _check_notes(text: str) -> str:
    if not "".join(text.split()).isprintable():
        raise ValueError("must be printable text")
    return text.strip()


Tags = Annotated[dict[str, Line], BeforeValidator(_flat_tags), AfterValidator(_check_tags)]
Notes = Annotated[str, Field(max_length=_LONGEST_TEXT), AfterValidator(_check_notes)]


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
    group: Line | None = None
    """Runs of one group and experiment are nested under an MLflow run of this name."""
    tags: Tags = Field(default_factory=dict)
    """The MLflow run's [tags](monitoring.md#tags-and-notes), as in `mlflow.tags.team=pretraining`. They are public."""
    notes: Notes | None = None
    """The MLflow run's description, in Markdown."""

    @field_validator("uri")
    @classmethod
    def _usable(cls, uri: str | None) -> str | None:
        return uri if uri is None or is_deferred(uri) else checked_tracking_uri(uri)

    def resolved_uri(self) -> str | None:
        """Returns the URI with its environment variables filled in. The result is never saved."""
        uri = resolved("mlflow.uri", self.uri)
        try:
            return checked_tracking_uri(uri) if uri else None
        except ValueError as error:
            raise InputError(f"mlflow.uri, with its variables filled in, {error}") from None


class MonitoringConfig(Section):
    """The ``monitoring`` section: where metrics go besides MLflow."""

    sinks: Plugins = ()
    """[Metric sinks](monitoring.md#metric-sinks), as a list of [plugins](#plugins): `tensorboard`, `wandb`,
    `prometheus`, or your own.
    """


def checked_tracking_uri(uri: str) -> str:
    """Checks a tracking URI, and makes the path of an SQLite file absolute."""
    if uri.startswith("sqlite:///"):
        return "sqlite:///" + os.path.abspath(os.path.expanduser(uri.removeprefix("sqlite:///")))
    if "://" not in uri and uri != "databricks":
        raise ValueError("must be a URL such as http://host:5000 or sqlite:///mlflow.db")
    return uri
