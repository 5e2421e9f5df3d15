"""``samples/``: a few whole RL rollouts from some steps, for people to read. Rank 0 writes them."""

from __future__ import annotations

import json
import math
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from k3train.rundir.rollbacks import RollbackHistory
from k3train.rundir.run_dir import RunDir
from k3train.storage import StoragePath, locate
from k3train.storage.records import RecordFormat

_FORMAT = RecordFormat(version=1)
MAX_BYTES = 2**20  # Of a file.
_NAME = re.compile(r"step-(\d+)\.json")
# Ever tighter limits, as (characters of a text, items of a list). They are tried until a sample fits its share.
_LIMITS = ((2**20, 1000), (32_000, 200), (8000, 100), (2000, 40), (500, 16), (120, 6), (60, 2))
_MAX_SAMPLES = 256

Sample = dict[str, Any]


@dataclass(frozen=True)
class Samples:
    """The sample rollouts of one step."""

    step: int
    attempt: int
    time: float
    samples: list[Sample]


def write_samples(run: RunDir, step: int, attempt: int, samples: list[Sample]) -> None:
    """Writes a step's samples, shortened to fit `MAX_BYTES`.

    A step that is re-run replaces its file. A failure to write is ignored.
    """
    samples = samples[:_MAX_SAMPLES]
    # Each sample gets an equal share of the file, less 100 bytes for the JSON around it.
    fitting = (_fitted(sample, MAX_BYTES // len(samples) - 100) for sample in samples)
    record = Samples(step, attempt, time.time(), [sample for sample in fitting if sample])
    with suppress(OSError):
        _file(run, step).write_bytes(_encoded(_FORMAT.with_header(vars(record))))


def _file(run: RunDir, step: int) -> StoragePath:
    return locate(run.path / "samples" / f"step-{step:08d}.json")


def sampled_steps(run: RunDir) -> list[int]:
    """Returns the steps that have samples, in order."""
    try:
        names = locate(run.path / "samples").names()
    except OSError:
        return []
    return sorted(int(match[1]) for match in map(_NAME.fullmatch, names) if match)


def read_samples(run: RunDir, step: int) -> Samples | None:
    """Returns the samples of `step`, or None if there are none that this version can read."""
    return _FORMAT.read_informational(_file(run, step), Samples)


def nearest_samples(run: RunDir, step: int, attempt: int | None = None) -> Samples | None:
    """Returns the samples nearest to `step` from `attempt` or, by default, from steps that no rollback has undone."""
    rollbacks = RollbackHistory.of(run).rollbacks
    for near in sorted(sampled_steps(run), key=lambda other: abs(other - step)):
        found = read_samples(run, near)
        if found and found.samples:
            undone = any(near > rollback.to and found.time < rollback.time for rollback in rollbacks)
            if found.attempt == attempt or not (attempt or undone):
                return found
    return None


def _encoded(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace")


def _fitted(sample: Sample, room: int) -> Sample | None:
    """Returns the sample shortened to at most `room` bytes, or None if even the tightest limits leave it larger."""
    shorter = (_shortened(sample, *limits) for limits in _LIMITS)
    return next((candidate for candidate in shorter if len(_encoded(candidate)) <= room), None)


def _shortened(value: Any, characters: int, items: int) -> Any:
    """Cuts the middle out of long texts and lists, and says how much is left out. A rollout's ends say most."""
    if isinstance(value, dict):
        return {str(key): _shortened(item, characters, items) for key, item in value.items()}
    if isinstance(value, list | tuple):
        if len(value) > items + 1:
            value = [*value[: items // 2], f"[{len(value) - items:,} left out]", *value[-items // 2 :]]
        return [_shortened(item, characters, items) for item in value]
    # The note takes up to about 40 characters itself, so a smaller cut would save nothing.
    if isinstance(value, str) and len(value) > characters + 40:
        return f"{value[: characters // 2]}[{len(value) - characters:,} characters left out]{value[-characters // 2 :]}"
    return None if isinstance(value, float) and not math.isfinite(value) else value
