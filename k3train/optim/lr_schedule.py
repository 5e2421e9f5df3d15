"""The learning rate that the config gives each step, by Megatron's scheduler. Only computing a rate imports torch."""

from __future__ import annotations

from dataclasses import dataclass
from types import SimpleNamespace

from k3train.config.optim import OptimConfig
from k3train.config.schema import Config

_DEFAULT_WARMUP_FRACTION = 0.01
_STYLES = {"cosine": "cosine", "wsd": "WSD", "constant": "constant"}
DECAY_KEYS = {"schedule", "decay_fraction", "min_lr_ratio"}


def _warmup_steps(settings: OptimConfig, steps: int) -> int:
    return round(_DEFAULT_WARMUP_FRACTION * steps) if settings.warmup_steps is None else settings.warmup_steps


def learning_rate(settings: OptimConfig, steps: int, step: int) -> float:
    """Returns the rate of `step`, from 1 to `steps`. It peaks at the warm-up's end and is lowest at the last step."""
    from k3train.parallel.megatron import OptimizerParamScheduler

    warmup = _warmup_steps(settings, steps)
    end = max(steps, warmup + 1)
    scheduler = OptimizerParamScheduler(
        SimpleNamespace(param_groups=[]),
        init_lr=0.0,
        max_lr=settings.lr,
        min_lr=settings.lr * settings.min_lr_ratio,
        lr_warmup_steps=warmup,
        lr_decay_steps=end,
        lr_decay_style=_STYLES[settings.schedule],
        start_wd=0.0,
        end_wd=0.0,
        wd_incr_steps=1,
        wd_incr_style="constant",
        wsd_decay_steps=min(max(1, round(settings.decay_fraction * steps)), end - warmup),
        lr_wsd_decay_style="linear",
    )
    scheduler.num_steps = step
    return scheduler.get_lr({})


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
