"""CUDA events at the start and end of each wait for other ranks. In a hang, they show how far a GPU has come."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass

import torch

# More than the host can be ahead: CUDA blocks it once about a thousand launches are queued.
_KEPT_MARKS = 4096


@dataclass(frozen=True)
class Mark:
    """The event at the start (`begins_wait`) or the end of one wait. `number` counts all marks from 0."""

    number: int
    begins_wait: bool
    recorded_at: float  # By the host's monotonic clock.
    event: torch.cuda.Event


@dataclass(frozen=True)
class Position:
    """Where a GPU is among the marks. If it is not `waiting`, it is computing what comes before `next_mark`."""

    waiting: bool
    next_mark: Mark | None


class StreamMarks:
    """The newest marks in one GPU's streams. Adding one neither waits for the GPU nor queries it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._marks: deque[Mark] = deque()
        self._count = 0

    def add(self, *, begins_wait: bool) -> None:
        event = self._marks.popleft().event if len(self._marks) == _KEPT_MARKS else torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.device))
        self._marks.append(Mark(self._count, begins_wait, time.monotonic(), event))
        self._count += 1

    def position(self) -> Position | None:
        """Queries which marks the GPU has passed. Returns None if it may be behind all the marks that are kept.

        Any thread may call this once it has made `device` its current device. On a broken GPU it may block or raise.
        """
        marks = self._marks.copy()
        for mark in marks:
            if not mark.event.query():
                if mark is marks[0] and mark.number > 0:
                    return None
                return Position(waiting=not mark.begins_wait, next_mark=mark)
        # The host itself may be blocked within a wait, whose end it has then not marked yet.
        return Position(waiting=bool(marks) and marks[-1].begins_wait, next_mark=None)
