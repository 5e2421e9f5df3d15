"""The ``data`` section, and the form of a mixture of datasets."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from k3train.config.fields import (
    AnyPath,
    Positive,
    Real,
    Section,
    listed,
)

LONGEST_NAME = 100


def _metric_name(name: str) -> str:
    if len(name) > LONGEST_NAME or not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(
            f"names a metric, so it takes up to {LONGEST_NAME} letters, digits and underscores, "
            "with dots and hyphens after the first"
        )
    return name


class DataSource(Section):
    """One dataset of a mixture. A path alone is short for ``{path: PATH}``."""

    path: AnyPath
    """A prepared dataset. Required."""
    weight: Real | None = None
    """Its weight in the mixture. With no weights, sources mix by size; beside a weight, a missing one is 1."""
    name: Annotated[str, AfterValidator(_metric_name)] | None = None
    """Its [name](evaluation.md#names) in `val_loss/NAME` and in reports. By default, its folder's."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_serializer(mode="wrap")
    def _without_absent_name(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialize(self).items() if key != "name" or value is not None}


DataSources = Annotated[tuple[DataSource, ...], BeforeValidator(listed)]


NO_DATA = "needs at least one dataset with a weight above 0; k3 data prepare makes one"


def check_mixture(sources: tuple[DataSource, ...] | None) -> tuple[DataSource, ...] | None:
    """Refuses a mixture in which no dataset has any weight."""
    if sources is not None and all(source.weight == 0 for source in sources):
        raise ValueError(NO_DATA)
    return sources


class DataConfig(Section):
    """The ``data`` section: what the run trains and validates on."""

    sources: DataSources = ()
    """The datasets to train on, each a path or `{path, weight, name}`."""
    seq_len: Annotated[Positive, Field(ge=2)] = 8192
    """Tokens in a sequence."""
    validation: DataSources = ()
    """Datasets to [validate](evaluation.md#validation) on, in the form of `sources`. They replace the held-out ends of
    the first mixture in `val_loss`. One of weight 0 only gets its own `val_loss/NAME`.
    """
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.01
    """The share at the end of each source that is never trained on, up to 16M tokens."""
    cache_mb: Positive = 256
    """The size of each rank's cache of blocks read from S3."""

    @field_validator("sources")
    @classmethod
    def _mixture(cls, sources: tuple[DataSource, ...]) -> tuple[DataSource, ...] | None:
        return check_mixture(sources) if sources else sources

    @property
    def counted_validation(self) -> tuple[DataSource, ...]:
        """The datasets of `validation` that make ``val_loss``. Without any, the held-out ends of the sources do."""
        return tuple(source for source in self.validation if source.weight != 0)
