"""``benchmarks/scores/``: a run's benchmark scores, in one file for each evaluation of a checkpoint."""

from __future__ import annotations

import uuid
from dataclasses import asdict, dataclass, field
from typing import Any

from k3train.rundir.rollbacks import RollbackHistory
from k3train.rundir.run_dir import RunDir
from k3train.storage import StoragePath, locate
from k3train.storage.records import Count, Moment, RecordFormat

_FORMAT = RecordFormat(version=1, name="k3train-scores")


@dataclass(frozen=True)
class Score:
    """One metric of one task or group."""

    task: str
    metric: str  # Such as "acc", or with a filter "exact_match/strict-match".
    value: float | None  # None if it is not finite.
    stderr: float | None = None
    higher_is_better: bool | None = None
    documents: int | None = None
    num_fewshot: int | None = None
    is_subtask: bool = False  # Whether it is part of a group that has a score of its own.


@dataclass(frozen=True)
class Evaluation:
    """The scores of one checkpoint. `branch` is the course that made it: the number of rollbacks by then."""

    step: Count
    branch: Count
    time: Moment
    scores: list[Score]
    # How its settings differed from the run's own, such as "limit_10". It keeps such scores apart from the others.
    variant: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    harness: str = ""  # The version of lm-evaluation-harness.

    def by_name(self) -> dict[str, Score]:
        """Returns the scores by their names, such as ``hellaswag/acc`` or ``hellaswag.limit_10/acc``."""
        suffix = f".{self.variant}" if self.variant else ""
        return {f"{score.task}{suffix}/{score.metric}": score for score in self.scores}


def scores_folder(run: RunDir) -> StoragePath:
    return locate(run.path / "benchmarks" / "scores")


def write_evaluation(run: RunDir, evaluation: Evaluation) -> StoragePath:
    """Stores an evaluation in a new file, and returns that."""
    run.check_mounted()
    file = scores_folder(run) / f"step-{evaluation.step:08d}-{uuid.uuid4().hex[:8]}.json"
    _FORMAT.write(file, asdict(evaluation))
    return file


def read_evaluation(file: StoragePath) -> Evaluation | None:
    """Reads one file of `scores_folder`. Returns None if it is unfinished, damaged or from a later k3train."""
    return _FORMAT.read_informational(file, Evaluation) if file.name.startswith("step-") else None


def current_evaluations(run: RunDir) -> list[Evaluation]:
    """Returns the evaluations of the steps that no rollback has undone, by step and then by time."""
    folder = scores_folder(run)
    found = [evaluation for name in folder.names() if (evaluation := read_evaluation(folder / name))]
    history = RollbackHistory.of(run) if found else RollbackHistory()
    current = [each for each in found if history.contains({"step": each.step, "branch": each.branch})]
    return sorted(current, key=lambda each: (each.step, each.time))


def score_history(run: RunDir) -> dict[str, dict[int, Score]]:
    """Returns each current score by its name and then by its step, in rising order. A group's subtasks are left out.

    Of a step that was scored twice, the later score counts.
    """
    history: dict[str, dict[int, Score]] = {}
    for evaluation in current_evaluations(run):
        for name, score in evaluation.by_name().items():
            if not score.is_subtask and score.value is not None:
                history.setdefault(name, {})[evaluation.step] = score
    return history


def latest_scores(run: RunDir) -> dict[str, tuple[int, Score]]:
    """Returns the last step and score of each name in `score_history`."""
    return {name: (max(by_step), by_step[max(by_step)]) for name, by_step in score_history(run).items()}
