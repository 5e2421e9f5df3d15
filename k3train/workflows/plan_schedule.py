"""The part of ``k3 plan`` that no layout changes: the learning rate, the mixture and the data over the whole run."""

from __future__ import annotations

from itertools import islice
from typing import Any

from k3train.checkpoint.store.tiers import newest_run_state
from k3train.config import Config
from k3train.data.usage import DataUsage
from k3train.monitoring.budget.sources import usage_of_run
from k3train.optim.lr_resume import ResumableSchedule, resumed_schedule
from k3train.optim.lr_schedule import schedules_of
from k3train.rundir import RunDir
from k3train.rundir.rollbacks import RollbackHistory

Values = dict[str, Any]
_RATE_POINTS = 240


def whole_run(config: Config, run: RunDir | None, from_step: int) -> Values:
    """Returns the plan's ``steps``, ``tokens``, ``sources`` and ``schedule``.

    The counts are of the steps after `from_step`. A `run` has the steps up to its newest checkpoint behind it.
    """
    phases: list[Values] = []
    sources = []
    if not config.rl.tasks:
        usage = usage_of_run(run, config, remote=True) if run else DataUsage(config, None, remote=True)
        phases = usage.phases()
        sources = [_counted_after(source) for source in usage.sources(from_step)]
    tokens = sum(
        max(phase["last_step"] - max(phase["first_step"] - 1, from_step), 0) * phase["global_batch"] * phase["seq_len"]
        for phase in phases
    )
    return {
        "from_step": from_step,
        "steps": config.train.steps,
        "tokens": None if config.rl.tasks else tokens,
        "price": config.budget.price,
        "next_stage": config.run.next_stage,
        "sources": sources,
        "schedule": {"lr": _rates(config, run), "phases": phases},
    }


def _counted_after(source: Values) -> Values:
    """Turns a source's tokens and epochs so far into those that are still to come."""
    counted = {key: value for key, value in source.items() if key != "skipped_tokens"}
    for key in ("tokens", "epochs"):
        so_far = source[key]
        at_end = source[f"{key}_at_end"]
        counted[key] = None if so_far is None or at_end is None else at_end - so_far
    return counted


def _rates(config: Config, run: RunDir | None) -> list[Values]:
    """Returns the rates that a `run` has recorded up to its checkpoint, and those that it is going to have."""
    saved = newest_run_state(run) if run else None
    planned = _planned_rates(config, saved)
    if run and saved and (recorded := _recorded_rates(run, saved["step"])):
        planned = recorded | {step: rate for step, rate in planned.items() if step >= saved["step"]}
    return [{"step": step, "lr": rate} for step, rate in sorted(planned.items())]


def _recorded_rates(run: RunDir, last_step: int) -> dict[int, float]:
    """Returns the rate by step, from the records at evenly spaced bytes of the metrics log."""
    history = RollbackHistory.of(run)
    size = run.metrics.size()
    offsets = {size * index // _RATE_POINTS for index in range(_RATE_POINTS)}
    records = (record for offset in sorted(offsets) for record, _ in islice(run.metrics.read(offset), 1))
    kept = (record for record in records if record["step"] <= last_step and history.contains(record))
    return {record["step"]: record["lr"] for record in kept if record.get("lr") is not None}


def _planned_rates(config: Config, saved: Values | None) -> dict[int, float]:
    """Returns the rate at evenly spaced steps, and at its corners. `saved` is the state of the run's checkpoint."""
    first = 1
    last = config.train.steps
    schedules = [ResumableSchedule(schedule) for schedule in schedules_of(config)]
    corners = {step for each in schedules for step in (each.schedule.start, each.schedule.start + 1, each.top_step)}
    corners |= {step for each in schedules for step in (each.schedule.decay.start - 1, each.schedule.decay.stop - 1)}
    by_first_step = {each.schedule.start + 1: each for each in schedules}
    if saved:
        earlier = ResumableSchedule.of_checkpoint(saved)
        resumed = resumed_schedule(earlier, saved["config"]["optim"].get("rewarm_steps"), config, saved["step"])
        later = {step: each for step, each in by_first_step.items() if step > saved["step"] + 1}
        by_first_step = {1: earlier, saved["step"] + 1: resumed} | later
        # A checkpoint does not say what the rate was before its detour began.
        first = earlier.detour.step if earlier.detour else earlier.schedule.start + 1
        corners |= {earlier.top_step, saved["step"], saved["step"] + 1, resumed.top_step}

    def rate(step: int) -> float:
        return by_first_step[max(start for start in by_first_step if start <= step)].rate(step)

    spaced = {first + round((last - first) * index / _RATE_POINTS) for index in range(_RATE_POINTS + 1)}
    return {step: rate(step) for step in spaced | corners if first <= step <= max(last, first)}
