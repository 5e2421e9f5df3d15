"""Train Kimi K3 on a Slurm cluster and keep the run alive.

Names load on first use, so that commands for a login node never import torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from k3train.api import Run, submit, train
    from k3train.checkpoint.store.pretrained import load_config
    from k3train.model.generation.generate import generate
    from k3train.model.generation.generator import Generator
    from k3train.model.generation.sequence import Generation
    from k3train.model.hf.load_save import load_model, save_model
    from k3train.monitoring.sinks.base import MetricSink, RunInfo
    from k3train.orchestrator.callbacks.base import Callback
    from k3train.orchestrator.losses.base import Loss, ZLoss
    from k3train.posttrain.environments.answer_matching import check_answer
    from k3train.posttrain.environments.interface import Environment, Problem, ToolError

__all__ = [
    "Callback",
    "Environment",
    "Generation",
    "Generator",
    "Loss",
    "MetricSink",
    "Problem",
    "Run",
    "RunInfo",
    "ToolError",
    "ZLoss",
    "check_answer",
    "generate",
    "load_config",
    "load_model",
    "save_model",
    "submit",
    "train",
]

_MODULE_OF = {
    "Callback": "k3train.orchestrator.callbacks.base",
    "Environment": "k3train.posttrain.environments.interface",
    "Generation": "k3train.model.generation.sequence",
    "Generator": "k3train.model.generation.generator",
    "Loss": "k3train.orchestrator.losses.base",
    "MetricSink": "k3train.monitoring.sinks.base",
    "Problem": "k3train.posttrain.environments.interface",
    "Run": "k3train.api",
    "RunInfo": "k3train.monitoring.sinks.base",
    "ToolError": "k3train.posttrain.environments.interface",
    "ZLoss": "k3train.orchestrator.losses.base",
    "check_answer": "k3train.posttrain.environments.answer_matching",
    "generate": "k3train.model.generation.generate",
    "load_config": "k3train.checkpoint.store.pretrained",
    "load_model": "k3train.model.hf.load_save",
    "save_model": "k3train.model.hf.load_save",
    "submit": "k3train.api",
    "train": "k3train.api",
}


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return importlib.import_module("k3train.kernels")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'k3train' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
