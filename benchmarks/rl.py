"""tiny-rl for three seeds and under effort budgets; the gap between sampling and training; partial rollouts"""

from __future__ import annotations

import os
import random
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import k3train
from benchmarks.measure import k3, report, seconds

_PROMPTS = 640
_LAST_STEPS = 10


class LongTail(k3train.Environment):
    """A random model writes on until its budget ends. Those are log-normal, with a median of 16 tokens."""

    def __len__(self) -> int:
        return 100_000

    def start(self, index: int) -> k3train.Problem:
        self.state = 0
        budget = random.Random(index).lognormvariate(np.log(16), 1.2)
        return k3train.Problem(f"{index:05}>", max_tokens=min(1 + int(budget), 500))

    def step(self, reply: dict[str, Any]) -> None:
        self.state = len(reply["content"]) % 2

    def verify(self) -> float:
        return float(self.state)


def _run(folder: Path, *overrides: str) -> tuple[float, list[dict[str, Any]]]:
    return seconds(partial(k3, "train", "tiny-rl", f"run.dir={folder}", *overrides)), k3train.Run(folder).metrics()


def _mean(lines: list[dict[str, Any]], key: str) -> float:
    return float(np.mean([line[key] for line in lines]))


def learning(folder: Path) -> None:
    for seed in range(3):
        took, lines = _run(folder / f"seed-{seed}", f"run.seed={seed}")
        trained = f"{_mean(lines[:_LAST_STEPS], 'reward'):.2f} to {_mean(lines[-_LAST_STEPS:], 'reward'):.2f}"
        held_out = f"{lines[0]['val_reward']:.2f} to {lines[-1]['val_reward']:.2f}"
        figure = f"{trained}, held out {held_out}, {lines[-1]['val_length']:.1f} tokens, in {took:.0f} s"
        report(f"reward with seed {seed}", figure, "+0.3 in 300 s")
    for budget in (2, 1):
        last = _run(folder / f"budget-{budget}", f"rl.effort_budget={budget}")[1][-1]
        report(f"held out, rl.effort_budget={budget}", f"{last['val_length']:.1f} tokens, {last['val_reward']:.2f}")


def gaps(folder: Path) -> None:
    """From weights that have learned, whose logits are far from uniform."""
    for qat in ("false", "true"):
        settings = f"model.pretrained={folder / 'seed-0'}", f"train.qat={qat}", "parallel.dp=2", "parallel.ep=2"
        lines = _run(folder / f"qat-{qat}", *settings, "train.steps=10", "train.eval_sequences=0")[1]
        largest = [line["log_prob_gap"] for line in lines]
        tokens = sum(line["tokens"] for line in lines)
        figure = f"{largest[0]:.1e} in step 1, {max(largest):.1e} in 10 steps of {tokens:,} tokens"
        report(f"largest gap in log-probability, train.qat={qat}", figure, "1e-4")


def pausing(folder: Path) -> None:
    """A pass costs little more for a few sequences than for one. So the gain is larger, the fewer a rank has."""
    settings = ["rl.tasks=[{environment: 'benchmarks.rl:LongTail'}]", "rl.answers=4", "data.seq_len=512"]
    settings += ["train.micro_batch=8", "train.eval_sequences=0", "optim.lr=1e-5"]
    for prompts in (8, 32):
        rates = []
        steps = _PROMPTS // prompts
        for share in (1, 0.75):  # About the same prompts for both.
            sizes = f"rl.prompts={prompts}", f"rl.pause_share={share}", f"train.steps={round(steps / share)}"
            lines = _run(folder / f"share-{prompts}-{share}", *settings, *sizes)[1][1:]
            rates.append(_mean(lines, "tokens") / _mean(lines, "seconds"))
        figure = f"{rates[1]:,.0f} over {rates[0]:,.0f}: {rates[1] / rates[0]:.2f}x"
        stale = f"{_mean(lines, 'staleness'):.1f} steps stale"
        report(f"trained tokens/s, paused over waiting, {4 * prompts} rollouts", f"{figure}, {stale}", "1.5x")


def main(folder: Path) -> None:
    threads = os.environ.pop("OMP_NUM_THREADS")  # As a user runs it.
    for part in (learning, gaps, pausing):
        part(folder)
    os.environ["OMP_NUM_THREADS"] = threads
