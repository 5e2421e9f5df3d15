"""Divides the layers among the pipeline stages, and says which AttnRes blocks are sent to each stage.

With attention residuals (AttnRes), a layer reads a mix of the embeddings, the summed outputs of each finished block of
layers, and the running sum of the current block. So several residual tensors cross a stage boundary, and not one.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from k3train.config import Config, ModelConfig
from k3train.config.flops import head_flops, layer_flops, tower_flops


def stage_layers(config: Config) -> list[range]:
    """Returns each stage's layers: by ``parallel.stage_layers``, or else so that the FLOPs are most even.

    Stage s runs on pipeline rank s mod pp.
    """
    parallel = config.parallel
    costs = layer_costs(config.model, config.data.seq_len)
    sizes = parallel.stage_layers or _balanced_split(costs, parallel.pp * parallel.virtual_stages)
    return [range(start, stop) for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@functools.lru_cache(maxsize=16)
def layer_costs(model: ModelConfig, length: int) -> tuple[float, ...]:
    """Returns each layer's FLOPs for one token. The first includes the vision tower, and the last the LM head."""
    # Under a causal mask, the average token attends to half of the sequence.
    costs = layer_flops(model, length / 2)
    costs[0] += tower_flops(model, length)
    costs[-1] += head_flops(model, length / 2)
    return tuple(costs)


@functools.lru_cache(maxsize=256)
def _balanced_split(costs: tuple[float, ...], parts: int) -> tuple[int, ...]:
    """Splits the layers into `parts` consecutive groups, and returns the number of layers in each.

    It minimizes the sum of the fourth powers of the groups' costs, in which the slowest group dominates.
    """
    sums = [0.0, *itertools.accumulate(costs)]
    # No group of the best split has more layers than this, which spares the search most of its work.
    max_layers = int((sums[-1] / parts + 2 * max(costs)) / min(costs)) + 1
    # Dynamic programming: for each number of layers, the least penalty of `part` groups, and their sizes.
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, ())}
    for part in range(1, parts + 1):
        previous = best
        best = {}
        for stop in range(part, len(costs) - (parts - part) + 1):
            starts = [start for start in range(stop - max_layers, stop) if start in previous]
            if starts:
                penalty, start = min((previous[n][0] + (sums[stop] - sums[n]) ** 4, n) for n in starts)
                best[stop] = penalty, (*previous[start][1], stop - start)
    return best[len(costs)][1]


def incoming_residuals(stages: Sequence[range], stage: int, ranks: int, model: ModelConfig) -> range:
    """Returns the indices of the residual tensors that are sent to `stage`, among `ranks` pipeline ranks.

    A stage's inputs are the finished AttnRes blocks, and then the running sum. With virtual stages, its rank already
    has the first of them: the blocks that were finished when the rank's previous stage ended.
    """
    inputs = model.residuals_before(stages[stage].start)
    already_held = model.finished_blocks(stages[stage - ranks].stop) if stage >= ranks else 0
    return range(already_held, inputs)
