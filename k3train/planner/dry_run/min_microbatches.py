"""Finds the fewest micro-batches with which a pipeline rank reaches the memory peak of its whole step.

A dry run can then be that short. It counts what the rank holds (inputs, activations, gradients) at the start of each
pass of the schedule. A shorter step will do if, for each such state of the whole step, it has one that holds at least
as much.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from k3train.config.parallel import ParallelConfig
from k3train.parallel.pipeline.actions import PipelineAction
from k3train.parallel.pipeline.schedule import training_order

# The first micro-batch gathers the weights and the last reduces the gradients. Each further one adds the same traffic.
FIRST_AND_LAST = 2
# Maps (kind of pass, stage, whether all gradients exist) to the states seen there. A state counts the micro-batches
# held, by (what is held, stage).
_Moments = dict[tuple[str, int, bool], set[frozenset[tuple[tuple[str, int], int]]]]
# What each kind of action begins to hold, and what it frees.
_HOLDS = {
    "receive_forward": ("inputs", None),
    "forward": ("activations", "inputs"),
    "receive_backward": ("gradients", None),
    "backward": (None, "activations"),
    "backward_inputs": ("deferred", "activations"),
    "backward_weights": (None, "deferred"),
}


def _moments(order: Sequence[PipelineAction]) -> _Moments:
    """Returns what is held at the start of each action, by kind, stage and whether all gradients exist yet."""
    held: Counter[tuple[str, int]] = Counter()
    moments: _Moments = {}
    settled: set[int] = set()
    stages = {action.stage for action in order}
    for kind, stage, _ in order:
        if not kind.startswith(("send", "receive")):
            moments.setdefault((kind, stage, settled == stages), set()).add(frozenset(held.items()))
        begun, ended = _HOLDS.get(kind, (None, None))
        if begun:
            held[begun, stage] += 1
        if ended:
            held -= Counter([(ended, stage)])
        if ended == "activations":
            held -= Counter([("gradients", stage)])
        if kind in ("backward", "backward_weights"):
            settled.add(stage)
    return moments


def _covers(few: _Moments, all_of_them: _Moments) -> bool:
    """Returns whether every state in `all_of_them` holds no more than some state at the same moment in `few`."""
    return all(
        any(Counter(dict(held)) <= Counter(dict(other)) for other in few.get(moment, ()))
        for moment, states in all_of_them.items()
        for held in states
    )


def enough_micro_batches(parallel: ParallelConfig, rank: int, count: int) -> int:
    """Returns how many of the step's `count` micro-batches the pipeline `rank` has to rehearse."""

    def moments(micro_batches: int) -> _Moments:
        return _moments(training_order(parallel.schedule, rank, parallel.pp, parallel.virtual_stages, micro_batches))

    wanted = moments(count)
    if parallel.virtual_stages > 1 or parallel.schedule == "zero_bubble":  # These go in rounds of one length.
        each = count // max(1, count // parallel.pp)
        counts = [n for n in range(each, count, each) if n // parallel.pp == n // each]
    else:
        counts = list(range(count))
    return next((n for n in counts if n > FIRST_AND_LAST and _covers(moments(n), wanted)), count)
