"""Estimates how long a run's remaining steps will take, from its last ones."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from k3train.config import Config
from k3train.config.flops import token_flops
from k3train.config.parallel_checks import world_size
from k3train.config.phases import PhaseSettings, phase_at, steps_by_segment
from k3train.monitoring.budget.gpus import attempt_config
from k3train.rundir import RunDir
from k3train.rundir.journal import Entry

_ENOUGH_STEPS = 3  # With fewer in the newest attempt, those of earlier attempts count too.


def seconds_left(run: RunDir, config: Config, records: Sequence[Entry], step: int) -> float | None:
    """Returns the time that the steps after `step` need under `config`, or None if no step has been timed.

    `records` are the last metrics records, newest first. Their time is scaled by each later step's FLOPs and by the
    number of ranks, so it holds for another length, batch or size of job as far as the MFU stays the same.
    """
    segments = steps_by_segment(config, step)
    if not segments:
        return 0.0
    pace = _rank_seconds_per_flop(run, config, records)
    if pace is None:
        return None
    return pace * sum(steps * _step_flops(config, segment) for segment, steps in segments) / world_size(config)


def _step_flops(config: Config, segment: PhaseSettings) -> float:
    return segment.tokens_per_step * token_flops(config.model, segment.seq_len / 2)


def _rank_seconds_per_flop(run: RunDir, config: Config, records: Sequence[Entry]) -> float | None:
    """Returns the median pace of the recent steps that are most like those to come."""
    configs: dict[int, Config] = {}

    def pace(record: Entry, seconds: float) -> float:
        if record["attempt"] not in configs:
            configs[record["attempt"]] = attempt_config(run, record["attempt"]) or config
        ran_with = configs[record["attempt"]]
        return seconds * world_size(ran_with) / _step_flops(ran_with, phase_at(ran_with, record["step"]))

    # The time from one record to the next. That leaves out the first step of an attempt or a phase, which compiles.
    timed = [
        (later, later["time"] - earlier["time"])
        for later, earlier in pairwise(records)
        if _place(later) == _place(earlier) and later["time"] > earlier["time"]
    ]
    newest = [(record, seconds) for record, seconds in timed if _place(record) == _place(records[0])]
    chosen = newest if len(newest) >= _ENOUGH_STEPS else timed
    chosen = chosen or [(record, record["seconds"]) for record in records[:1] if record.get("seconds")]
    return median(pace(record, seconds) for record, seconds in chosen) if chosen else None


def _place(record: Entry) -> tuple[object, ...]:
    return record.get("attempt"), record.get("branch"), record.get("stage")
