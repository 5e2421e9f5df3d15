"""Which storages are alive, and what they were for at the moment when they were most."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import UntypedStorage

USES = ("weights", "gathered_weights", "gradients", "optimizer", "activations", "temporaries")


@dataclass(slots=True)
class Allocation:
    """Its `use` may be learnt after the peak that it was part of."""

    size: int
    use: str
    site: str
    in_backward: bool
    born: int = 0


class MemoryTracker:
    """One memory: a device's, or its host's."""

    def __init__(self) -> None:
        self.live: dict[int, Allocation] = {}
        self.total = self.peak = 0
        self._clock = self._peak_time = 0
        self._freed_since_peak: list[Allocation] = []
        self._watchers: dict[int, weakref.ref[UntypedStorage]] = {}

    def add(self, storage: UntypedStorage, block: Allocation) -> None:
        """In place of what the storage held before."""
        key = id(storage)
        self._remove(key)
        self._clock += 1
        block.born = self._clock
        self.live[key] = block
        self._watchers[key] = weakref.ref(storage, partial(self._remove, key))
        self.total += block.size
        if self.total > self.peak:
            self.restart()

    def _remove(self, key: int, _: Any = None) -> None:
        if (block := self.live.pop(key, None)) is not None:
            del self._watchers[key]
            self.total -= block.size
            if block.born <= self._peak_time:
                self._freed_since_peak.append(block)

    def restart(self) -> None:
        """Takes the present for the peak."""
        self.peak, self._peak_time, self._freed_since_peak = self.total, self._clock, []

    def _at_peak(self) -> list[Allocation]:
        return [*self._freed_since_peak, *(b for b in list(self.live.values()) if b.born <= self._peak_time)]

    def by_use(self) -> dict[str, int]:
        blocks = self._at_peak()
        return {use: sum(block.size for block in blocks if block.use == use) for use in USES}

    def by_site(self, most: int) -> list[dict[str, Any]]:
        sizes: Counter[tuple[str, str]] = Counter()
        for block in self._at_peak():
            sizes[block.use, block.site] += block.size
        return [{"use": use, "site": site, "bytes": size} for (use, site), size in sizes.most_common(most) if size]
