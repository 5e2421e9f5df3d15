"""A trainer's step under the meter."""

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


def metered_trainer(config: Config, mesh: Mesh, meter: MeasuringMode, kind: str = TRAINER) -> LMTrainModule:
    trainer = pkgutil.resolve_name(kind)(config, mesh)
    gc.collect()
    for block in (*meter.device.live.values(), *meter.host.live.values()):
        block.use = "optimizer"
    meter.claim("weights", (piece.data for piece in (trainer.model.weights | trainer.model.biases).values()))
    return trainer


def metered_step(trainer: LMTrainModule, meter: MeasuringMode) -> None:
    """Without the garbage collector, on whose timing a job's memory must not depend."""
    gc.collect()
    gc.disable()
    try:
        meter.restart()
        trainer.train_step()
    finally:
        gc.enable()
    meter.claim("gradients", trainer.model.gradients().values())


def measure_step(config: Config, device: torch.device | None = None, kind: str = TRAINER) -> dict[str, Any]:
    """On every rank of a real job: the meter's reading of its second step, when all that lasts has been made."""
    mesh = Mesh(config.parallel, device or torch.device("cpu"))
    with MeasuringMode(mesh.device) as meter:
        trainer = metered_trainer(config, mesh, meter, kind)
        trainer.start()
        for _ in range(2):
            metered_step(trainer, meter)
        trainer.close()
    return {"rank": mesh.world.rank, "stage": mesh.pp.rank} | meter.reading()
