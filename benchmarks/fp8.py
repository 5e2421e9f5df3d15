"""validation loss of tiny with FP8 matmuls, beside bfloat16 from the same seed and from another: STEPS=160"""

from __future__ import annotations

import os
from pathlib import Path

from benchmarks.measure import report
from k3train import load_config
from k3train.config import Config
from tests.support.ranks import new_module, on_ranks

_STEPS = int(os.environ.get("STEPS", 160))
_VALIDATIONS = 4
_LONGEST_SECONDS = 3600


def validation_losses(config: Config) -> list[float]:
    module = new_module(config)
    module.start()
    losses = []
    for _ in range(_VALIDATIONS):
        for _ in range(_STEPS // _VALIDATIONS):
            module.train_step()
        losses.append(module.validate())
    module.close()
    return losses


def main(_: Path) -> None:
    settings = ["train.dtype=bfloat16", f"train.steps={_STEPS}", "train.micro_batch=8", "train.eval_sequences=128"]
    runs = {"bfloat16": [], "FP8 matmuls": ["train.fp8_matmuls=true"], "bfloat16, another seed": ["run.seed=1"]}
    for name, more in runs.items():
        (losses,) = on_ranks(1, validation_losses, load_config("tiny", [*settings, *more]), seconds=_LONGEST_SECONDS)
        report(f"{name}, after each {_STEPS // _VALIDATIONS} steps", "  ".join(f"{loss:.4f}" for loss in losses))
