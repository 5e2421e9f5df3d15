"""What ``k3 doctor --cluster`` and the ranks of its job say to each other, through an ordinary run directory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from k3train.config import Config
from k3train.rundir.run_dir import RunDir

RUN_NAME = "k3-doctor"
CHECKUP = "checkup"  # The request that makes a run a check of the cluster.


@dataclass(frozen=True)
class Finding:
    check: Literal["link", "layout", "resume", "job"]
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    bytes_per_second: float | None = None
    error: float | None = None


def is_checkup(config: Config) -> bool:
    """The name comes first, so that the ranks of other runs need not ask the file system."""
    return config.run.name == RUN_NAME and RunDir(config.run.dir).requested(CHECKUP)
