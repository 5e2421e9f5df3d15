"""Packing conversations: the padding, and what a rank spends on the plan and on a row."""

import time
from pathlib import Path

import numpy as np

from benchmarks.measure import report
from k3train.data.chat.packing import Packing
from k3train.data.sampler import SamplerPhase

ROWS = 1000


def main(folder: Path) -> None:
    """Lengths are log-normal around an eighth of a row, and all fit."""
    generator = np.random.default_rng(0)
    for conversations, seq_len in [(10**3, 1 << 13), (10**8, 1 << 13), (10**8, 1 << 16), (10**6, 1 << 20)]:
        lengths = np.arange(32, seq_len + 1)
        density = np.exp(-(np.log(8 * lengths / seq_len) ** 2) / 2) / lengths
        drawn = generator.multinomial(conversations, density / density.sum())
        counts = dict(zip(lengths[drawn > 0].tolist(), drawn[drawn > 0].tolist(), strict=True))
        began = time.process_time()
        packing = Packing(counts, [SamplerPhase(0, seq_len, 0)])
        planned = time.process_time()
        for row in range(ROWS):
            packing.row(row * packing.rows // ROWS * seq_len)
        each = (time.process_time() - planned) / ROWS
        padding = 1 - lengths @ drawn / (packing.rows * seq_len)
        report(
            f"{conversations:,} conversations in rows of {seq_len:,}",
            f"{padding:.3%} padding, {planned - began:.2f} s to plan, {each * 1e3:.2f} ms to find a row",
        )
