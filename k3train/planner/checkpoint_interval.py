"""Estimates a checkpoint's size, the best interval between saves (by Young and Daly), and the resulting goodput."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from k3train.config import Config
from k3train.config.parallel_checks import world_size
from k3train.planner.activation_model.rank_memory import state_bytes
from k3train.planner.activation_model.rollouts import table_bytes
from k3train.planner.activation_model.weights import Unit, units_of
from k3train.planner.hardware import Hardware

# The copies of a shard in the node-local checkpoint tier. A node holds its own shards and its peer's, of the newest
# checkpoint and of the one being written.
LOCAL_COPIES = 4


@dataclass(frozen=True)
class Reliability:
    """Assumptions about failures and storage.

    The default failure rate is that of Llama 3's run: 419 in 54 days on 16,384 H100s.
    """

    mtbf_hours: float = 50_000
    """The mean time between failures of one GPU, with its share of all other hardware."""
    restart_seconds: float = 600
    """The time from a failure until steps run again."""
    storage_bandwidth: float = 100
    """The write rate of the shared file system, in GB/s."""


def checkpoint_bytes(config: Config) -> float:
    """Returns the size of a whole checkpoint, which does not depend on the layout."""
    unsharded = config.replace(parallel=dict.fromkeys(("dp", "tp", "cp", "ep", "replicas"), 1))
    return shard_bytes(units_of(unsharded).everything) + table_bytes(unsharded)


def weight_bytes(config: Config) -> float:
    """Returns the size of all ranks' shards of the weights together."""
    unsharded = config.replace(parallel=dict.fromkeys(("dp", "tp", "cp", "ep", "replicas"), 1))
    return state_bytes(units_of(unsharded).everything)[0]


def shard_bytes(units: Counter[Unit]) -> float:
    """Returns the bytes that a rank writes if it saves all that it holds, as the ranks of the first replica do."""
    return sum(unit.saved_bytes * count for unit, count in units.items()) + state_bytes(units)[2]


def saving_plan(
    config: Config, hardware: Hardware, reliability: Reliability, shard: float, step_seconds: float
) -> dict[str, float | None]:
    """Returns the best and the configured interval between saves, each with its goodput. `shard` is one rank's bytes.

    A save stalls training while it copies to the host, and protects the run only once it is written. A failure loses
    all work since the last written save.
    """
    between_faults = reliability.mtbf_hours * 3600 / world_size(config)
    stall = shard / hardware.rates.host
    writing = checkpoint_bytes(config) / (reliability.storage_bandwidth * 1e9)

    def steps_in(seconds: float) -> int:
        """Returns an interval in whole steps, and no shorter than one checkpoint takes to write."""
        return max(1, math.ceil(writing / step_seconds), round(seconds / step_seconds))

    def goodput(steps: int) -> float:
        """Returns the share of the time that goes into steps which are kept, with a save every `steps` steps."""
        work = steps * step_seconds
        lost = (work + stall) / 2 + writing + reliability.restart_seconds
        return work / (work + stall) / (1 + lost / between_faults)

    settings = config.checkpoint
    periods = [(settings.every_steps or 0) * step_seconds, (settings.every_minutes or 0) * 60]
    configured = min(filter(None, periods), default=None)
    # The Young-Daly interval: the square root of twice the cost of a save times the mean time between failures.
    best = steps_in(math.sqrt(2 * stall * between_faults))
    saved_every = steps_in(configured) * step_seconds if configured else None
    gigabits = 8 * checkpoint_bytes(config) / 1e9
    return {
        "seconds_between_faults": between_faults,
        "stall_seconds": stall,
        "write_seconds": writing,
        "best_every_steps": best,
        "best_every_seconds": best * step_seconds,
        "goodput": goodput(best),
        "configured_every_seconds": saved_every,
        "configured_goodput": configured and goodput(steps_in(configured)),
        "upload_gbit_per_second": gigabits / (saved_every or best * step_seconds),
        "daily_upload_gbit_per_second": gigabits / 86400,
    }
