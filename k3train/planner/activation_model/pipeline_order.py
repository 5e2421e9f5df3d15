"""The order of each pipeline rank's passes and messages.

It mirrors `parallel/pipeline/schedule.py`, which gets the order from torch and so cannot run on a login node.
"""

from __future__ import annotations

import functools
from collections import deque

from k3train.parallel.pipeline.actions import PipelineAction
from k3train.parallel.pipeline.overlapped import overlapped_slots

# After this many rounds of micro-batches a schedule only repeats itself.
_ROUNDS = 3


def round_size(ranks: int, micro_batches: int) -> int:
    """Returns how many micro-batches an interleaved schedule takes through one stage before it turns to the next."""
    return micro_batches // max(1, micro_batches // ranks)


def warm_up(schedule: str, rank: int, ranks: int, virtual_stages: int, micro_batches: int) -> int:
    """Returns the number of forward passes that a rank runs before it begins to alternate with backward passes."""
    later = ranks - 1 - rank
    if schedule == "overlapped":
        return min(virtual_stages * ranks + later - rank, virtual_stages * micro_batches)
    lead = 2 * later if schedule == "1f1b" and virtual_stages > 1 else later
    return min((virtual_stages - 1) * round_size(ranks, micro_batches) + lead, virtual_stages * micro_batches)


def in_equal_rounds(schedule: str, virtual_stages: int) -> bool:
    """Whether a schedule takes the micro-batches in rounds of `round_size`."""
    return schedule == "zero_bubble" or (schedule == "1f1b" and virtual_stages > 1)


def enough_micro_batches(schedule: str, ranks: int, virtual_stages: int, micro_batches: int) -> int:
    """Returns a smaller number of micro-batches, if there is one, that reaches the same peak memory."""
    if micro_batches % ranks and in_equal_rounds(schedule, virtual_stages):
        return micro_batches
    return min(micro_batches, _ROUNDS * ranks + (schedule == "overlapped"))


def _passes(schedule: str, rank: int, ranks: int, virtual_stages: int, micro_batches: int) -> deque[PipelineAction]:
    """Returns a rank's passes in order, without the sends and receives."""
    size = round_size(ranks, micro_batches)
    total = virtual_stages * micro_batches
    stages = range(rank, ranks * virtual_stages, ranks)
    zero_bubble = schedule == "zero_bubble"

    def in_rounds(kind: str, order: range) -> deque[PipelineAction]:
        """Takes each round of micro-batches through the stages of `order`, one stage after another."""
        actions = deque[PipelineAction]()
        for turn in range(total):
            round_number, stage = divmod(turn // size, virtual_stages)
            actions.append(PipelineAction(kind, order[stage], round_number * size + turn % size))
        return actions

    forward = in_rounds("forward", stages)
    backward = in_rounds("backward_inputs" if zero_bubble else "backward", stages[::-1])
    weights = in_rounds("backward_weights", stages[::-1]) if zero_bubble else deque()
    passes = deque(forward.popleft() for _ in range(warm_up(schedule, rank, ranks, virtual_stages, micro_batches)))
    for turn in range(total):
        # Under zero bubble, rank r keeps its weight gradients r turns behind its input gradients.
        queues = (forward, backward, weights) if turn >= rank else (forward, backward)
        passes += [queue.popleft() for queue in queues if queue]
    return passes + weights


def slots(
    schedule: str, rank: int, ranks: int, virtual_stages: int, micro_batches: int
) -> list[tuple[PipelineAction, ...]]:
    """Returns a rank's passes in order. Two that run together share a tuple, with the forward pass first."""
    if schedule != "overlapped":
        return [(action,) for action in _passes(schedule, rank, ranks, virtual_stages, micro_batches)]
    halves = overlapped_slots(rank, ranks, virtual_stages, micro_batches)
    return [passes for slot in halves if (passes := tuple(half.compute for half in slot if half.compute))]


@functools.lru_cache(maxsize=64)
def orders(schedule: str, ranks: int, virtual_stages: int, micro_batches: int) -> list[list[PipelineAction]]:
    """Returns each rank's passes, sends and receives in order.

    It simulates the ranks in turn. A pass waits for its input, whose receive is posted at the moment it is sent.
    """
    if schedule == "overlapped":
        by_rank = (overlapped_slots(rank, ranks, virtual_stages, micro_batches) for rank in range(ranks))
        return [[action for slot in slots for half in slot for action in half.actions] for slots in by_rank]
    stages = range(ranks * virtual_stages)
    waiting = [_passes(schedule, rank, ranks, virtual_stages, micro_batches) for rank in range(ranks)]
    done: list[list[PipelineAction]] = [[] for _ in waiting]
    posted: set[PipelineAction] = set()
    while any(waiting):
        for rank, passes in enumerate(waiting):
            if not passes:
                continue
            kind, stage, micro_batch = passes[0]
            direction = "forward" if kind == "forward" else "backward"
            step = 1 if kind == "forward" else -1
            communicates = kind != "backward_weights"
            receives = communicates and stage - step in stages
            if receives and PipelineAction(f"receive_{direction}", stage, micro_batch) not in posted:
                continue
            done[rank].append(passes.popleft())
            if communicates and stage + step in stages:
                done[rank].append(PipelineAction(f"send_{direction}", stage, micro_batch))
                receive = PipelineAction(f"receive_{direction}", stage + step, micro_batch)
                posted.add(receive)
                done[receive.stage % ranks].append(receive)
    return done
