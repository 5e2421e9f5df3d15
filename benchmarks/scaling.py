"""tokens/s of small on two ranks of one thread, over twice that of one such rank"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measure import report
from k3train import load_config
from k3train.config import Config
from k3train.config.parallel_checks import world_size
from k3train.orchestrator.distributed import keep_freed_memory
from tests.support.ranks import new_module, on_ranks

_APART = "two separate runs"
_PHASES = "stages=[{steps: 1, seq_len: 64, global_batch: 2}, {steps: 1}]"
_TARGETS = {"dp=2": "80%", "dp=2 ep=2": "80%", "cp=2": "75%", "tp=2": "75%", "pp=2": ""}


def rate(config: Config) -> float:
    """Returns the tokens per second of a whole step, optimizer included, after a short warm-up step."""
    keep_freed_memory()
    module = new_module(config)
    module.start()
    module.train_step()
    return module.train_step()["tokens_per_second"]


def measured(layout: str) -> float:
    settings = [f"parallel.{setting}" for setting in layout.split() if "=" in setting]
    config = load_config("small", ["train.device=cpu", _PHASES, *settings])
    copies = 2 if layout == _APART else 1
    with ThreadPoolExecutor(copies) as pool:
        return copies * min(pool.map(lambda _: on_ranks(world_size(config), rate, config)[0], range(copies)))


def main(_: Path) -> None:
    alone = measured("dp=1")
    apart = measured(_APART)
    report("one rank", f"{alone:.0f} tokens/s")
    report(f"{_APART}, which is this machine's ceiling", f"{apart:.0f} tokens/s, {apart / (2 * alone):.0%}")
    for layout, target in _TARGETS.items():
        ours = measured(layout)
        report(layout, f"{ours:.0f} tokens/s, {ours / (2 * alone):.0%}; {ours / apart:.0%} of the ceiling", target)
