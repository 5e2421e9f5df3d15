"""What ``k3 doctor --cluster`` shares with the ranks of its test job. They talk through an ordinary run directory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from k3train.config import Config
from k3train.rundir.run_dir import RunDir

RUN_NAME = "k3-doctor"
CHECKUP = "checkup"  # The request that makes a run a check of the cluster.


@dataclass(frozen=True)
class Finding:
    """The result of one check. The ranks record it as a `Checked` event."""

    check: Literal["link", "layout", "resume", "job"]
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    bytes_per_second: float | None = None  # The measured bandwidth, for a check of a link.
    error: float | None = None  # The difference from the reference result, for a numerical check.


def is_cluster_check(config: Config) -> bool:
    """Returns whether the run is the test job of ``k3 doctor --cluster``.

    The name is compared first, so that the ranks of other runs never touch the file system for this.
    """
    return config.run.name == RUN_NAME and RunDir(config.run.dir).requested(CHECKUP)
