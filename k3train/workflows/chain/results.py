"""Collects the validation metrics of a chain's steps, and compares each distilled student with its teachers.

A step here is one whole training run or export of ``k3 chain``.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from k3train.api import Run
from k3train.checkpoint.store.pretrained import is_inside
from k3train.config import Config
from k3train.config.chain import ChainStep, TrainStep
from k3train.rundir import RunDir


@dataclass(frozen=True)
class StepScore:
    """The ``val_*`` metrics of a training step, at its `first` and at its `last` validation."""

    config: Config
    first: dict[str, float]
    last: dict[str, float]

    def reward(self, domain: str) -> float | None:
        """Returns the last validation reward on a domain. A run with only one domain logs it without the name."""
        is_only_domain = {task.domain for task in self.config.rl.tasks} == {domain}
        return self.last.get("val_reward" if is_only_domain else f"val_reward/{domain}")

    def main_metrics(self) -> list[str]:
        """Returns the names of the most telling metrics: rewards, or else the accepted length, or else the loss."""
        by_domain = [name for name in self.last if name.startswith("val_reward/")]
        overall: list[str] = [name for name in ("val_reward", "val_accepted_length", "val_loss") if name in self.last]
        return by_domain or overall[:1]


@dataclass(frozen=True)
class TeacherComparison:
    """A student's and a teacher's held-out reward on a domain that it teaches."""

    student: str
    teacher: str
    domain: str
    student_reward: float
    teacher_reward: float


def step_scores(steps: Sequence[ChainStep]) -> dict[str, StepScore]:
    """Returns the score of each training step, by its name."""
    scores = {}
    for step in steps:
        if isinstance(step, TrainStep):
            validations = list(filter(None, map(_validation_metrics, Run(step.folder.path).metrics()))) or [{}]
            scores[step.name] = StepScore(RunDir(step.folder.path).config(), validations[0], validations[-1])
    return scores


def _validation_metrics(record: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in record.items() if name.startswith("val_")}


def compare_with_teachers(scores: dict[str, StepScore]) -> list[TeacherComparison]:
    """Returns a comparison for each domain on which one step of the chain was distilled from another."""
    comparisons = []
    for student_name, student in scores.items():
        for teacher_path, domain in _teachers_and_domains(student.config):
            for teacher_name, teacher in scores.items():
                if not is_inside(teacher_path, teacher.config.run.dir):
                    continue
                student_reward = student.reward(domain)
                teacher_reward = teacher.reward(domain)
                if student_reward is not None and teacher_reward is not None:
                    comparisons.append(
                        TeacherComparison(student_name, teacher_name, domain, student_reward, teacher_reward)
                    )
    return comparisons


def _teachers_and_domains(config: Config) -> list[tuple[str, str]]:
    """Returns the path of each teacher with each domain that it teaches."""
    distill = config.distill
    taught = dict.fromkeys(
        (distill.teacher_of(task.domain, effort), task.domain)
        for task in config.rl.tasks
        for effort in task.effort or (None,)
    )
    return [(distill.teachers[index].path, domain) for index, domain in taught if index is not None]
