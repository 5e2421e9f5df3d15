"""Exponential backoff: how long to wait before trying again after a failure."""

from __future__ import annotations

_MOST_DOUBLINGS = 64  # Far beyond any cap. A larger power could overflow a float in a long outage.


class Backoff:
    """Counts consecutive failures, and gives delays that start at `first_seconds` and double up to `longest_seconds`.

    It never sleeps: the caller decides how to wait.
    """

    def __init__(self, first_seconds: float, longest_seconds: float) -> None:
        self._first_seconds = first_seconds
        self._longest_seconds = longest_seconds
        self.failures = 0  # Since the last `reset`.

    def delay(self, earlier_failures: int) -> float:
        """Returns the seconds to wait after a failure that follows `earlier_failures` others. It counts nothing."""
        return min(self._first_seconds * 2 ** min(earlier_failures, _MOST_DOUBLINGS), self._longest_seconds)

    def fail(self) -> float:
        """Counts a failure, and returns the seconds to wait before the next try."""
        seconds = self.delay(self.failures)
        self.failures += 1
        return seconds

    def reset(self) -> None:
        """Forgets the failures, after a success."""
        self.failures = 0
