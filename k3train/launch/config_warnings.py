"""Warns, before a run starts or queues, of settings that are valid but probably not what the user means."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from k3train.checkpoint.store.remote import RemoteTier
from k3train.checkpoint.store.tiers import newest_run_state, newest_state
from k3train.config import Config
from k3train.config.lora_checks import lora_warnings
from k3train.data.repeats import repeat_warnings
from k3train.data.state import DataState
from k3train.errors import K3Error
from k3train.launch.schedule_warnings import schedule_warnings
from k3train.launch.validate import idle_settings
from k3train.launch.validation_cost import validation_cost_warnings
from k3train.optim.lr_resume import ResumableSchedule
from k3train.optim.lr_schedule import schedule_at, schedules_of
from k3train.orchestrator.pretrained_source import inherited_data_state, merge_warnings
from k3train.rundir import RunDir
from k3train.storage import locate
from k3train.storage.timeouts import within

_ANSWER_SECONDS = 10


def config_warnings_for(config: Config, *, adopts: bool = False) -> list[str]:
    """Returns the warnings for a start. `adopts` says that the run takes over its remote folder, and resumes from that.

    Whatever cannot be read is left to `check_run`, which refuses it.
    """
    found = idle_settings(config) + lora_warnings(config)
    with suppress(K3Error, OSError):
        state = _newest_state(config, adopts)
        step = state["step"] if state else 0
        if step >= config.train.steps:
            return found
        found += _warmup_warnings(config, step)
        found += schedule_warnings(config, state)
        found += _lr_warnings_at_resume(config, state) if state else merge_warnings(config)
        if not config.rl.tasks:
            past = DataState.from_json(state.get("data", []), state.get("gaps", ())) if state else None
            found += repeat_warnings(config, past or inherited_data_state(config), step)
            found += validation_cost_warnings(config)
    return found


def _newest_state(config: Config, adopts: bool) -> dict[str, Any] | None:
    """Returns the state of the checkpoint that the run would resume from."""
    url = config.checkpoint.remote
    if adopts and url:
        return within(_ANSWER_SECONDS, url, lambda: newest_state(RemoteTier.published(locate(url)).committed()))
    run = RunDir(config.run.dir)
    return newest_run_state(run)


def _warmup_warnings(config: Config, step: int) -> list[str]:
    """Warns of each schedule still ahead of `step` that ends before its warm-up does."""
    found = []
    for schedule in schedules_of(config):
        warmup = schedule.peak_step - schedule.start
        if warmup >= schedule.steps and step < schedule.last_step:
            found.append(
                f"optim.warmup_steps={warmup} is no shorter than the {schedule.steps} steps of its schedule, which "
                f"so ends in its warm-up, at {schedule.steps / warmup:.3g} of optim.lr. Shorten the warm-up"
            )
    return found


def _lr_warnings_at_resume(config: Config, state: dict[str, Any]) -> list[str]:
    """Warns if a schedule that has changed since the checkpoint will not give the learning rate that it seems to."""
    step = state["step"]
    earlier = ResumableSchedule.of_checkpoint(state)
    old = earlier.schedule
    new = schedule_at(config, step + 1)
    rewarm_steps = config.optim.rewarm_steps
    # There is nothing to warn of if a new schedule begins here anyway, or if nothing has changed.
    if new.start == step or (new == old and rewarm_steps == state["config"]["optim"].get("rewarm_steps")):
        return []
    if rewarm_steps is not None:
        left = new.last_step - step
        too_long = f"optim.rewarm_steps={rewarm_steps} is no shorter than the {left} steps that are left. Shorten it"
        return [too_long] if rewarm_steps >= left else []
    # `peak_step` ends a schedule's configured warm-up. `top_step` is where the rate really stops rising, which an
    # earlier resume may have moved.
    is_shortened = new.peak_step < min(old.peak_step, earlier.top_step)
    if step < earlier.top_step and is_shortened and not new.is_annealing_after(step):
        return [
            f"the warm-up that is under way keeps its pace, and ends at step {earlier.top_step}. To end "
            "it in N steps, add optim.rewarm_steps=N"
        ]
    has_decayed = old.peak_step < old.last_step <= step and old.settings.schedule != "constant"
    if has_decayed and old.floor == 0 and new.settings.lr == old.settings.lr > 0:
        return ["the learning rate has decayed to 0 and stays there, so nothing is learnt. Add optim.rewarm_steps=N"]
    return []
