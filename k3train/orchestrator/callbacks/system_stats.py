"""Adds the memory, load and temperature of the hosts and GPUs to the metrics of some steps."""

from __future__ import annotations

import math
from collections.abc import Callable

import psutil
import torch

from k3train.orchestrator.callbacks.base import Callback, Metrics, TrainerView
from k3train.orchestrator.callbacks.model_stats import is_stats_step
from k3train.rundir.events import NvmlUnread

_GIB = 2**30


class SystemStatsCallback(Callback):
    """Adds to a step's metrics the highest value of each system statistic over all ranks."""

    def __init__(self) -> None:
        self._has_warned = False
        self._process = psutil.Process()
        self._process.cpu_percent()  # It measures the time since the previous call.

    def post_optim_step(self, trainer: TrainerView, metrics: Metrics) -> None:
        if not is_stats_step(trainer.step, trainer.config.train.steps):
            return
        device = trainer.device
        own = {
            "rank_memory_gib": self._process.memory_info().rss / _GIB,
            "host_memory_percent": psutil.virtual_memory().percent,
            "rank_cpu_percent": self._process.cpu_percent(),
        }
        if device.type == "cuda":
            own["gpu_memory_gib"] = torch.cuda.max_memory_allocated(device) / _GIB
            own["gpu_reserved_gib"] = torch.cuda.memory_reserved(device) / _GIB
            own["gpu_busy_percent"] = self._read_sensor(trainer, torch.cuda.utilization)
            own["gpu_celsius"] = self._read_sensor(trainer, torch.cuda.temperature)
        highest = trainer.mesh.world.all_max(torch.tensor(list(own.values()), device=device)).tolist()
        metrics.update(
            {name: round(value, 3) for name, value in zip(own, highest, strict=True) if math.isfinite(value)}
        )

    def _read_sensor(self, trainer: TrainerView, read: Callable[[torch.device], int]) -> float:
        """Returns a reading by NVML, or minus infinity if that fails. The first failure is reported."""
        try:
            return float(read(trainer.device))
        except Exception as error:  # NVML may be missing, and has errors of its own.
            if not self._has_warned:
                self._has_warned = True
                reason = f"{type(error).__name__}: {error}"
                if trainer.rank == 0:
                    trainer.reporter.record(NvmlUnread(reason=reason))
                else:  # An event from each of thousands of ranks would bury the event log.
                    trainer.reporter.log(f"warning: NVML cannot be read: {reason}")
            return -math.inf
