"""What a chain's stages have reached on held-out data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from k3train.api import Run
from k3train.checkpoint.store.pretrained import lies_in
from k3train.config import Config
from k3train.config.chain import ChainStep, TrainStep
from k3train.rundir import RunDir


@dataclass(frozen=True)
class StepScore:
    """`first` and `last` are the figures of its first and its last validation."""

    config: Config
    first: dict[str, float]
    last: dict[str, float]

    def reward(self, domain: str) -> float | None:
        """A run with one domain does not name it."""
        alone = {task.domain for task in self.config.rl.tasks} == {domain}
        return self.last.get("val_reward" if alone else f"val_reward/{domain}")

    def figures(self) -> list[str]:
        """The names of those that tell most."""
        for start in ("val_reward/", "val_reward", "val_accepted_length", "val_loss"):
            if names := [name for name in self.last if name.startswith(start)]:
                return names
        return []


@dataclass(frozen=True)
class TeacherComparison:
    """A student's and a teacher's held-out reward on a domain that it teaches."""

    student: str
    teacher: str
    domain: str
    ours: float
    theirs: float


def results(stages: Sequence[ChainStep]) -> dict[str, StepScore]:
    found = {}
    for stage in stages:
        if isinstance(stage, TrainStep):
            lines = [line for line in Run(stage.folder.path).metrics() if any(key.startswith("val_") for key in line)]
            first, last = (
                {k: v for k, v in line.items() if k.startswith("val_")} for line in (lines[:1] + lines[-1:] or [{}, {}])
            )
            found[stage.name] = StepScore(RunDir(stage.folder.path).config(), first, last)
    return found


def matches(found: dict[str, StepScore]) -> list[TeacherComparison]:
    pairs = []
    for name, student in found.items():
        distill = student.config.distill
        tasks = student.config.rl.tasks
        taught = ((distill.teacher_of(t.domain, effort), t.domain) for t in tasks for effort in t.effort or (None,))
        for index, domain in dict.fromkeys(taught):
            for other, teacher in found.items():
                if index is not None and lies_in(distill.teachers[index].path, teacher.config.run.dir):
                    ours = student.reward(domain)
                    theirs = teacher.reward(domain)
                    pairs += (
                        [] if ours is None or theirs is None else [TeacherComparison(name, other, domain, ours, theirs)]
                    )
    return pairs
