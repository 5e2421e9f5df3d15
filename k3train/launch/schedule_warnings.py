"""Warns of a decay or a batch ramp that will not go as its settings suggest."""

from __future__ import annotations

from typing import Any

from k3train.config import Config
from k3train.config.batch_ramp import ramp_sizes
from k3train.optim.lr_resume import ResumableSchedule, resumed_schedule
from k3train.optim.lr_schedule import schedule_at


def schedule_warnings(config: Config, state: dict[str, Any] | None) -> list[str]:
    """Returns the warnings for a run that starts anew, or from the checkpoint with this `state`."""
    return _decay_warnings(config) + (_anneal_warnings(config, state) if state else []) + _ramp_warnings(config)


def _decay_warnings(config: Config) -> list[str]:
    optim = config.optim
    last_step = config.train.steps
    schedule = schedule_at(config, last_step)
    decay = schedule.decay
    if optim.schedule != "wsd" or (optim.decay_start_step is None and optim.decay_steps is None):
        return []
    if decay[-1] > last_step:
        return [f"the run ends at step {last_step}, before its decay does, which takes steps {decay[0]} to {decay[-1]}"]
    if optim.decay_steps and len(decay) < optim.decay_steps:
        return [f"the decay is cut from {optim.decay_steps} steps to the {len(decay)} that follow the warm-up"]
    if decay[-1] < last_step and (not schedule.floor or config.was_typed("optim.rewarm_steps")):
        return [
            f"the learning rate stays at its floor of {schedule.floor:.3g} from step {decay[-1]} to {last_step}. "
            "optim.decay_start_step=null moves the decay to the run's end"
        ]
    return []


def _anneal_warnings(config: Config, state: dict[str, Any]) -> list[str]:
    """Warns of a decay that is newly set, and has no rate to lower."""
    step = state["step"]
    earlier = ResumableSchedule.of_checkpoint(state)
    resumed = resumed_schedule(earlier, state["config"]["optim"].get("rewarm_steps"), config, step)
    schedule = resumed.schedule
    is_new = schedule != earlier.schedule and config.optim.decay_start_step is not None and step + 1 in schedule.decay
    rate = resumed.rate(max(step, resumed.top_step))
    if is_new and 0 < rate <= schedule.floor:
        return [
            f"the decay has no effect: the learning rate is {rate:.3g}, and its floor is {schedule.floor:.3g}. "
            "Add optim.min_lr_ratio=0"
        ]
    return []


def _ramp_warnings(config: Config) -> list[str]:
    train = config.train
    sizes = ramp_sizes(config)
    if train.batch_ramp_start and not sizes and config.was_typed("train.batch_ramp_start"):
        return [f"train.batch_ramp_start has no effect unless it is below the global batch of {sizes.stop} sequences"]
    if sizes and (train.batch_ramp_steps or 0) >= train.steps:
        return [
            f"the batch ramp takes {train.batch_ramp_steps} steps and the run {train.steps}, so the batch never "
            f"reaches {sizes.stop} sequences"
        ]
    return []
