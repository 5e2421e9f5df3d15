"""Streams and events for a rehearsal's CPU device, which note in a trace what CUDA's would wait for.

FSDP and the offloading of activations get theirs from the device's module, where a CPU's do nothing.
"""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from k3train.planner.trace.events import COMPUTE_STREAM, Event, HostWait, Wait


class Streams:
    """A rank's streams. `events` has all that was queued on them, by any thread."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._lengths = Counter[int]()
        self._numbers = itertools.count(COMPUTE_STREAM)
        self._distinct: dict[tuple[type, Event], Event] = {}
        self._default = Stream(self, next(self._numbers))
        self._thread = threading.local()

    def add(self, event: Event) -> None:
        self.events.append(self._distinct.setdefault((type(event), event), event))  # Equal ones share their memory.
        if not isinstance(event, HostWait):
            self._lengths[event.stream] += 1

    def end_of(self, stream: Stream) -> tuple[int, int]:
        """Returns a stream's number, and that of its events so far."""
        return stream.number, self._lengths[stream.number]

    def new(self, *_: Any, **__: Any) -> Stream:
        return Stream(self, next(self._numbers))

    def current(self, _: Any = None) -> Stream:
        return getattr(self._thread, "stream", self._default)

    @contextmanager
    def using(self, stream: Stream | None) -> Iterator[None]:
        before = self.current()
        self._thread.stream = stream or before
        try:
            yield
        finally:
            self._thread.stream = before

    def install(self) -> None:
        """Replaces the streams and events of `torch.cpu` for the rest of the process."""
        replacements = {
            "Stream": self.new,
            "Event": lambda *_, **__: StreamEvent(self),
            "current_stream": self.current,
            "stream": self.using,
        }
        for name, replacement in replacements.items():
            setattr(torch.cpu, name, replacement)
        torch.accelerator.current_stream = self.current  # type: ignore[assignment]


class Stream:
    """A stand-in for `torch.cuda.Stream`."""

    def __init__(self, streams: Streams, number: int) -> None:
        self._streams = streams
        self.number = number

    def record_event(self, event: StreamEvent | None = None) -> StreamEvent:
        event = event or StreamEvent(self._streams)
        event.record(self)
        return event

    def wait_event(self, event: StreamEvent) -> None:
        event.wait(self)

    def wait_stream(self, other: Stream) -> None:
        other.record_event().wait(self)

    def synchronize(self) -> None:
        self.record_event().synchronize()


class StreamEvent:
    """A stand-in for `torch.cuda.Event`."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._place: tuple[int, int] | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._place = self._streams.end_of(stream or self._streams.current())

    def wait(self, stream: Stream | None = None) -> None:
        number = (stream or self._streams.current()).number
        if self._place and self._place[0] != number:
            self._streams.add(Wait(number, *self._place))

    def synchronize(self) -> None:
        if self._place:
            self._streams.add(HostWait(*self._place))
