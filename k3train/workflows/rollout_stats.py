"""Sums the rewards and lengths of the answers that ``k3 eval`` and ``k3 lengths`` sample.

The ranks sample the problems in waves: they send `Answered` events, and then one `Progressed` event when a wave is
complete. ``k3 lengths`` also saves the sums to a file, so that it can continue after an interruption.
"""

from __future__ import annotations

import hashlib
import shutil
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from k3train.config import Config
from k3train.config.private import private_values
from k3train.config.private_file import markers_in, user_folder, write_private
from k3train.config.serialize import describe, differences, without_private_values
from k3train.errors import InputError
from k3train.posttrain.rl.pass_at_k import pass_at_k
from k3train.posttrain.rl.reference_lengths import Group
from k3train.rundir.events import Answered, Progressed
from k3train.storage import LocalPath, StoragePath

VERSION = 1
_SAVE_EVERY_SECONDS = 120.0
# The settings of a task that must be unchanged for saved sums to be continued.
_TASK_KEYS = ("environment", "path", "options", "domain", "effort", "max_new_tokens", "judge_weight")


def remove_saved_stats(file: StoragePath) -> None:
    """Removes the file of a `ResumableRolloutStats`, and the private values that go with it."""
    file.remove()
    shutil.rmtree(_private_folder(file), ignore_errors=True)


def _private_folder(file: StoragePath) -> Path:
    """Returns the local folder for the tasks' private options, which must not go into `file`: that may be in S3."""
    if isinstance(file, LocalPath):
        return Path(f"{file}.private")
    return user_folder() / "lengths" / hashlib.sha256(str(file).encode()).hexdigest()[:16]


class RolloutStats:
    """Sums of the sampled answers. Only whole waves count, so it holds all answers to the first `done` problems."""

    def __init__(self, config: Config) -> None:
        self._tasks = config.rl.tasks
        self._wave: list[dict[str, Any]] = []  # The answers of the wave that is not complete yet.
        self.done = 0
        self.problems = 0  # How many there are in all.
        self.fault = ""  # Why the first failed rollout failed.
        self.sums: dict[str, Counter[str]] = defaultdict(Counter)  # By domain.
        # The length of each answer, by the problem's id. A group is a domain and whether thinking is counted.
        self.lengths: dict[Group, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))

    @property
    def total(self) -> Counter[str]:
        """The sums over all domains."""
        total = Counter[str]()
        for sums in self.sums.values():
            total.update(sums)
        return total

    def add_event(self, event: Answered | Progressed) -> None:
        """Takes an event from the ranks. Answers are added to the sums once their wave is complete."""
        if isinstance(event, Answered):
            self._wave += event.rows
            return
        for row in self._wave:
            self._add(row)
        self._wave = []
        self.done = event.done
        self.problems = event.problems

    def save(self) -> None:
        """Saves the sums for a later start. This class has no file, so it does nothing."""

    def _add(self, row: dict[str, Any]) -> None:
        task = self._tasks[row["task"]]
        if row["fault"]:
            self.sums[task.domain]["failed"] += 1
            self.fault = self.fault or f"in rl.tasks.{row['task']}, {row['fault']}"
            return
        scored = {} if row["score"] is None else {"scored": 1, "score": row["score"]}
        self.sums[task.domain].update(scored, answers=1, generated=row["generated"], truncated=row["truncated"])
        self.lengths[task.domain, row["counts_thinking"]][row["id"]].append(row["length"])
        # The judge's length limit counts all generated tokens, so a judged task needs that length as well.
        if row["counts_thinking"] and task.judge_weight:
            self.lengths[task.domain, False][row["id"]].append(row["generated"])


