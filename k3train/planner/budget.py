"""Estimates a whole run's days, GPU-hours and cost in one layout."""

from __future__ import annotations

from collections.abc import Callable

from k3train.config import Config
from k3train.config.parallel_checks import world_size
from k3train.config.phases import PhaseSettings, phases_of, steps_by_segment
from k3train.monitoring.budget.gpus import HOUR_SECONDS
from k3train.planner.costs.step import StepSeconds
from k3train.planner.hardware import Hardware


def run_seconds(config: Config, from_step: int, step_of: Callable[[PhaseSettings], StepSeconds]) -> float:
    """Returns the time of the steps after `from_step`. `step_of` estimates a step of one training phase.

    In a batch ramp the passes take time in proportion to the batch, and the bubble and the update stay as they are.
    """
    phases = phases_of(config)
    total = 0.0
    for segment, steps in steps_by_segment(config, from_step):
        phase = phases[segment.index]
        spent = step_of(phase)
        fixed = spent.bubble + spent.update
        total += steps * (fixed + (sum(spent) - fixed) * segment.global_batch / phase.global_batch)
    return total


def layout_budget(
    config: Config, hardware: Hardware, seconds: float, goodput: float, engine_gpus: int
) -> dict[str, object]:
    """Returns the days, GPU-hours and cost of `seconds` of steps, and the same with the time that `goodput` loses."""
    spare_gpus = config.slurm.spare_nodes * hardware.gpus_per_node

    def figures(wall_seconds: float) -> dict[str, float | None]:
        hours = wall_seconds / HOUR_SECONDS
        gpu_hours = hours * (world_size(config) + engine_gpus + spare_gpus)
        return {"days": hours / 24, "gpu_hours": gpu_hours, "cost": config.budget.cost(gpu_hours)}

    return {**figures(seconds), "spare_gpus": spare_gpus, "with_faults": figures(seconds / goodput)}
