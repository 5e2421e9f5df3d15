"""Which problem each prompt of a run is, and which are held out. It is arithmetic, and the same on every rank.

The results are part of the checkpoint format. Any change here changes the prompts of every run that resumes.
"""

from __future__ import annotations

import bisect
import json
import math
import posixpath
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import xxhash

from k3train.config import Config
from k3train.config.posttrain import RLTask
from k3train.data.sampler import Mixture, permuted, salted

_WEIGHT_UNITS = 1 << 32


class PromptRef(NamedTuple):
    """A prompt. Its `serial` seeds its answers, and is below 0 if it is not for training."""

    serial: int
    task: int
    problem: int
    effort: str | None


class Split:
    """One problem of each stretch is held out. So a sorted file gives a fair sample, and a longer one keeps them."""

    def __init__(self, size: int, holdout: float) -> None:
        self._size = size
        self._share = Fraction(holdout).limit_denominator(10**9)
        self.held_out = self._held_below(size)
        self.training = size - self.held_out

    def _held_below(self, problem: int) -> int:
        return problem * self._share.numerator // self._share.denominator

    def _start(self, stretch: int) -> int:
        return math.ceil(stretch / self._share)

    def for_validation(self, index: int) -> int:
        return self._start(index) + salted(0, index) % (self._start(index + 1) - self._start(index))

    def for_training(self, index: int) -> int:
        """As if the last of each stretch were held out, which then stands in for the one that is."""
        problem = bisect.bisect_right(range(self._size), index, key=lambda p: p + 1 - self._held_below(p + 1))
        stretch = self._held_below(problem)
        taken = stretch < self.held_out and problem == self.for_validation(stretch)
        return self._start(stretch + 1) - 1 if taken else problem


def _identity(task: RLTask, size: int) -> str:
    """It outlasts a move to another folder, and a change of weight, effort or budget."""
    parts = [task.environment, posixpath.basename(task.path or ""), task.options, task.domain, size]
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True).encode())


class PromptSampler:
    """Tasks take turns by weight, and each goes through its problems in a new order in every epoch."""

    def __init__(self, config: Config, sizes: Sequence[int]) -> None:
        self._tasks = config.rl.tasks
        self._seed = config.run.seed
        self._splits = [Split(size, config.data.holdout) for size in sizes]
        self.identities = [_identity(task, size) for task, size in zip(self._tasks, sizes, strict=True)]
        self._trained = [index for index, task in enumerate(self._tasks) if task.weight]
        weights = [self._tasks[index].weight for index in self._trained]
        self._blend = Mixture([max(1, round(weight / sum(weights) * _WEIGHT_UNITS)) for weight in weights])
        self._serial = 0
        self._drawn = dict[str, int]()

    def state(self) -> dict[str, Any]:
        return {"serial": self._serial, "drawn": dict(self._drawn)}

    def restore(self, state: dict[str, Any] | None) -> None:
        self._serial, self._drawn = (state["serial"], dict(state["drawn"])) if state else (0, {})

    def next(self) -> PromptRef:
        serial = self._serial
        self._serial = self._serial + 1
        task = self._trained[self._blend.deal(serial)[0]]
        identity = self.identities[task]
        split = self._splits[task]
        epoch, index = divmod(drawn := self._drawn.get(identity, 0), split.training)
        self._drawn[identity] = drawn + 1
        shuffled = permuted(index, split.training, salted(self._seed ^ int(identity, 16), epoch))
        return self.draw(serial, task, split.for_training(shuffled))

    def draw(self, serial: int, task: int, problem: int) -> PromptRef:
        efforts = self._tasks[task].effort
        return PromptRef(serial, task, problem, efforts[salted(self._seed, serial) % len(efforts)] if efforts else None)

    def could_draw(self, draw: PromptRef) -> bool:
        """If not, it may have no teacher any more."""
        return draw.task in self._trained and draw.effort in (self._tasks[draw.task].effort or [None])

    def anew(self, draw: PromptRef, identity: str) -> PromptRef | None:
        """A prompt from before a resume, if its problems are still trained on. Several tasks may have those."""
        tasks = [task for task in self._trained if self.identities[task] == identity]
        return self.draw(draw.serial, draw.task if draw.task in tasks else tasks[0], draw.problem) if tasks else None

    def validation(self, count: int) -> list[PromptRef]:
        """About `count` prompts, as many of each task that holds some out. A few problems come several times."""
        tasks = [task for task, split in enumerate(self._splits) if split.held_out]
        draws = list[PromptRef]()
        for task in tasks:
            split = self._splits[task]
            each = max(1, count // len(tasks))
            for index in range(each):
                draws.append(self.draw(-1 - len(draws), task, split.for_validation(index * split.held_out // each)))
        return draws
