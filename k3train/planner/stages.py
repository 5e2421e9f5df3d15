"""Which layers each pipeline stage has, and which AttnRes blocks must travel to it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from k3train.config import Config
from k3train.planner.counts import head_flops, layer_flops


def stage_layers(config: Config) -> list[range]:
    """``parallel.stage_layers``, or else the cut with the most even FLOPs. Stage s runs on pipeline rank s mod pp."""
    sizes: Sequence[int] = config.parallel.stage_layers
    if not sizes:
        keys = config.data.seq_len / 2
        costs = layer_flops(config.model, keys)
        costs[-1] += head_flops(config.model, keys)
        sizes = _even_cut(costs, config.parallel.pp * config.parallel.virtual_stages)
    return [range(start, stop) for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _even_cut(costs: Sequence[float], parts: int) -> tuple[int, ...]:
    """The sizes of `parts` runs with the least sum of fourth powers of their costs, which the slowest dominates."""
    sums = [0.0, *itertools.accumulate(costs)]
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, ())}
    for part in range(1, parts + 1):
        best = {
            stop: min(
                (penalty + (sums[stop] - sums[start]) ** 4, (*sizes, stop - start))
                for start, (penalty, sizes) in best.items()
                if start < stop
            )
            for stop in range(part, len(costs) - (parts - part) + 1)
        }
    return best[len(costs)][1]


def incoming(stages: Sequence[range], stage: int, ranks: int, block_size: int) -> range:
    """Which of a stage's sources, the blocks and then the running sum, are sent to it.

    Its rank has the ones before these from its previous stage: those that were complete when that stage ended.
    """
    sources = -(-stages[stage].start // block_size) + 1
    return range(stages[stage - ranks].stop // block_size + 1 if stage >= ranks else 0, sources)
