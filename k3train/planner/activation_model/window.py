"""Simulates which sublayers' offloaded activations are on the device. It mirrors `parallel/activations/window.py`.

The window reaches from one pass into the next, so it belongs to a rank. For each pass it gives the *moves*: the bytes
that arrive on the device, or leave it if negative, at each of the pass's "sublayer" events.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Mapping, Sequence

PassKey = tuple[int, int]  # A stage and a micro-batch.
Moves = tuple[float, ...]


class SymbolicWindow:
    """One rank's window of `depth` sublayers. `sizes` has, by stage, the bytes that each sublayer offloads."""

    def __init__(self, depth: int, sizes: Mapping[int, Sequence[float]]) -> None:
        self._depth = depth
        self._sizes = sizes
        self._newest: deque[tuple[PassKey, int]] = deque()
        # For each pass that awaits its backward pass: the bytes of each sublayer that are only on the host.
        self._away: dict[PassKey, list[float]] = {}
        self._wanted: dict[PassKey, int] = {}  # The first of its sublayers that has been prefetched.

    def forward(self, key: PassKey) -> Moves:
        """Returns the moves of a forward pass, in which each new sublayer pushes out the oldest."""
        count = len(self._sizes[key[0]])
        self._away[key] = [0.0] * count
        self._wanted[key] = count
        moves = []
        for index in range(count):
            moves.append(-self._leave(*self._newest.popleft()) if len(self._newest) == self._depth else 0.0)
            self._newest.append((key, index))
        return tuple(moves)

    def _leave(self, key: PassKey, index: int) -> float:
        if index >= self._wanted[key]:  # It is needed already, and stays.
            return 0.0
        self._away[key][index] = self._sizes[key[0]][index]
        return self._away[key][index]

    def backward(self, key: PassKey, following: PassKey | None) -> Moves:
        """Returns the moves of a backward pass. It also prefetches for the `following` one, if that has run forward."""
        keys = [each for each in (key, following) if each is not None and each in self._away]
        needed = ((each, index) for each in keys for index in reversed(range(len(self._away[each]))))
        moves = []
        for position in range(len(self._away[key])):
            arriving = itertools.islice(needed, 1 if position else self._depth)
            moves.append(sum(itertools.starmap(self._prefetch, arriving), 0.0))
        return tuple(moves)

    def _prefetch(self, key: PassKey, index: int) -> float:
        if index >= self._wanted[key]:
            return 0.0
        self._wanted[key] = index
        return self._away[key][index]
