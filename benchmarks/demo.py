"""the demo recipe beside its corpus's bigram entropy, with and without Quantile Balancing"""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

import numpy as np

import k3train
from benchmarks.measure import report, seconds
from k3train.data.dataset import Dataset
from k3train.data.sources import prepared


def bigram_entropy(tokens: np.ndarray) -> float:
    pairs = np.bincount(256 * tokens[:-1].astype(np.int64) + tokens[1:], minlength=256 * 256).reshape(256, 256)
    given = pairs / np.maximum(pairs.sum(1, keepdims=True), 1)
    return float(-(pairs[pairs > 0] * np.log(given[pairs > 0])).sum() / pairs.sum())


def main(folder: Path) -> None:
    corpus = Dataset(prepared("builtin:python-stdlib"))
    report("bigram entropy", f"{bigram_entropy(corpus.tokens(0, corpus.manifest.tokens)):.2f} nats")
    threads = os.environ.pop("OMP_NUM_THREADS")  # As a user runs it.
    for balancing in ("quantile", "off"):
        config = k3train.load_config("demo", [f"run.dir={folder}/{balancing}", f"train.balancing={balancing}"])
        took = seconds(partial(k3train.train, config))
        lines = k3train.Run(config.run.dir).metrics()
        load, idle = (np.mean([line[key] for line in lines[-20:]]) for key in ("expert_load", "idle_experts"))
        report(f"train.balancing={balancing}", f"{took:.0f} s, validation loss {lines[-1]['val_loss']:.2f}", "180 s")
        report(
            "  in the worst layer, over the last 20 steps", f"busiest expert {load:.2f} times the mean, {idle:.0%} idle"
        )
    os.environ["OMP_NUM_THREADS"] = threads
