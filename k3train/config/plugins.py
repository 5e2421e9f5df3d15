"""The settings that name a plugin: a class of the user's own, with its options."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from k3train.config.fields import Line, Section, listed

# The settings that hold a plugin or a list of plugins.
PLUGIN_KEYS = ("train.callbacks", "train.loss", "monitoring.sinks")


class PluginConfig(Section):
    """A class and its options. ``module:Class`` alone is short for ``{class: module:Class}``."""

    model_config = ConfigDict(serialize_by_alias=True)

    class_name: Line = Field(alias="class")
    """The class, as `package.module:Class`, or the short name of a built-in sink. Required."""
    options: Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})] = Field(default_factory=dict)
    """The keyword arguments of its constructor. They are [private](#secrets)."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"class": value} if isinstance(value, str) else value


Plugins = Annotated[tuple[PluginConfig, ...], BeforeValidator(listed)]
