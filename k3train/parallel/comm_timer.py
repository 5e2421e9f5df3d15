"""How long this rank waits for others. Every place that blocks on a collective does so ``with waits``."""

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
    """On a GPU it is the stream that waits and not the host, so events in the stream mark the times."""

    def __init__(self) -> None:
        self._marks: list[Any] | None = None
        self._on_gpu = False
        self._depth = 0
        self.seconds = 0.0  # Within the last `measured`.
        self.stream_marks: StreamMarks | None = None

    def mark_streams(self, device: torch.device) -> None:
        """From now on, marks every wait on a GPU, measured or not, so that a stuck GPU can be told from its peers."""
        self.stream_marks = StreamMarks(device) if device.type == "cuda" else None

    def _mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._note(begins_wait=True)

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._note(begins_wait=False)

    def _note(self, *, begins_wait: bool) -> None:
        if self.stream_marks is not None:
            self.stream_marks.add(begins_wait=begins_wait)
        if self._marks is not None:
            self._marks.append(self._mark())

    def counting(self, function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def counted(*args: Any, **kwargs: Any) -> T:
            with self:
                return function(*args, **kwargs)

        return counted

    @contextmanager
    def ignored(self) -> Iterator[None]:
        """Around work whose whole time is booked elsewhere."""
        marks = self._marks
        self._marks = None
        try:
            yield
        finally:
            self._marks = marks

    @contextmanager
    def measured(self, device: torch.device) -> Iterator[None]:
        """Around work that ends by waiting for the device, so that all the events have passed."""
        marks: list[Any] = []
        self._marks = marks
        self._on_gpu = device.type == "cuda"
        self._depth = 0
        try:
            yield
        finally:
            self._marks = None
        spans = list(zip(marks[::2], marks[1::2], strict=True))
        if self._on_gpu:
            for _, end in spans:
                end.synchronize()
        self.seconds = sum(begin.elapsed_time(end) / 1000 if self._on_gpu else end - begin for begin, end in spans)


waits = CommTimer()
