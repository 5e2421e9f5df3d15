"""``gauges.json``: the newest look inside the model. Rank 0 writes it."""

from __future__ import annotations

from dataclasses import dataclass

import orjson

from k3train.rundir.records import RecordFormat
from k3train.rundir.run_dir import RunDir
from k3train.storage import locate

_FORMAT = RecordFormat(version=1)
_FILE = "gauges.json"


@dataclass(frozen=True)
class ModelStats:
    step: int
    expert_layers: list[int]
    expert_load: list[list[int]]  # For each of those layers, the tokens of the global batch that chose each expert.
    # For each layer's attention and then its MLP, and last for the output: the mean weight of each source. Source 0
    # is the embedding, and the last of a row is the newest block.
    attn_res: list[list[float]]


def interval(steps: int) -> int:
    """The steps from one reading to the next, in a run of `steps`."""
    return min(max(steps // 1000 * 10, 10), 200)


def write_reading(run: RunDir, reading: ModelStats) -> None:
    locate(run.path / _FILE).write_bytes(orjson.dumps(_FORMAT.with_header(vars(reading))))


def newest_reading(run: RunDir) -> ModelStats | None:
    """Nothing if there is none that this version can read: no picture is worth an error."""
    return _FORMAT.read_informational(locate(run.path / _FILE), ModelStats)
