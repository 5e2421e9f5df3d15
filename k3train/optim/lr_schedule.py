"""The learning rate that the config gives each step. The values are those of Megatron's scheduler, bit for bit."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from k3train.config.optim import OptimConfig
from k3train.config.schema import Config

_DEFAULT_WARMUP_FRACTION = 0.01
DECAY_KEYS = {"schedule", "decay_fraction", "min_lr_ratio"}
# The rate's height above the floor, from 1 to 0, as the decay's progress goes from 0 to 1.
_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: 0.5 * (math.cos(math.pi * progress) + 1.0),
}


def _warmup_steps(settings: OptimConfig, steps: int) -> int:
    return round(_DEFAULT_WARMUP_FRACTION * steps) if settings.warmup_steps is None else settings.warmup_steps


def _decay(settings: OptimConfig, steps: int) -> tuple[int, int]:
    """Returns the last step before the decay, and the step at which it reaches the floor."""
    warmup = _warmup_steps(settings, steps)
    end = max(steps, warmup + 1)
    if settings.schedule != "wsd":
        return warmup, end
    return max(end - max(1, round(settings.decay_fraction * steps)), warmup), end


def learning_rate(settings: OptimConfig, steps: int, step: int) -> float:
    """Returns the rate of `step`, from 1 to `steps`. It peaks at the warm-up's end and is lowest at the last step."""
    warmup = _warmup_steps(settings, steps)
    if warmup and step <= warmup:
        return settings.lr * step / warmup
    if settings.schedule == "constant":
        return settings.lr
    floor = settings.lr * settings.min_lr_ratio
    start, end = _decay(settings, steps)
    if step > end:
        return floor
    shape = _SHAPES["cosine" if settings.schedule == "cosine" else "linear"]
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
    both = LRSchedule(settings, 0, before), LRSchedule(settings, before, config.train.steps - before)
    return [schedule for schedule in both if schedule.steps > 0]


def schedule_at(config: Config, step: int) -> LRSchedule:
    """Returns the schedule that `step` belongs to."""
    return [schedule for schedule in schedules_of(config) if schedule.start < max(step, 1)][-1]
