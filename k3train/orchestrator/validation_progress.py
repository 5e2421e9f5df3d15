"""Turns an evaluation's progress into `Evaluating` events, few enough for where they go."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from k3train.rundir.events import Evaluating, Event
from k3train.rundir.reporter import RankReporter

_FIRST_WAIT_SECONDS = 10.0
_LONGEST_WAIT_SECONDS = 300.0
_COMMAND_WAIT_SECONDS = 0.5


class ValidationProgress:
    """Records the progress of the validation after `step` in the run's event log.

    A short validation records nothing. The wait doubles after each event, so that a long one adds few lines.
    """

    def __init__(self, step: int, record: Callable[[Event], None]) -> None:
        self._step = step
        self._record = record
        self._wait = _FIRST_WAIT_SECONDS
        self._last = time.monotonic()

    def __call__(self, done: int, total: int, unit: str) -> None:
        if time.monotonic() - self._last >= self._wait:
            self._last = time.monotonic()
            self._wait = min(2 * self._wait, _LONGEST_WAIT_SECONDS)
            self._record(Evaluating(done=done, total=total, unit=unit, step=self._step))


class CommandProgress:
    """Sends rank 0's progress to the command that started the ranks, which displays it."""

    def __init__(self, reporter: RankReporter, is_first_rank: bool) -> None:
        self._reporter = reporter
        self._is_first_rank = is_first_rank
        self._last = -math.inf

    def __call__(self, done: int, total: int, unit: str) -> None:
        if self._is_first_rank and (done == total or time.monotonic() - self._last >= _COMMAND_WAIT_SECONDS):
            self._last = time.monotonic()
            self._reporter.record(Evaluating(done=done, total=total, unit=unit))