class ScoreStats(RolloutStats):
    """`RolloutStats` with what ``k3 eval`` adds: the named parts of the score, and pass@k."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._settings = config.rl
        # Each figure's values, by its name or its k and then by domain.
        self._parts: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._passes: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def add_event(self, event: Answered | Progressed) -> None:
        if isinstance(event, Progressed):
            self._add_scores([row for row in self._wave if row["score"] is not None])
        super().add_event(event)

    def _add_scores(self, rows: list[dict[str, Any]]) -> None:
        """Adds the scored answers of one wave, which has all answers to each of its prompts."""
        by_prompt = defaultdict(list)
        for row in rows:
            domain = self._tasks[row["task"]].domain
            by_prompt[domain, row["serial"]].append(row["score"])
            for name, value in row["parts"].items():
                self._parts[name][domain].append(value)
        for (domain, _), scores in by_prompt.items():
            for k, estimate in pass_at_k(scores, self._settings).items():
                self._passes[k][domain].append(estimate)

    def means(self, domain: str | None = None) -> dict[str, dict[str, float]]:
        """Returns the means of the parts and of pass@k, in one domain or in all."""
        return {"parts": _means(self._parts, domain), "pass_at": _means(self._passes, domain)}


def _means(figures: Mapping[Any, dict[str, list[float]]], domain: str | None) -> dict[str, float]:
    found = {}
    for name, by_domain in sorted(figures.items()):
        if values := [value for own, each in by_domain.items() if domain in (None, own) for value in each]:
            found[str(name)] = statistics.fmean(values)
    return found


class ResumableRolloutStats(RolloutStats):
    """`RolloutStats` that are saved to `file` every two minutes, and that start from what the file holds.

    `answers` and `limit` are the ``--answers`` and ``--problems`` of ``k3 lengths``. A file that was written with other
    settings is refused.
    """

    def __init__(self, config: Config, answers: int, limit: int | None, file: StoragePath) -> None:
        super().__init__(config)
        self.file = file
        self._saved_at = time.monotonic()
        self._private = _private_folder(file)
        # The settings that decide the answers. The parallel layout and the size of a wave do not.
        self._settings = {
            "--answers": answers,
            "--problems": limit,
            "model.pretrained": config.model.pretrained,
            "run.seed": config.run.seed,
            "data.seq_len": config.data.seq_len,
            "train.qat": config.train.qat,
            **{f"rl.{key}": getattr(config.rl, key) for key in ("max_new_tokens", "temperature", "tokenizer")},
            **{
                f"rl.tasks.{index}": task.model_dump(mode="json", include=set(_TASK_KEYS))
                for index, task in enumerate(config.rl.tasks)
            },
        }
        if file.is_file():
            self._read()

    def _public(self, settings: dict[str, Any]) -> dict[str, Any]:
        return without_private_values(settings, str(self._private))

    def _unusable(self, reason: str) -> InputError:
        return InputError(f"{self.file} {reason}. To begin again, remove it or name another --out.")

    def _read(self) -> None:
        try:
            record = self.file.read_json()
            version = record["version"]
            if version == VERSION:
                changes = differences(self._public(record["settings"]), self._public(self._settings))
                self.done = int(record["done"])
                self.problems = int(record["problems"])
                self.fault = record["fault"]
                self.sums.update({domain: Counter(sums) for domain, sums in record["sums"].items()})
                for group in record["groups"]:
                    self.lengths[group["domain"], group["thinking"]].update(group["lengths"])
        except (AttributeError, KeyError, TypeError, ValueError):
            raise self._unusable("is damaged, or is not from k3 lengths") from None
        if version != VERSION:
            raise self._unusable(f"is of version {version}, and this k3train reads up to {VERSION}")
        if changes:
            raise self._unusable(f"has the answers so far of other settings ({describe(changes)})")

    def add_event(self, event: Answered | Progressed) -> None:
        if self.done and isinstance(event, Progressed) and event.problems != self.problems:
            raise self._unusable(f"was begun with {self.problems:,} problems, and there are now {event.problems:,}")
        super().add_event(event)
        if time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
            self.save()

    def save(self) -> None:
        if self.lengths:
            groups = [
                {"domain": domain, "thinking": thinking, "lengths": lengths}
                for (domain, thinking), lengths in self.lengths.items()
            ]
            counts = {"done": self.done, "problems": self.problems, "fault": self.fault, "sums": self.sums}
            write_private(self._private, markers_in(self._private, private_values("", self._settings)))
            self.file.write_json(
                {"version": VERSION, "settings": self._public(self._settings), **counts, "groups": groups}
            )
        self._saved_at = time.monotonic()
