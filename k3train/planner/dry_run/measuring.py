"""Builds a `TrainModule` and runs its step under a `MeasuringMode`."""

from __future__ import annotations

import gc
import pkgutil
from typing import Any

import torch

from k3train.config import Config
from k3train.orchestrator.lm_module import LMTrainModule
from k3train.parallel.mesh import Mesh
from k3train.planner.dry_run.measuring_mode import MeasuringMode
from k3train.planner.dry_run.options import TRAINER


def build_measured_module(config: Config, mesh: Mesh, meter: MeasuringMode, kind: str = TRAINER) -> LMTrainModule:
    """Builds the module of the class named `kind`, and tells `meter` which memory is weights and optimizer state."""
    module = pkgutil.resolve_name(kind)(config, mesh)
    gc.collect()
    # Whatever is alive after the build and is not a weight counts as optimizer state.
    for block in (*meter.device.live.values(), *meter.host.live.values()):
        block.use = "optimizer"
    meter.claim("weights", (shard.data for shard in (module.model.weights | module.model.biases).values()))
    return module


def run_measured_step(module: LMTrainModule, meter: MeasuringMode) -> None:
    """Runs and measures one step. The garbage collector is off, since a job's memory must not depend on its timing."""
    gc.collect()
    gc.disable()
    try:
        meter.restart()
        module.train_step()
    finally:
        gc.enable()
    meter.claim("gradients", module.model.gradients().values())


def measure_step(config: Config, device: torch.device | None = None, kind: str = TRAINER) -> dict[str, Any]:
    """Measures a rank of a real job, to compare it with a rehearsal.

    It takes the second step, when all lasting memory has been allocated.
    """
    mesh = Mesh(config.parallel, device or torch.device("cpu"))
    with MeasuringMode(mesh.device) as meter:
        module = build_measured_module(config, mesh, meter, kind)
        module.start()
        for _ in range(2):
            run_measured_step(module, meter)
        module.close()
    return {"rank": mesh.world.rank, "stage": mesh.pp.rank} | meter.reading()
