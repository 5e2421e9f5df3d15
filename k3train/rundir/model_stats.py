"""``gauges.json``: the newest expert loads and attention residual (AttnRes) weights. Rank 0 writes it."""

from __future__ import annotations

from dataclasses import dataclass

import orjson

from k3train.rundir.run_dir import RunDir
from k3train.storage import locate
from k3train.storage.records import RecordFormat

_FORMAT = RecordFormat(version=1)
_FILE = "gauges.json"


@dataclass(frozen=True)
class ModelStats:
    """Statistics of the model's internals in one step."""

    step: int
    expert_layers: list[int]  # The indices of the MoE layers.
    expert_load: list[list[int]]  # For each of those layers, the tokens of the global batch that chose each expert.
    # With AttnRes, a sublayer's input is a weighted mix of the embedding and earlier outputs, summed in blocks.
    # These are the mean weights. There is a row for each layer's attention, then for its MLP, and a last one for the
    # output. In a row, the first weight is the embedding's and the last is the newest block's.
    attn_res: list[list[float]]


def interval(steps: int) -> int:
    """Returns the number of steps between two measurements: about 1% of a run of `steps`, from 10 to 200."""
    return min(max(steps // 1000 * 10, 10), 200)


def write_model_stats(run: RunDir, stats: ModelStats) -> None:
    locate(run.path / _FILE).write_bytes(orjson.dumps(_FORMAT.with_header(vars(stats))))


def read_model_stats(run: RunDir) -> ModelStats | None:
    """Returns the newest statistics, or None if there are none that this version can read."""
    return _FORMAT.read_informational(locate(run.path / _FILE), ModelStats)
