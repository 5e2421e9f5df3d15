"""Keeps the learning rate continuous when a resume changes the schedule, for example by adding steps.

Following the new schedule as configured could make the rate jump. Instead the run goes on from the rate that it had, by
a *detour* (`Rewarmup`) that its checkpoints record.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from k3train.config import Config
from k3train.config.loader import from_dict
from k3train.optim.lr_schedule import DECAY_KEYS, LRSchedule, schedule_at


@dataclass(frozen=True)
class Rewarmup:
    """A detour from the schedule: a linear warm-up, and then the rest of the schedule's decay, rescaled to fit.

    The warm-up goes from `rate` at `step` to `top_rate` at `top_step`. If there is no warm-up, the two points are the
    same. Checkpoints store these fields.
    """

    step: int
    rate: float
    top_step: int
    top_rate: float


@dataclass(frozen=True)
class ResumableSchedule:
    """The rates that a run really uses: its configured schedule, and the detour from it if a resume made one."""

    schedule: LRSchedule
    detour: Rewarmup | None = None

    @classmethod
    def at(cls, config: Config, step: int, detour: Rewarmup | None) -> ResumableSchedule:
        """Returns the schedule in effect at `step`. A detour ends with the schedule in which it began."""
        schedule = schedule_at(config, step)
        return cls(schedule, detour if detour and detour.step > schedule.start else None)

    @classmethod
    def of_checkpoint(cls, state: dict[str, Any]) -> ResumableSchedule:
        """Returns the schedule that was in effect when a checkpoint's `state` was saved."""
        detour = state.get("lr_detour")
        return cls.at(from_dict(state["config"]), state["step"], Rewarmup(**detour) if detour else None)

    @property
    def top_step(self) -> int:
        """The step after which the rate no longer rises."""
        return self.detour.top_step if self.detour else self.schedule.peak_step

    def rate(self, step: int) -> float:
        schedule = self.schedule
        detour = self.detour
        if detour is None:
            return schedule.rate(step)
        if step < detour.top_step:
            progress = (step - detour.step) / (detour.top_step - detour.step)
            return min(detour.rate + progress * (detour.top_rate - detour.rate), schedule.warmed_rate(step))
        # The detour's warm-up is over. If it has met the configured schedule, the run follows that from here.
        top = detour.top_rate
        planned = schedule.warmed_rate(detour.top_step)
        if math.isclose(top, planned) or (top > planned and detour.top_step > detour.step):
            return schedule.warmed_rate(step)
        decay_left = schedule.decay_left(detour.top_step)
        if top <= schedule.floor or not decay_left:
            return top
        # Otherwise the rate falls from `top` to the floor, in the shape of the schedule's remaining decay.
        return min(top, schedule.floor + (top - schedule.floor) * schedule.decay_left(step) / decay_left)


def resumed_schedule(
    earlier: ResumableSchedule, earlier_rewarm_steps: int | None, config: Config, step: int
) -> ResumableSchedule:
    """Returns the schedule for the steps after `step`, for a run that got there on `earlier` and resumes with `config`.

    ``optim.rewarm_steps`` acts once: when it differs from `earlier_rewarm_steps`, or comes with a changed schedule.
    """
    schedule = schedule_at(config, step + 1)
    rewarm_steps = config.optim.rewarm_steps
    # A schedule that begins here, such as that of a draft's tuning, has no earlier rate to continue.
    if schedule.start == step:
        return ResumableSchedule(schedule)
    if schedule == earlier.schedule and rewarm_steps in (None, earlier_rewarm_steps):
        return earlier
    rate = _rate_under_new_peak(earlier, schedule, step)
    if rewarm_steps is not None:
        low = min(rate, earlier.rate(step))
        top = schedule.warmed_rate(step + rewarm_steps)
        if top > low:
            return ResumableSchedule(schedule, Rewarmup(step, low if rewarm_steps else top, step + rewarm_steps, top))
    is_warming = step < earlier.top_step and not schedule.is_annealing_after(step)
    if math.isclose(rate, schedule.rate(step)) and (is_warming or step >= schedule.peak_step):
        return ResumableSchedule(schedule)
    if is_warming and rate < schedule.warmed_rate(step):
        return ResumableSchedule(schedule, _rest_of_warmup(earlier, schedule, step, rate))
    # A detour without a warm-up: the run decays from the rate that it has.
    return ResumableSchedule(schedule, Rewarmup(step, rate, step, rate))


def _rate_under_new_peak(earlier: ResumableSchedule, schedule: LRSchedule, step: int) -> float:
    """Returns the rate to go on from at `step`: the earlier rate, adjusted for any change of ``optim.lr``."""
    old = earlier.schedule.settings
    new = schedule.settings
    rate = earlier.rate(step)
    if new.lr == old.lr:
        return rate
    if not rate:
        return schedule.rate(step)
    has_same_decay = old.model_dump(include=DECAY_KEYS) == new.model_dump(include=DECAY_KEYS)
    if has_same_decay or step < earlier.top_step:
        return rate * new.lr / old.lr
    # A new peak with a new decay is a schedule of its own, as in the long-context recipes.
    planned = schedule.warmed_rate(step)
    return planned if new.lr > old.lr else min(planned, rate)


def _rest_of_warmup(earlier: ResumableSchedule, schedule: LRSchedule, step: int, rate: float) -> Rewarmup:
    """Returns the detour that continues a warm-up under way, no faster than before."""
    detour = Rewarmup(step, rate, max(earlier.top_step, schedule.peak_step), schedule.settings.lr)
    if earlier.detour:
        return replace(detour, top_rate=earlier.detour.top_rate * schedule.settings.lr / earlier.schedule.settings.lr)
    return detour
