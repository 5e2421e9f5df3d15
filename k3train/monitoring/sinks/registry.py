"""Finds, names and checks the sinks that a config lists."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from k3train.config import Config
from k3train.config.plugins import PluginConfig
from k3train.monitoring.sinks.base import MetricSink
from k3train.plugins import build_plugin

BUILTIN_SINKS = {
    "tensorboard": "k3train.monitoring.sinks.tensorboard:TensorBoardSink",
    "wandb": "k3train.monitoring.sinks.wandb:WandbSink",
    "prometheus": "k3train.monitoring.sinks.prometheus:PrometheusSink",
}


@dataclass(frozen=True)
class SinkSpec:
    """One entry of ``monitoring.sinks``."""

    name: str
    """Names the sink in warnings and in its cursor's file. It is the class, with a number if that is listed twice."""
    index: int
    """Its position in the list."""
    plugin: PluginConfig

    @property
    def key(self) -> str:
        return f"monitoring.sinks.{self.index}"

    def build(self) -> MetricSink:
        """Imports the class and calls its constructor. Raises `InputError` if either fails."""
        return build_plugin(self.key, self.plugin, MetricSink, BUILTIN_SINKS)  # type: ignore[type-abstract]


def configured_sinks(config: Config) -> list[SinkSpec]:
    """Returns the entries of ``monitoring.sinks``. It imports none of their classes."""
    counts = Counter[str]()
    specs = []
    for index, plugin in enumerate(config.monitoring.sinks):
        stem = re.sub(r"\W", ".", plugin.class_name)
        counts[stem] += 1
        name = stem if counts[stem] == 1 else f"{stem}-{counts[stem]}"
        specs.append(SinkSpec(name, index, plugin))
    return specs


def check_sinks(config: Config) -> None:
    """Raises `InputError` for a sink with an unknown class, a missing extra or a wrong option. It starts none."""
    for spec in configured_sinks(config):
        spec.build()
