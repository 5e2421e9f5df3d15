"""Memory over a stretch of time: what it leaves behind, and the most that it reaches. Stretches join end to end."""

from __future__ import annotations

USES = ("weights", "gathered_weights", "gradients", "optimizer", "activations", "temporaries")
WEIGHTS, GATHERED, GRADIENTS, OPTIMIZER, ACTIVATIONS, TEMPORARIES = range(len(USES))


class Usage:
    """In bytes, counted from the start of the stretch. `now` and `at_peak` are by use."""

    __slots__ = ("at_peak", "host", "host_peak", "now", "peak", "total")

    def __init__(self) -> None:
        self.now = [0.0] * len(USES)
        self.at_peak = [0.0] * len(USES)
        self.total = self.peak = self.host = self.host_peak = 0.0

    def add(self, use: int, size: float) -> None:
        self.now[use] += size
        self.total += size
        if self.total > self.peak:
            self.peak, self.at_peak = self.total, self.now.copy()

    def borrow(self, size: float, use: int = TEMPORARIES) -> None:
        """For a moment."""
        if self.total + size > self.peak:
            self.add(use, size)
            self.add(use, -size)

    def add_on_host(self, size: float) -> None:
        self.host += size
        self.host_peak = max(self.host_peak, self.host)

    def follow(self, later: Usage) -> None:
        if self.total + later.peak > self.peak:
            self.peak, self.at_peak = self.total + later.peak, list(map(float.__add__, self.now, later.at_peak))
        self.now = list(map(float.__add__, self.now, later.now))
        self.total += later.total
        self.host_peak = max(self.host_peak, self.host + later.host_peak)
        self.host += later.host
