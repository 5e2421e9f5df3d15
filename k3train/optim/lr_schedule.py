"""The learning rate that the config gives each step. The values are those of Megatron's scheduler, bit for bit."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from k3train.config.optim import OptimConfig
from k3train.config.schema import Config

_DEFAULT_WARMUP_FRACTION = 0.01
DECAY_KEYS = {"schedule", "decay_fraction", "decay_start_step", "decay_steps", "decay_shape", "min_lr_ratio"}
# The rate's height above the floor, from 1 to 0, as the decay's progress goes from 0 to 1.
_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: 0.5 * (math.cos(math.pi * progress) + 1.0),
    "1-sqrt": lambda progress: 1.0 - math.sqrt(progress),
    "exponential": lambda progress: 2.0 * math.pow(0.5, progress) - 1.0,
}


def _given_start(settings: OptimConfig) -> int | None:
    return settings.decay_start_step if settings.schedule == "wsd" else None


def _warmup_steps(settings: OptimConfig, steps: int) -> int:
    """Returns the length of the warm-up, which ends at the latest where the decay is set to start."""
    warmup = round(_DEFAULT_WARMUP_FRACTION * steps) if settings.warmup_steps is None else settings.warmup_steps
    start = _given_start(settings)
    return warmup if start is None else min(warmup, start)


def _decay(settings: OptimConfig, steps: int) -> tuple[int, int]:
    """Returns the last step before the decay, and the step at which it reaches the floor."""
    start = _given_start(settings)
    if start is not None:
        return start, start + (settings.decay_steps or max(steps - start, 1))
    warmup = _warmup_steps(settings, steps)
    end = max(steps, warmup + 1)
    if settings.schedule != "wsd":
        return warmup, end
    length = settings.decay_steps or max(1, round(settings.decay_fraction * steps))
    return max(end - length, warmup), end


def learning_rate(settings: OptimConfig, steps: int, step: int) -> float:
    """Returns the rate of `step`, from 1 to `steps`. It peaks at the warm-up's end, and is lowest at the decay's."""
    warmup = _warmup_steps(settings, steps)
    if warmup and step <= warmup:
        return settings.lr * step / warmup
    if settings.schedule == "constant":
        return settings.lr
    floor = settings.lr * settings.min_lr_ratio
    start, end = _decay(settings, steps)
    if step > end:
        return floor
    shape = _SHAPES["cosine" if settings.schedule == "cosine" else settings.decay_shape]
    return floor + shape(max(step - start, 0) / (end - start)) * (settings.lr - floor)


@dataclass(frozen=True)
class LRSchedule:
    """The configured rates of the `steps` steps after step `start`. `lr_resume.py` adjusts them after a resume."""

    settings: OptimConfig  # Settings that do not affect the rate have their defaults, so schedules can be compared.
    start: int
    steps: int

    @property
    def last_step(self) -> int:
        return self.start + self.steps

    @property
    def peak_step(self) -> int:
        """The last step of the warm-up."""
        return self.start + _warmup_steps(self.settings, self.steps)

    @property
    def decay(self) -> range:
        """The steps in which the rate falls. At the last of them it is at the floor."""
        if self.settings.schedule == "constant":
            return range(0)
        before, last = _decay(self.settings, self.steps)
        return range(self.start + before + 1, self.start + last + 1)

    def is_annealing_after(self, step: int) -> bool:
        """Returns whether the decay was set to start by `step`. That ends any warm-up."""
        return _given_start(self.settings) is not None and self.decay.start <= step + 1

    @property
    def floor(self) -> float:
        return self.settings.lr * self.settings.min_lr_ratio

    def rate(self, step: int) -> float:
        return learning_rate(self.settings, self.steps, step - self.start)

    def warmed_rate(self, step: int) -> float:
        """Returns the rate of `step`, but the peak rate for the steps of the warm-up."""
        return self.rate(max(step, self.peak_step))

    def decay_left(self, step: int) -> float:
        """Returns the fraction of the decay that is still to come: 1 until it begins, and 0 at the floor."""
        unit = self.settings.model_copy(update={"lr": 1.0, "min_lr_ratio": 0.0})
        return LRSchedule(unit, self.start, self.steps).warmed_rate(step)


def schedules_of(config: Config) -> list[LRSchedule]:
    """Returns the run's schedules: one, or two if it pre-trains a model and then tunes its draft."""
    settings = OptimConfig(**config.optim.model_dump(include={"lr", "warmup_steps", *DECAY_KEYS}))
    before = config.steps_before_draft
    # A decay's start is a step of the run, and belongs to the schedule in which it lies.
    start = settings.decay_start_step
    first = second = settings
    if before and start is not None:
        first = settings.model_copy(update={"decay_start_step": start if start < before else None})
        second = settings.model_copy(update={"decay_start_step": None if start < before else start - before})
    both = LRSchedule(first, 0, before), LRSchedule(second, before, config.train.steps - before)
    return [schedule for schedule in both if schedule.steps > 0]


def schedule_at(config: Config, step: int) -> LRSchedule:
    """Returns the schedule that `step` belongs to."""
    return [schedule for schedule in schedules_of(config) if schedule.start < max(step, 1)][-1]
