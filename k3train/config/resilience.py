"""The ``checkpoint`` and ``resilience`` sections: how a run outlives its hardware."""

from __future__ import annotations

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from k3train.config.fields import AnyPath, Count, Line, Positive, PositiveReal, Real, Section
from k3train.storage import locate

SPIKE_WINDOW = 64  # The steps that a loss is judged by. A spike that lasts as long is a divergence.
_LOST_MOUNT_SECONDS = 30.0


def _on_each_node(value: str) -> str:
    """A path that begins with a variable, such as $SLURM_TMPDIR, is for each node to expand."""
    if "://" in value:
        raise ValueError(
            "must be a folder on each node, such as /dev/shm/k3-$USER, not a URL. For S3, set checkpoint.remote"
        )
    return value if value.startswith("$") else str(locate(value))


def _has_bucket(value: str) -> str:
    if value.startswith("s3:") and not re.match(r"s3://[\w.-]+(/|$)", value):
        raise ValueError("must name a bucket and a folder for this run, such as s3://bucket/runs/first")
    return value


class CheckpointConfig(Section):
    every_steps: Count | None = None
    every_minutes: Real | None = 30.0
    keep: Positive = 3
    keep_every_steps: Count | None = None
    outage_minutes: PositiveReal = 120.0
    local_dir: Annotated[Line, AfterValidator(_on_each_node)] | None = None
    local_every_steps: Positive = 5
    remote: Annotated[AnyPath, AfterValidator(_has_bucket)] | None = None
    remote_ranks: Positive = 64
    remote_timeout_seconds: PositiveReal = 300.0
    remote_outage_minutes: PositiveReal | None = 1440.0


class ResilienceConfig(Section):
    hang_timeout_seconds: PositiveReal = 600.0
    start_timeout_seconds: PositiveReal = 1800.0
    save_timeout_seconds: PositiveReal = 1800.0
    link_timeout_seconds: Real = 240.0
    max_restarts_without_progress: Count = 5
    preflight: bool = True
    timing_every_steps: Count = 5
    slow_host_ratio: Annotated[float, Field(gt=1)] = 1.25
    replace_slow_hosts: bool = False
    spike_threshold: PositiveReal = 8.0
    max_rollbacks: Count = 0
    rollback_after_steps: Annotated[Positive, Field(le=SPIKE_WINDOW)] = 1
    rollback_margin_steps: Count = 0
    guard_weights: bool = True
    compare_every_steps: Count = 100

    @property
    def lost_mount_seconds(self) -> float:
        """How long a node may be the only one without the run directory before it is replaced."""
        return min(_LOST_MOUNT_SECONDS, self.hang_timeout_seconds)

    @model_validator(mode="after")
    def _can_find_slow_hosts(self) -> Self:
        if self.replace_slow_hosts and not self.timing_every_steps:
            raise ValueError("replace_slow_hosts=true needs resilience.timing_every_steps above 0")
        return self
