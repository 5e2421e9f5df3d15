"""Rank 0's account of one tier: whether a save is owed, under way or failing, and since when."""

from __future__ import annotations

import threading
import time

_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60.0


class TierSaveState:
    """The main thread wants and begins saves. The thread that sees one through ends it."""

    def __init__(self, failing_before: float = 0.0) -> None:
        self._failing_before = failing_before  # Seconds, in earlier attempts.
        self.step: int | None = None  # The newest that is committed.
        self.wanted = False
        self.idle = threading.Event()
        self.idle.set()
        self.began = self.retry_at = 0.0
        self.error: str | None = None
        self._failing_since = 0.0
        self._pause = 0.0

    def is_due(self) -> bool:
        return self.wanted and time.monotonic() >= self.retry_at

    def begin(self) -> None:
        self.wanted = False
        self.began = time.monotonic()
        self.idle.clear()

    def succeed(self, step: int | None) -> None:
        self.step = step
        self.forget_failures()
        self.idle.set()

    def forget_failures(self) -> None:
        self.error = None
        self.retry_at = 0.0
        self._failing_before = 0.0

    def fail(self, error: str) -> None:
        if self.error is None:
            self._failing_since = self.began - self._failing_before
            self._pause = _FIRST_PAUSE_SECONDS
        self.error, self.wanted, self.retry_at = error, True, time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        self.idle.set()

    def has_failed_for(self, minutes: float | None) -> bool:
        return minutes is not None and self.error is not None and time.monotonic() - self._failing_since > 60 * minutes
