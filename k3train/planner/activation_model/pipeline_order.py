"""The order of each pipeline rank's passes and messages.

It mirrors `parallel/pipeline/schedule.py`, which gets the order from torch and so cannot run on a login node.
"""

from __future__ import annotations

import functools
from collections import deque
from typing import NamedTuple

# After this many rounds of micro-batches a schedule only repeats itself.
_ROUNDS = 3


class Action(NamedTuple):
    """A pass, a send or a receive, for one micro-batch of one stage."""

    kind: str  # "forward", "backward", "backward_inputs", "backward_weights", or such as "send_forward".
    stage: int
    micro_batch: int


def round_size(ranks: int, micro_batches: int) -> int:
    """Returns how many micro-batches an interleaved schedule takes through one stage before it turns to the next."""
    return micro_batches // max(1, micro_batches // ranks)


def warm_up(schedule: str, rank: int, ranks: int, virtual_stages: int, micro_batches: int) -> int:
    """Returns the number of forward passes that a rank runs before it begins to alternate with backward passes."""
    later = ranks - 1 - rank
    lead = 2 * later if schedule == "1f1b" and virtual_stages > 1 else later
    return min((virtual_stages - 1) * round_size(ranks, micro_batches) + lead, virtual_stages * micro_batches)


def enough_micro_batches(ranks: int, micro_batches: int, *, in_rounds: bool) -> int:
    """Returns a smaller number of micro-batches, if there is one, that reaches the same peak memory."""
    return min(micro_batches, _ROUNDS * ranks) if micro_batches % ranks == 0 or not in_rounds else micro_batches


def _passes(schedule: str, rank: int, ranks: int, virtual_stages: int, micro_batches: int) -> deque[Action]:
    """Returns a rank's passes in order, without the sends and receives."""
    size = round_size(ranks, micro_batches)
    total = virtual_stages * micro_batches
    stages = range(rank, ranks * virtual_stages, ranks)
    zero_bubble = schedule == "zero_bubble"

    def in_rounds(kind: str, order: range) -> deque[Action]:
        """Takes each round of micro-batches through the stages of `order`, one stage after another."""
        actions = deque[Action]()
        for turn in range(total):
            round_number, stage = divmod(turn // size, virtual_stages)
            actions.append(Action(kind, order[stage], round_number * size + turn % size))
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


@functools.lru_cache(maxsize=64)
def orders(schedule: str, ranks: int, virtual_stages: int, micro_batches: int) -> list[list[Action]]:
    """Returns each rank's passes, sends and receives in order.

    It simulates the ranks in turn. A pass waits for its input, whose receive is posted at the moment it is sent.
    """
    stages = range(ranks * virtual_stages)
    waiting = [_passes(schedule, rank, ranks, virtual_stages, micro_batches) for rank in range(ranks)]
    done: list[list[Action]] = [[] for _ in waiting]
    posted: set[Action] = set()
    while any(waiting):
        for rank, passes in enumerate(waiting):
            if not passes:
                continue
            kind, stage, micro_batch = passes[0]
            direction = "forward" if kind == "forward" else "backward"
            step = 1 if kind == "forward" else -1
            communicates = kind != "backward_weights"
            receives = communicates and stage - step in stages
            if receives and Action(f"receive_{direction}", stage, micro_batch) not in posted:
                continue
            done[rank].append(passes.popleft())
            if communicates and stage + step in stages:
                done[rank].append(Action(f"send_{direction}", stage, micro_batch))
                receive = Action(f"receive_{direction}", stage + step, micro_batch)
                posted.add(receive)
                done[receive.stage % ranks].append(receive)
    return done
