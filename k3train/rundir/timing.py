"""``timing.json``: each rank's recent times, and what they show. Rank 0 writes it."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import orjson

from k3train.rundir.records import Count, Moment, RecordFormat
from k3train.rundir.run_dir import RunDir
from k3train.storage import locate

_FORMAT = RecordFormat(version=1)
_FILE = "timing.json"


@dataclass(frozen=True)
class _Slowest:
    rank: Count
    node: str
    ratio: float


@dataclass(frozen=True)
class _Ranks:
    """A column for each figure, with a row for each rank."""

    node: list[str]
    stage: list[int]
    compute: list[float]
    wait: list[float]
    data: list[float]
    ratio: list[float]
    expert_load: list[float]

    def __post_init__(self) -> None:
        if len({len(column) for column in vars(self).values()}) != 1:
            raise ValueError("its columns differ in length")


@dataclass(frozen=True)
class _Timing:
    step: Count
    attempt: Count
    time: Moment
    cause: str | None
    summary: str
    samples: Count
    median: dict[str, float]
    slowest: _Slowest
    ranks: _Ranks


def write_timing(run: RunDir, timing: dict[str, Any]) -> None:
    locate(run.path / _FILE).write_bytes(orjson.dumps(_FORMAT.with_header(timing)))


def stored_timing(run: RunDir) -> dict[str, Any] | None:
    """The times, if any have been written. Raises `InputError` if they cannot be read."""
    file = locate(run.path / _FILE)
    if not file.is_file():
        return None
    return asdict(_FORMAT.read_as(file, _Timing))


def read_timing(run: RunDir) -> dict[str, Any] | None:
    """Nothing if there is none that this version can read."""
    timing = _FORMAT.read_informational(locate(run.path / _FILE), _Timing)
    return asdict(timing) if timing else None
