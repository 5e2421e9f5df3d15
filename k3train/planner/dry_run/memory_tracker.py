"""Tracks which storages are alive, and what they were used for when their total was at its peak."""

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
    """One storage's size, its use, and the line that allocated it. Its `use` may be learnt after the peak."""

    size: int
    use: str
    site: str
    in_backward: bool
    born: int = 0  # The tracker's count of allocations when this one was made.


class MemoryTracker:
    """The live allocations of one memory, a device's or its host's, and their peak."""

    def __init__(self) -> None:
        self.live: dict[int, Allocation] = {}
        self.total = 0
        self.peak = 0
        self._clock = 0  # It counts allocations.
        self._peak_time = 0
        self._freed_since_peak: list[Allocation] = []
        self._watchers: dict[int, weakref.ref[UntypedStorage]] = {}

    def add(self, storage: UntypedStorage, allocation: Allocation) -> None:
        """Records the allocation of `storage`, in place of any earlier one. It ends when the storage is freed."""
        key = id(storage)
        self._remove(key)
        self._clock += 1
        allocation.born = self._clock
        self.live[key] = allocation
        self._watchers[key] = weakref.ref(storage, partial(self._remove, key))
        self.total += allocation.size
        if self.total > self.peak:
            self.restart()

    def _remove(self, key: int, _: Any = None) -> None:
        if (allocation := self.live.pop(key, None)) is not None:
            del self._watchers[key]
            self.total -= allocation.size
            if allocation.born <= self._peak_time:
                self._freed_since_peak.append(allocation)

    def restart(self) -> None:
        """Makes the present total the peak."""
        self.peak = self.total
        self._peak_time = self._clock
        self._freed_since_peak = []

    def _at_peak(self) -> list[Allocation]:
        return [*self._freed_since_peak, *(b for b in list(self.live.values()) if b.born <= self._peak_time)]

    def by_use(self) -> dict[str, int]:
        """Returns the bytes at the peak for each of the `USES`."""
        allocations = self._at_peak()
        return {use: sum(allocation.size for allocation in allocations if allocation.use == use) for use in USES}

    def by_site(self, most: int) -> list[dict[str, Any]]:
        """Returns the `most` lines of code that held the most bytes at the peak."""
        sizes: Counter[tuple[str, str]] = Counter()
        for allocation in self._at_peak():
            sizes[allocation.use, allocation.site] += allocation.size
        return [{"use": use, "site": site, "bytes": size} for (use, site), size in sizes.most_common(most) if size]
