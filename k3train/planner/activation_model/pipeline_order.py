"""The order of each pipeline rank's work and messages, as `parallel/pipeline/schedule.py` has it from torch."""

from __future__ import annotations

import functools
from collections import deque

Action = tuple[str, int, int]  # A kind, a stage and a micro-batch.
# After this many rounds of micro-batches a schedule only repeats itself.
_ROUNDS = 3


def round_size(ranks: int, micro_batches: int) -> int:
    return micro_batches // max(1, micro_batches // ranks)


def warm_up(name: str, rank: int, ranks: int, virtual_stages: int, micro_batches: int) -> int:
    """The forward passes that a rank runs before it begins to alternate with backward passes."""
    later = ranks - 1 - rank
    lead = 2 * later if name == "1f1b" and virtual_stages > 1 else later
    return min((virtual_stages - 1) * round_size(ranks, micro_batches) + lead, virtual_stages * micro_batches)


def enough_micro_batches(ranks: int, micro_batches: int, *, in_rounds: bool) -> int:
    """As few as show all that the whole step does."""
    return min(micro_batches, _ROUNDS * ranks) if micro_batches % ranks == 0 or not in_rounds else micro_batches


def _passes(name: str, rank: int, ranks: int, virtual_stages: int, count: int) -> deque[Action]:
    size = round_size(ranks, count)
    ahead = warm_up(name, rank, ranks, virtual_stages, count)
    total = virtual_stages * count
    stages = range(rank, ranks * virtual_stages, ranks)
    split = name == "zero_bubble"

    def each(kind: str, order: range) -> deque[Action]:
        """A round of micro-batches through each stage in turn."""
        turns = ((*divmod(turn // size, virtual_stages), turn % size) for turn in range(total))
        return deque((kind, order[stage], number * size + place) for number, stage, place in turns)

    forward = each("forward", stages)
    backward = each("backward_inputs" if split else "backward", stages[::-1])
    weights = each("backward_weights", stages[::-1]) if split else deque()
    passes = deque(forward.popleft() for _ in range(ahead))
    for turn in range(total):
        passes += [queue.popleft() for queue in (forward, backward, weights if turn >= rank else None) if queue]
    return passes + weights


@functools.lru_cache(maxsize=64)
def orders(name: str, ranks: int, virtual_stages: int, micro_batches: int) -> list[list[Action]]:
    """The ranks take turns. A pass waits for its message, whose receive is posted as the message is sent."""
    waiting = [_passes(name, rank, ranks, virtual_stages, micro_batches) for rank in range(ranks)]
    done: list[list[Action]] = [[] for _ in waiting]
    posted: set[Action] = set()
    while any(waiting):
        for rank, turns in enumerate(waiting):
            if not turns:
                continue
            kind, stage, micro = turns[0]
            way, step = ("forward", 1) if kind == "forward" else ("backward", -1)
            receives, sends = (
                kind != "backward_weights" and 0 <= other < ranks * virtual_stages
                for other in (stage - step, stage + step)
            )
            if receives and (f"receive_{way}", stage, micro) not in posted:
                continue
            done[rank].append(turns.popleft())
            if sends:
                done[rank].append((f"send_{way}", stage, micro))
                posted.add(receive := (f"receive_{way}", stage + step, micro))
                done[(stage + step) % ranks].append(receive)
    return done
