"""tokens/s of small on two ranks of one thread, over twice that of one such rank"""

from __future__ import annotations

from pathlib import Path

from benchmarks.measure import report
from k3train import load_config
from k3train.config import Config
from k3train.planner.layout import world_size
from tests.support.ranks import new_trainer, on_ranks

_ROUNDS = 2
_STAGES = "stages=[{steps: 1, seq_len: 64, global_batch: 2}, {steps: 1}]"
_TARGETS = {"dp=2": "80%", "dp=2 ep=2": "80%", "cp=2": "75%", "tp=2": "", "pp=2": ""}


def rate(config: Config) -> float:
    """Of a whole step, optimizer included, after a short one."""
    trainer = new_trainer(config)
    trainer.start()
    trainer.train_step()
    return trainer.train_step()["tokens_per_second"]


def main(_: Path) -> None:
    rates = dict.fromkeys(["dp=1", *_TARGETS], 0.0)
    for layout in list(rates) * _ROUNDS:
        config = load_config(
            "small", ["train.device=cpu", _STAGES, *(f"parallel.{setting}" for setting in layout.split())]
        )
        rates[layout] = max(rates[layout], on_ranks(world_size(config), rate, config)[0])
    report("one rank", f"{rates['dp=1']:.0f} tokens/s")
    for layout, target in _TARGETS.items():
        report(layout, f"{rates[layout]:.0f} tokens/s, {rates[layout] / (2 * rates['dp=1']):.0%}", target)
