"""The ``checkpoint`` and ``resilience`` sections: how a run survives failures."""

from __future__ import annotations

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from k3train.config.fields import AnyPath, Count, Line, Positive, PositiveReal, Real, Section
from k3train.storage import locate

SPIKE_WINDOW = 64  # A loss is compared with this many earlier steps. A spike that lasts as long is a divergence.
_LOST_MOUNT_SECONDS = 30.0


def _on_each_node(value: str) -> str:
    """Makes a node-local path absolute. One that begins with a variable is left for each node to expand."""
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
    """When checkpoints are saved, where they go, and how many are kept."""

    every_steps: Count | None = None
    """Saves at each multiple of this. There is also a save after the last step, and at each stop."""
    every_minutes: Real | None = 30.0
    """Saves when this much time has passed since the last save."""
    keep: Positive = 3
    """How many of the newest committed checkpoints are kept."""
    keep_every_steps: Count | None = None
    """Also saves at each multiple of this, and keeps that checkpoint for good, even if this setting changes later."""
    outage_minutes: PositiveReal = 120.0
    """How long saves to the shared file system may fail before the run does."""
    local_dir: Annotated[Line, AfterValidator(_on_each_node)] | None = None
    """A folder in each node's own memory or disk, for the [local tier](checkpoints.md#three-tiers)."""
    local_every_steps: Positive = 5
    """How often to save to the local tier."""
    remote: Annotated[AnyPath, AfterValidator(_has_bucket)] | None = None
    """This run's own folder in S3, or on another file system."""
    remote_ranks: Positive = 64
    """How many ranks upload at once, each with four connections."""
    remote_timeout_seconds: PositiveReal = 300.0
    """How long an upload may make no progress."""
    remote_outage_minutes: PositiveReal | None = 1440.0
    """How long uploads may fail before the run does. `null` is no limit."""


class ResilienceConfig(Section):
    """How hangs, stragglers, loss spikes and corrupted weights are detected, and what is done about them."""

    hang_timeout_seconds: PositiveReal = 600.0
    """The timeout of a step, or of a batch of validation."""
    start_timeout_seconds: PositiveReal = 1800.0
    """The timeout of an agent's start, of building and loading the model, and of the first step of an attempt or a
    phase.
    """
    save_timeout_seconds: PositiveReal = 1800.0
    """The timeout of one rank's write to a node or to the shared file system."""
    link_timeout_seconds: Real = 240.0
    """How long to wait for a node that is [cut off](failures.md#cut-links)."""
    max_restarts_without_progress: Count = 5
    """How often the run may restart without getting further. With 0, any [failure](failures.md) ends the run."""
    preflight: bool = True
    """Checks each node, and its link to others, before step 1 and after a hang or a GPU or network error."""
    timing_every_steps: Count = 5
    """How often each rank's compute, waiting and data loading are [timed](diagnostics.md#slow-steps). 0 for never."""
    slow_host_ratio: Annotated[float, Field(gt=1)] = 1.25
    """A rank is a straggler if it takes this many times as long as its peers for the same work."""
    replace_slow_hosts: bool = False
    """Replaces a slow host by a spare, if one is ready."""
    spike_threshold: PositiveReal = 8.0
    """A [spike](diagnostics.md#spikes) is a loss this many times the usual noise above the usual loss."""
    max_rollbacks: Count = 0
    """How often in its life the run may answer a spike with a [rollback](diagnostics.md#rollbacks)."""
    rollback_after_steps: Annotated[Positive, Field(le=SPIKE_WINDOW)] = 1
    """How many steps a spike must last to cause a rollback. At most 64."""
    rollback_margin_steps: Count = 0
    """How many steps before the spike are undone too, and their batches skipped."""
    guard_weights: bool = True
    """Each rank checks that its [weights](diagnostics.md#silent-corruption) change only in an update."""
    compare_every_steps: Count = 100
    """How often copies of the weights are compared by hash. 0 for never."""

    @property
    def lost_mount_seconds(self) -> float:
        """How long a node may be the only one without the run directory before it is replaced."""
        return min(_LOST_MOUNT_SECONDS, self.hang_timeout_seconds)

    def hang_timeout(self, *, warming_up: bool) -> float:
        """Returns the seconds after which a rank counts as hung. It may get more while it loads or compiles."""
        return max(self.hang_timeout_seconds, self.start_timeout_seconds) if warming_up else self.hang_timeout_seconds

    @model_validator(mode="after")
    def _can_find_slow_hosts(self) -> Self:
        if self.replace_slow_hosts and not self.timing_every_steps:
            raise ValueError("replace_slow_hosts=true needs resilience.timing_every_steps above 0")
        return self
