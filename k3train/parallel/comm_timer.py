"""Measures how long this rank waits for other ranks. All code that blocks on a collective runs ``with waits``."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from k3train.parallel.stream_marks import StreamMarks

T = TypeVar("T")


class CommTimer:
    """A reentrant context manager that times the waits within it, for the detection of stragglers.

    On a GPU it is the stream that waits and not the host, so the times come from CUDA events.
    """

    def __init__(self) -> None:
        self._timestamps: list[Any] | None = None  # The start and end of each wait, while `measured` is open.
        self._on_gpu = False
        self._depth = 0
        self.seconds = 0.0  # The total wait within the last `measured`.
        self.stream_marks: StreamMarks | None = None

    def mark_streams(self, device: torch.device) -> None:
        """From now on, marks every wait in the GPU's stream, so that a stuck GPU can be told from its waiting peers."""
        self.stream_marks = StreamMarks(device) if device.type == "cuda" else None

    def _timestamp(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._record(begins_wait=True)

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._record(begins_wait=False)

    def _record(self, *, begins_wait: bool) -> None:
        if self.stream_marks is not None:
            self.stream_marks.add(begins_wait=begins_wait)
        if self._timestamps is not None:
            self._timestamps.append(self._timestamp())

    def counting(self, function: Callable[..., T]) -> Callable[..., T]:
        """Returns a wrapper of `function` whose whole duration counts as a wait."""

        @functools.wraps(function)
        def counted(*args: Any, **kwargs: Any) -> T:
            with self:
                return function(*args, **kwargs)

        return counted

    @contextmanager
    def ignored(self) -> Iterator[None]:
        """A context whose waits are not counted, for work whose whole time is accounted for elsewhere."""
        timestamps = self._timestamps
        self._timestamps = None
        try:
            yield
        finally:
            self._timestamps = timestamps

    @contextmanager
    def measured(self, device: torch.device) -> Iterator[None]:
        """A context that sums the waits within it into `seconds`.

        The work within should end by waiting for the device, so that all the events have passed.
        """
        timestamps: list[Any] = []
        self._timestamps = timestamps
        self._on_gpu = device.type == "cuda"
        self._depth = 0
        try:
            yield
        finally:
            self._timestamps = None
        spans = list(zip(timestamps[::2], timestamps[1::2], strict=True))
        if self._on_gpu:
            for _, end in spans:
                end.synchronize()
        self.seconds = sum(begin.elapsed_time(end) / 1000 if self._on_gpu else end - begin for begin, end in spans)


waits = CommTimer()
