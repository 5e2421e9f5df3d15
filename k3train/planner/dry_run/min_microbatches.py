"""The fewest micro-batches with which a pipeline rank holds as much at once as with all of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from k3train.config.schema import ParallelConfig
from k3train.parallel.pipeline.schedule import PipelineAction, training_order

# The first gathers the weights and the last reduces the gradients. Each one more adds the same traffic.
FIRST_AND_LAST = 2
_Moments = dict[tuple[str, int, bool], set[frozenset[tuple[tuple[str, int], int]]]]
# What an action begins to hold, and what it lets go.
_HOLDS = {
    "receive_forward": ("inputs", None),
    "forward": ("activations", "inputs"),
    "receive_backward": ("gradients", None),
    "backward": (None, "activations"),
    "backward_inputs": ("deferred", "activations"),
    "backward_weights": (None, "deferred"),
}


def _moments(order: Sequence[PipelineAction]) -> _Moments:
    """For each kind of work on each stage, before and after there are gradients: all that is held when it begins."""
    held: Counter[tuple[str, int]] = Counter()
    moments: _Moments = {}
    settled: set[int] = set()
    stages = {action.stage for action in order}
    for kind, stage, _ in order:
        if not kind.startswith(("send", "receive")):
            moments.setdefault((kind, stage, settled == stages), set()).add(frozenset(held.items()))
        begun, ended = _HOLDS.get(kind, (None, None))
        held += Counter([(begun, stage)] if begun else [])
        held -= Counter((what, stage) for what in (ended, "gradients" if ended == "activations" else None) if what)
        if kind in ("backward", "backward_weights"):
            settled.add(stage)
    return moments


def _covers(few: _Moments, all_of_them: _Moments) -> bool:
    return all(
        any(Counter(dict(held)) <= Counter(dict(other)) for other in few.get(moment, ()))
        for moment, states in all_of_them.items()
        for held in states
    )


def enough_micro_batches(parallel: ParallelConfig, rank: int, count: int) -> int:
    def moments(micro_batches: int) -> _Moments:
        return _moments(training_order(parallel.schedule, rank, parallel.pp, parallel.virtual_stages, micro_batches))

    wanted = moments(count)
    if parallel.virtual_stages > 1 or parallel.schedule == "zero_bubble":  # These go in rounds of one length.
        each = count // max(1, count // parallel.pp)
        counts = [n for n in range(each, count, each) if n // parallel.pp == n // each]
    else:
        counts = list(range(count))
    return next((n for n in counts if n > FIRST_AND_LAST and _covers(moments(n), wanted)), count)
