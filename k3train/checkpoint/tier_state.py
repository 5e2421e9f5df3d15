"""The save and retry state of one checkpoint tier, which rank 0 keeps."""

from __future__ import annotations

import threading
import time

from k3train.backoff import Backoff

_FIRST_BACKOFF_SECONDS = 1.0
_LONGEST_BACKOFF_SECONDS = 60.0


class TierSaveState:
    """Tracks whether a save to one tier is wanted, in progress or failing.

    The main thread sets `wanted` and calls `begin`. The background thread that commits calls `succeed` or `fail`.
    """

    def __init__(self, failing_before: float = 0.0) -> None:
        self._failing_before = failing_before  # For how many seconds saves had been failing in earlier attempts.
        self.step: int | None = None  # The newest committed step.
        self.wanted = False  # Whether a save should begin as soon as it can.
        self.idle = threading.Event()  # Set while no save is in progress.
        self.idle.set()
        self.error: str | None = None  # Why the last save failed. None once one has succeeded.
        # These three are readings of `time.monotonic`.
        self.began = 0.0  # When the last save began.
        self.retry_at = 0.0  # When the backoff after a failure ends.
        self._failing_since = 0.0
        self._backoff: Backoff | None = None  # Only while saves are failing.

    def is_due(self) -> bool:
        """Returns whether a save is wanted and any backoff after a failure has passed."""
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
        self._backoff = None

    def fail(self, error: str) -> None:
        """Ends the save in progress as failed, and schedules a retry."""
        if self._backoff is None:
            self._failing_since = self.began - self._failing_before
            self._backoff = Backoff(_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS)
        self.retry_at = time.monotonic() + self._backoff.fail()
        self.error = error
        self.wanted = True
        self.idle.set()

    def has_failed_for(self, minutes: float | None) -> bool:
        """Returns whether saves have failed without a break for more than `minutes`. None means no limit."""
        return minutes is not None and self.error is not None and time.monotonic() - self._failing_since > 60 * minutes
