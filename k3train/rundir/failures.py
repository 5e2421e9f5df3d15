"""The first error on each node, kept beside its log."""

from __future__ import annotations

import json
import socket
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from k3train.config.secrets import redact


@dataclass(frozen=True)
class Failure:
    time: float
    host: str
    rank: int
    message: str
    exit_code: int
    explained: bool  # Whether the message is written for a user, and so needs no rank.

    def __str__(self) -> str:
        return self.message if self.explained else f"rank {self.rank} on {self.host} {self.message}"


def report_failure(
    logs: Path, rank: int, message: str, exit_code: int, *, explained: bool, killed: bool = False
) -> None:
    """Later errors on the node are consequences, and go to the log only. A kill is a cause, however late it is seen."""
    failure = Failure(0.0 if killed else time.time(), socket.gethostname(), rank, redact(message), exit_code, explained)
    with suppress(OSError), open(logs / f"{failure.host}.error.json", "w" if killed else "x") as stream:
        json.dump(asdict(failure), stream)


def first_failure(logs: Path) -> Failure | None:
    failures = []
    for file in logs.glob("*.error.json"):
        with suppress(OSError, ValueError, TypeError):
            failures.append(Failure(**json.loads(file.read_text())))
    return min(failures, key=lambda failure: (not failure.explained, failure.time), default=None)
