"""Decides which of two overlapped passes runs next. This file imports no torch.

The decision fixes the order of the two passes' collectives, which must be the same on all ranks. So it uses no clock
and nothing that depends on the data. It follows a *nominal* time, in which a matmul lasts as long as its multiply-adds
for one token, and a collective as long as its bytes for one token, scaled as `TurnPolicy` says.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

FORWARD = 0
BACKWARD = 1

# What a backward pass costs, as a multiple of its forward pass. It may repeat a dispatch and the gathers of tokens.
_BACKWARD_MATMULS = 2.0
_BACKWARD_COLLECTIVES = 1.4
# The forward pass is paced to end at this fraction of the backward pass, so that its result is sent in the rest.
_FORWARD_ENDS_AT = 0.9
# How far the forward pass may fall behind that pace, as a fraction of its whole length.
_FORWARD_SLACK = 0.15


@dataclass
class PassCost:
    """The nominal cost of a pass so far: its matmuls' multiply-adds and its collectives' weighted bytes, a token."""

    matmuls: float = 0.0
    collectives: float = 0.0


class TurnPolicy:
    """The nominal timeline of one forward and one backward pass.

    The backward pass has twice the compute, so it hides the forward pass's collectives easily. The forward pass's
    compute is the scarce one: it is held back, and shared out among the backward pass's waits by their sizes. That
    needs no rate of any GPU or link.

    Args:
        forward: The cost of an earlier forward pass of the stage that now runs forward.
        backward: The cost of the forward pass whose backward pass now runs.
    """

    def __init__(self, forward: PassCost, backward: PassCost) -> None:
        self._totals = (max(forward.matmuls, 1.0), max(_BACKWARD_MATMULS * backward.matmuls, 1.0))
        self._time_per_byte = forward.matmuls / max(_BACKWARD_COLLECTIVES * backward.collectives, 1.0)
        self._now = 0.0
        self._done = [0.0, 0.0]
        self._link_free_at: defaultdict[Hashable, float] = defaultdict(float)
        # For each pass, when the collective that it waits for ends. It is None if the pass is before a matmul.
        self._waits_until: list[float | None] = [0.0, 0.0]
        self._running = {FORWARD, BACKWARD}

    def begin_collective(self, link: Hashable, cost: float) -> float:
        """Queues a collective on `link`, and returns the time at which it ends."""
        self._link_free_at[link] = max(self._now, self._link_free_at[link]) + cost * self._time_per_byte
        return self._link_free_at[link]

    def run_matmul(self, direction: int, cost: float) -> None:
        self._now += cost
        self._done[direction] += cost

    def at_wait(self, direction: int, until: float) -> int:
        """Returns the pass that runs next, now that pass `direction` waits for a collective."""
        self._waits_until[direction] = until
        return self._choose(direction)

    def at_matmul(self, direction: int) -> int:
        """Returns the pass that runs next, now that pass `direction` is before a matmul."""
        self._waits_until[direction] = None
        return self._choose(direction)

    def finish(self, direction: int) -> None:
        self._running.discard(direction)

    def _choose(self, current: int) -> int:
        if len(self._running) == 1:
            return current
        ends = {direction: end for direction, end in enumerate(self._waits_until) if end is not None}
        if len(ends) == 2:
            self._now = max(self._now, min(ends.values()))
        # A pass whose wait is over goes first, since it often starts its next collective before any matmul.
        over = [direction for direction, end in ends.items() if end <= self._now]
        if over:
            return min(over, key=ends.__getitem__)
        if ends:
            return BACKWARD if FORWARD in ends else FORWARD
        forward, backward = (done / total for done, total in zip(self._done, self._totals, strict=True))
        slack = _FORWARD_SLACK * (1 - forward)
        return FORWARD if forward + slack < backward / _FORWARD_ENDS_AT else BACKWARD
