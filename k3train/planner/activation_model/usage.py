"""A record of memory over a span of time: the net change and the peak. Spans can be joined end to end."""

from __future__ import annotations

from collections.abc import Iterable

USES = ("weights", "gathered_weights", "gradients", "optimizer", "activations", "temporaries")
WEIGHTS, GATHERED, GRADIENTS, OPTIMIZER, ACTIVATIONS, TEMPORARIES = range(len(USES))


class Usage:
    """The memory that a span allocates and frees, in bytes, relative to its start.

    `total` and `peak` are for the device, and `now` and `at_peak` break them down by the `USES`. `host` and `host_peak`
    are for the host.
    """

    __slots__ = ("at_peak", "host", "host_peak", "now", "peak", "total")

    def __init__(self) -> None:
        self.now = [0.0] * len(USES)
        self.at_peak = [0.0] * len(USES)
        self.total = 0.0
        self.peak = 0.0
        self.host = 0.0
        self.host_peak = 0.0

    @classmethod
    def of(cls, spans: Iterable[Usage]) -> Usage:
        """Returns the `spans`, one after another."""
        whole = cls()
        for span in spans:
            whole.extend(span)
        return whole

    def add(self, use: int, size: float) -> None:
        """Allocates `size` bytes for one of the `USES`. A negative size frees them."""
        self.now[use] += size
        self.total += size
        if self.total > self.peak:
            self.peak = self.total
            self.at_peak = self.now.copy()

    def add_briefly(self, size: float, use: int = TEMPORARIES) -> None:
        """Allocates `size` bytes and frees them at once, so that only the peak can change."""
        if self.total + size > self.peak:
            self.add(use, size)
            self.add(use, -size)

    def add_on_host(self, size: float) -> None:
        self.host += size
        self.host_peak = max(self.host_peak, self.host)

    def extend_together(self, one: Usage, other: Usage) -> None:
        """Appends two spans that run at the same time, as if they reached their peaks together."""
        self.extend(one)
        self.add(TEMPORARIES, one.peak - one.total)
        self.extend(other)
        self.add(TEMPORARIES, one.total - one.peak)

    def extend(self, later: Usage) -> None:
        """Appends a span that comes right after this one."""
        if self.total + later.peak > self.peak:
            self.peak = self.total + later.peak
            self.at_peak = list(map(float.__add__, self.now, later.at_peak))
        self.now = list(map(float.__add__, self.now, later.now))
        self.total += later.total
        self.host_peak = max(self.host_peak, self.host + later.host_peak)
        self.host += later.host
