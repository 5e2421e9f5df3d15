"""Decides which problem each prompt of a run is, and which problems are held out.

It is pure arithmetic, so every rank gets the same results. Those are part of the checkpoint format: any change here
changes the prompts of every run that resumes.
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

_WEIGHT_UNITS = 1 << 32  # The tasks' weights are scaled to integers with about this sum.


class PromptRef(NamedTuple):
    """Identifies one prompt, without its text."""

    serial: int  # Its number in the run, which seeds its answers. Negative if it is not for training.
    task: int  # An index into ``rl.tasks``.
    problem: int  # An index into that task's environment.
    effort: str | None  # The thinking effort, or None if the model does not think.


class TaskSplit:
    """Divides a task's `size` problems into a training set and a held-out set, of which `holdout` is the share.

    The problems are cut into spans of about 1 / `holdout`, and one of each span is held out. So a sorted file gives a
    fair sample, and a file that grows keeps the problems that were held out.
    """

    def __init__(self, size: int, holdout: float) -> None:
        self._size = size
        self._share = Fraction(holdout).limit_denominator(10**9)
        self.held_out = self._held_below(size)
        self.training = size - self.held_out

    def _held_below(self, problem: int) -> int:
        """Returns the number of whole spans before `problem`, which is also the index of its own span."""
        return problem * self._share.numerator // self._share.denominator

    def _span_start(self, span: int) -> int:
        return math.ceil(span / self._share)

    def for_validation(self, index: int) -> int:
        """Returns the held-out problem number `index`: a pseudo-random one of that span."""
        return self._span_start(index) + salted(0, index) % (self._span_start(index + 1) - self._span_start(index))

    def for_training(self, index: int) -> int:
        """Returns the training problem number `index`.

        It first finds the problem as if the last problem of each span were the held-out one. If that lands on the
        problem that is really held out, it returns the span's last problem instead.
        """
        # The key is the number of training problems up to and including p.
        problem = bisect.bisect_right(range(self._size), index, key=lambda p: p + 1 - self._held_below(p + 1))
        span = self._held_below(problem)
        is_held_out = span < self.held_out and problem == self.for_validation(span)
        return self._span_start(span + 1) - 1 if is_held_out else problem


def _identity(task: RLTask, size: int) -> str:
    """Returns a hash of a task's problems that survives a move of its file, and a new weight, effort or budget."""
    parts = [task.environment, posixpath.basename(task.path or ""), task.options, task.domain, size]
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True).encode())


class PromptSampler:
    """Gives a run's prompts in order.

    Tasks take turns by weight, and each goes through its problems in a new order in every epoch. `sizes` has each
    task's number of problems.
    """

    def __init__(self, config: Config, sizes: Sequence[int]) -> None:
        self._tasks = config.rl.tasks
        self._seed = config.run.seed
        self._splits = [TaskSplit(size, config.data.holdout) for size in sizes]
        self.identities = [_identity(task, size) for task, size in zip(self._tasks, sizes, strict=True)]
        self._trained = [index for index, task in enumerate(self._tasks) if task.weight]
        weights = [self._tasks[index].weight for index in self._trained]
        self._mixture = Mixture([max(1, round(weight / sum(weights) * _WEIGHT_UNITS)) for weight in weights])
        self._serial = 0
        self._drawn: dict[str, int] = {}  # The prompts so far, by task identity.

    def state(self) -> dict[str, Any]:
        return {"serial": self._serial, "drawn": dict(self._drawn)}

    def restore(self, state: dict[str, Any] | None) -> None:
        """Continues from a `state`, or with None from the beginning."""
        self._serial = state["serial"] if state else 0
        self._drawn = dict(state["drawn"]) if state else {}

    def next(self) -> PromptRef:
        """Returns the next prompt for training."""
        serial = self._serial
        self._serial += 1
        task = self._trained[self._mixture.deal(serial)[0]]
        identity = self.identities[task]
        split = self._splits[task]
        drawn = self._drawn.get(identity, 0)
        epoch, index = divmod(drawn, split.training)
        self._drawn[identity] = drawn + 1
        shuffled = permuted(index, split.training, salted(self._seed ^ int(identity, 16), epoch))
        return self.prompt_for(serial, task, split.for_training(shuffled))

    def prompt_for(self, serial: int, task: int, problem: int) -> PromptRef:
        """Returns the prompt for a problem, with one of its task's efforts chosen by `serial`."""
        efforts = self._tasks[task].effort
        return PromptRef(serial, task, problem, efforts[salted(self._seed, serial) % len(efforts)] if efforts else None)

    def could_draw(self, prompt_ref: PromptRef) -> bool:
        """Returns whether the current tasks could give this prompt. If not, it may have no teacher any more."""
        return prompt_ref.task in self._trained and prompt_ref.effort in (self._tasks[prompt_ref.task].effort or [None])

    def remap(self, prompt_ref: PromptRef, identity: str) -> PromptRef | None:
        """Maps a prompt from before a resume to a task that is still trained and has that `identity`, or to None.

        Several tasks may have the same problems. The prompt stays with its own task if it can.
        """
        tasks = [task for task in self._trained if self.identities[task] == identity]
        if not tasks:
            return None
        task = prompt_ref.task if prompt_ref.task in tasks else tasks[0]
        return self.prompt_for(prompt_ref.serial, task, prompt_ref.problem)

    def validation(self, count: int) -> list[PromptRef]:
        """Returns about `count` held-out prompts, equally many of each task that has some.

        If a task holds out fewer than that, its problems repeat.
        """
        tasks = [task for task, split in enumerate(self._splits) if split.held_out]
        prompt_refs: list[PromptRef] = []
        for task in tasks:
            split = self._splits[task]
            each = max(1, count // len(tasks))
            for index in range(each):
                prompt_refs.append(
                    self.prompt_for(-1 - len(prompt_refs), task, split.for_validation(index * split.held_out // each))
                )
        return prompt_refs
