"""Streams and events, as vector clocks.

All work is really done at once. The clocks say what a GPU would guarantee: a clock maps each stream to the last of
its operations that is known to be over. Anything else may still be running.
"""

import math
import threading
import time
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from tests.simulated_cuda import driver
from tests.simulated_cuda.findings import call_site

# Held while clocks, or the records that refer to them, are read or changed: backward passes and saves have threads.
lock = threading.RLock()
# How often the host has waited for the device, by line of code.
synchronisations = Counter()
# Called whenever the host learns that more work is over.
on_progress = []

_HUNG = "a kernel that never ends"  # It stands in a clock as a stream does, and so passes to all that wait for it.
_host_clock = {}


def _advance(clock, other):
    for stream, tick in other.items():
        if clock.get(stream, 0) < tick:
            clock[stream] = tick


class Operation(NamedTuple):
    """A piece of work in a stream."""

    stream: "Stream"
    tick: int
    site: str

    def is_over(self):
        """Whether the host has waited for it."""
        return _host_clock.get(self.stream, 0) >= self.tick

    def precedes(self, stream):
        """Whether it is over before anything that `stream` is given from now on."""
        return stream.clock.get(self.stream, 0) >= self.tick or self.is_over()


@dataclass(frozen=True)
class Event:
    clock: dict
    seconds: float | None = None  # Only a timed event has them.

    def is_over(self):
        return all(_host_clock.get(stream, 0) >= tick for stream, tick in self.clock.items())

    def query(self):
        """The device is taken to be ahead of the host, unless it hangs. A yes tells the host as much as a wait."""
        if _HUNG in self.clock:
            return False
        with lock:
            _advance(_host_clock, self.clock)
            for callback in on_progress:
                callback()
        return True

    def synchronize(self):
        synchronisations[call_site()] += 1
        if not self.query():
            threading.Event().wait()


class Stream:
    def __init__(self):
        self.clock = {self: 0}
        self.number = len(_streams)
        _streams.append(self)

    def enqueue(self):
        with lock:
            self.clock[self] += 1
            return self.last_operation()

    def last_operation(self):
        return Operation(self, self.clock[self], call_site())

    def record(self, timed=False):
        with lock:
            return Event(dict(self.clock), time.perf_counter() if timed else None)

    def wait(self, event):
        with lock:
            _advance(self.clock, event.clock)

    def synchronize(self):
        self.record().synchronize()

    def hang(self):
        """Gives it a kernel that never ends. The host goes on until it waits for that."""
        self.clock[_HUNG] = 1

    def is_hung(self):
        return _HUNG in self.clock


_streams = []
_events = [None]  # The driver takes 0 for an event that was never recorded.
Stream()


def current():
    return _streams[driver.get_stream()]


def numbered(number):
    return _streams[number]


def _synchronize_device():
    everything = {}
    with lock:
        for stream in _streams:
            _advance(everything, stream.clock)
    Event(everything).synchronize()


def _record_event(stream, timed):
    with lock:
        _events.append(_streams[stream].record(timed))
        return len(_events) - 1


def _elapsed_milliseconds(begin, end):
    first = _events[begin]
    last = _events[end]
    return 1000 * (last.seconds - first.seconds) if first.is_over() and last.is_over() else math.nan


CALLBACKS = {
    "new_stream": lambda: Stream().number,
    "record_event": _record_event,
    "wait_event": lambda stream, event: _streams[stream].wait(_events[event]),
    "query_event": lambda event: _events[event].query(),
    "synchronize_event": lambda event: _events[event].synchronize(),
    "synchronize_device": _synchronize_device,
    "elapsed_milliseconds": _elapsed_milliseconds,
}
