"""Each problem's reference length, and the file from ``k3 lengths`` that holds them.

A reference length is the number of tokens that an answer to a problem usually takes. Two limits are multiples of it:
the effort budget, beyond which an answer gets the reward -1, and the judge's length limit, beyond which it loses.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from k3train.config import Config
from k3train.errors import InputError
from k3train.posttrain.rl.rollout import Rollout
from k3train.storage import StoragePath, locate
from k3train.storage.records import RecordFormat

_FORMAT = RecordFormat(version=1)
# A domain, and whether its lengths count only thinking. Lengths of one kind say nothing of the other.
Group = tuple[str, bool]


def write_lengths(file: StoragePath, model: str, groups: Mapping[Group, Mapping[str, float]]) -> None:
    """Writes the lengths that `model` gave, by group and problem id."""
    listed = [
        {"domain": domain, "counts": "thinking" if thinking else "generated", "lengths": lengths}
        for (domain, thinking), lengths in groups.items()
    ]
    _FORMAT.write(file, {"model": model, "groups": listed})


def read_lengths(file: StoragePath) -> dict[Group, dict[str, float]]:
    """Reads and validates a file from `write_lengths`."""
    if not file.is_file():
        raise InputError(f"{file} does not exist. Make it with k3 lengths CONFIG --out {file}")
    record = file.read_json()
    if "groups" in record:  # Any other JSON file may have a version too.
        _FORMAT.check_not_newer(record, file)
    try:
        thinking: dict[Any, bool] = {"thinking": True, "generated": False}
        groups = {(group["domain"], thinking[group["counts"]]): dict(group["lengths"]) for group in record["groups"]}
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{file} is not a file from k3 lengths") from None
    for lengths in groups.values():
        for name, length in lengths.items():
            if type(length) not in (int, float) or not 0 <= length < 2**63:
                raise InputError(f"{file}: the length of {name} must be a number of tokens, not {length!r:.40}")
    return groups


class _LengthTable:
    """Lengths by problem id. It keeps only hashes of the ids, since every rank may hold millions of them."""

    def __init__(self, lengths: Mapping[str, float]) -> None:
        hashes = np.fromiter((xxhash.xxh3_64_intdigest(name.encode()) for name in lengths), np.uint64, len(lengths))
        order = hashes.argsort()
        self._hashes = hashes[order]
        self._lengths = np.fromiter(lengths.values(), float, len(lengths))[order]
        self.median = float(np.median(self._lengths))

    def get(self, name: str) -> float | None:
        wanted = np.uint64(xxhash.xxh3_64_intdigest(name.encode()))
        at = self._hashes.searchsorted(wanted)
        return float(self._lengths[at]) if at < len(self._hashes) and self._hashes[at] == wanted else None


class ReferenceLengths:
    """Looks up a rollout's reference length.

    That is the file's length for its problem; else the problem's own; else the median of its domain, so that no problem
    escapes a budget.
    """

    def __init__(self, config: Config) -> None:
        settings = config.rl
        self._tasks = config.rl.tasks
        self._tables: dict[Group, _LengthTable] = {}
        used = any(
            settings.budget_of(task) or (task.judge_weight and config.judge.length_limit) for task in self._tasks
        )
        try:
            groups = read_lengths(locate(settings.reference_lengths)) if used and settings.reference_lengths else {}
        except InputError as error:
            raise InputError(f"rl.reference_lengths: {error}") from None
        for group, lengths in groups.items():
            # A length of 0 counts as missing, since no multiple of it would leave room to think.
            if usable := {name: length for name, length in lengths.items() if length}:
                self._tables[group] = _LengthTable(usable)

    def of(self, rollout: Rollout) -> float | None:
        """Returns the reference for an effort budget. A problem's own length is taken to count what the budget does."""
        return self._find(rollout, rollout.counts_thinking, rollout.reference_length)

    def of_generated(self, rollout: Rollout) -> float | None:
        """Returns the reference for the judge's length limit, which counts all generated tokens.

        That limit is meant to catch wordy replies, which a count of the thinking alone would miss.
        """
        return self._find(rollout, False, None if rollout.counts_thinking else rollout.reference_length)

    def _find(self, rollout: Rollout, thinking: bool, own: float | None) -> float | None:
        if table := self._tables.get((self._tasks[rollout.prompt_ref.task].domain, thinking)):
            return table.get(rollout.id) or own or table.median
        return own
