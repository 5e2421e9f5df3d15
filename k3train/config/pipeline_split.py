"""Which layers each pipeline stage has, and which AttnRes blocks must travel to it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from k3train.config import Config, ModelConfig
from k3train.config.flops import head_flops, layer_flops, tower_flops


def stage_layers(config: Config) -> list[range]:
    """``parallel.stage_layers``, or else the cut with the most even FLOPs. Stage s runs on pipeline rank s mod pp."""
    parallel = config.parallel
    costs = layer_costs(config.model, config.data.seq_len)
    sizes = parallel.stage_layers or _even_cut(costs, parallel.pp * parallel.virtual_stages)
    return [range(start, stop) for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@functools.lru_cache(maxsize=16)
def layer_costs(model: ModelConfig, length: int) -> tuple[float, ...]:
    """A token's FLOPs. The first layer's include the vision tower's, and the last layer's the head's."""
    costs = layer_flops(model, length / 2)
    costs[0] += tower_flops(model, length)
    costs[-1] += head_flops(model, length / 2)
    return tuple(costs)


@functools.lru_cache(maxsize=256)
def _even_cut(costs: tuple[float, ...], parts: int) -> tuple[int, ...]:
    """The sizes of `parts` runs with the least sum of fourth powers of their costs, which the slowest dominates."""
    sums = [0.0, *itertools.accumulate(costs)]
    # No run of the best cut is longer than this, which spares the search most of its work.
    longest = int((sums[-1] / parts + 2 * max(costs)) / min(costs)) + 1
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, ())}
    for part in range(1, parts + 1):
        before = best
        best = {}
        for stop in range(part, len(costs) - (parts - part) + 1):
            starts = [start for start in range(stop - longest, stop) if start in before]
            if starts:
                penalty, start = min((before[n][0] + (sums[stop] - sums[n]) ** 4, n) for n in starts)
                best[stop] = penalty, (*before[start][1], stop - start)
    return best[len(costs)][1]


def incoming(stages: Sequence[range], stage: int, ranks: int, block_size: int) -> range:
    """Which of a stage's sources, the blocks and then the running sum, are sent to it.

    Its rank has the ones before these from its previous stage: those that were complete when that stage ended.
    """
    sources = -(-stages[stage].start // block_size) + 1
    return range(stages[stage - ranks].stop // block_size + 1 if stage >= ranks else 0, sources)
