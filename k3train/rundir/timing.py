"""``timing.json``: each rank's recent step times, and the straggler that they show, if any. Rank 0 writes it."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import orjson

from k3train.rundir.run_dir import RunDir
from k3train.storage import locate
from k3train.storage.records import Count, Moment, RecordFormat

_FORMAT = RecordFormat(version=1)
_FILE = "timing.json"


@dataclass(frozen=True)
class _Slowest:
    """The rank with the longest compute time relative to its pipeline stage's median, and that ratio."""

    rank: Count
    node: str
    ratio: float


@dataclass(frozen=True)
class _Ranks:
    """A table with a column for each metric and a row for each rank. Times are in seconds."""

    node: list[str]
    stage: list[int]  # The pipeline stage.
    compute: list[float]
    wait: list[float]  # Blocked on communication.
    data: list[float]  # Getting the batch.
    ratio: list[float]  # `compute` over the median of the rank's pipeline stage.
    expert_load: list[float]  # The tokens that its experts processed, over the median of its pipeline stage.

    def __post_init__(self) -> None:
        if len({len(column) for column in vars(self).values()}) != 1:
            raise ValueError("its columns differ in length")


@dataclass(frozen=True)
class _Timing:
    """The content of the file. It only validates: readers get a plain dict."""

    step: Count
    attempt: Count
    time: Moment
    cause: str | None  # What slows the steps down, such as "slow_host" or "slow_data".
    summary: str  # The diagnosis, as a sentence.
    samples: Count  # The number of timed steps. Each rank's times are its medians over them.
    median: dict[str, float]  # The compute, wait and data seconds of the median rank.
    slowest: _Slowest
    ranks: _Ranks


def write_timing(run: RunDir, timing: dict[str, Any]) -> None:
    locate(run.path / _FILE).write_bytes(orjson.dumps(_FORMAT.with_header(timing)))


def stored_timing(run: RunDir) -> dict[str, Any] | None:
    """Returns the times, or None if none have been written. Raises `InputError` if they cannot be read."""
    file = locate(run.path / _FILE)
    if not file.is_file():
        return None
    return asdict(_FORMAT.read_as(file, _Timing))


def read_timing(run: RunDir) -> dict[str, Any] | None:
    """Returns the times, or None if there are none that this version can read."""
    timing = _FORMAT.read_informational(locate(run.path / _FILE), _Timing)
    return asdict(timing) if timing else None
