"""Plays one rank's events on a model of its GPU: the cores, the network card, NVLink and PCIe.

The events at the heads of the streams run at once, and those that need the same resource share it equally. Kernels
run slower beside a collective, whose own kernels take some of the cores. The host issues events in no time, and the
other ranks of a group are never late. Waits for other pipeline stages are left to `pipeline.py`.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from k3train.planner.hardware import Hardware
from k3train.planner.trace import pricing
from k3train.planner.trace.events import (
    COMPUTE_STREAM,
    Collective,
    Event,
    HostCopy,
    HostWait,
    Kernel,
    PassPoint,
    RankTrace,
    Section,
    Wait,
)
from k3train.planner.trace.slots import SlotKind

_CORES = "cores"
_FINISHED = 1e-12
Task = Kernel | HostCopy | Collective


class Span(NamedTuple):
    """When a task ran, by the trace's clock. With `stall`, it is when the GPU was idle for the sake of that task."""

    began: float
    ended: float
    task: Task
    stall: bool = False


@dataclass
class SectionTime:
    """Where the time of one section went. Its `seconds` are the sum of `kernels`, `slowdown` and `waits`."""

    seconds: float = 0.0
    kernels: defaultdict[Kernel, float] = field(default_factory=lambda: defaultdict(float))
    slowdown: float = 0.0  # What the kernels lost to collectives beside them.
    # The time in which no kernel ran, by what the compute stream was waiting for.
    waits: defaultdict[HostCopy | Collective, float] = field(default_factory=lambda: defaultdict(float))
    points: dict[PassPoint, float] = field(default_factory=dict)  # In order, with their times from the start.
    sends: list[float] = field(default_factory=list)  # How long each batch that sends to another stage had the links.
    spans: list[Span] = field(default_factory=list)  # Of the tasks that began in it, and of its stalls.


@dataclass(slots=True)
class _Running:
    """A task under way, with the seconds that it still needs of each resource."""

    task: Task
    needs: dict[Hashable, float]
    began: float
    section: SectionTime


def play(trace: RankTrace, hardware: Hardware) -> dict[SlotKind | str, SectionTime]:
    """Returns the time of each timed section of a trace."""
    return _Playback(trace, hardware).run()


class _Playback:
    def __init__(self, trace: RankTrace, hardware: Hardware) -> None:
        self._rank = trace.rank
        self._hardware = hardware
        self._rates = hardware.rates
        self._unissued = deque(trace.events)
        self._queues: defaultdict[int, deque[Event]] = defaultdict(deque)
        self._finished = Counter[int]()  # The number of events, by stream.
        self._running: dict[int, _Running] = {}
        self._blocked: defaultdict[int, set[int]] = defaultdict(set)  # The streams that wait for each stream.
        self._known_needs: dict[Task, dict[Hashable, float]] = {}
        self._now = 0.0
        self._times: dict[SlotKind | str, SectionTime] = {}
        self._section = SectionTime()
        self._stage_transfers: set[tuple[int, int]] = set()  # Their streams and positions. Nothing waits for them.
        self._senders: deque[SectionTime] = deque()  # The section of each unfinished send to another stage.
        self._issuing = self._section
        self._issued = Counter[int]()

    def run(self) -> dict[SlotKind | str, SectionTime]:
        self._issue()
        while self._running:
            for stream in self._advance():
                self._finish(stream)
            self._issue()
        if self._unissued or any(self._queues.values()):
            raise ValueError("the trace waits for an event that never finishes")
        return self._times

    def _issue(self) -> None:
        """Queues events until the host has to wait."""
        while self._unissued:
            event = self._unissued[0]
            if isinstance(event, HostWait):
                if not self._has_passed(event):
                    return
            else:
                self._queue(event)
            self._unissued.popleft()

    def _queue(self, event: Task | Wait | Section | PassPoint) -> None:
        self._issued[event.stream] += 1
        if isinstance(event, Section):
            self._issuing = self._time_of(event)
        elif isinstance(event, Collective) and event.between_stages:
            self._stage_transfers.add((event.stream, self._issued[event.stream]))
            if event.sent:
                self._senders.append(self._issuing)
        self._queues[event.stream].append(event)
        if len(self._queues[event.stream]) == 1:
            self._start(event.stream)

    def _time_of(self, section: Section) -> SectionTime:
        return SectionTime() if section.label is None else self._times.setdefault(section.label, SectionTime())

    def _has_passed(self, wait: Wait | HostWait) -> bool:
        return self._finished[wait.other] >= wait.position or (wait.other, wait.position) in self._stage_transfers

    def _start(self, stream: int) -> None:
        """Starts a stream's next task, unless it is busy or has to wait. Then does so for those that wait for it."""
        streams = [stream]
        while streams:
            stream = streams.pop()
            self._start_one(stream)
            streams += self._unblock(stream)

    def _start_one(self, stream: int) -> None:
        queue = self._queues[stream]
        while queue and stream not in self._running:
            event = queue[0]
            if isinstance(event, Kernel | HostCopy | Collective):
                self._running[stream] = _Running(event, dict(self._needs(event)), self._now, self._section)
                break
            if isinstance(event, Wait) and not self._has_passed(event):
                self._blocked[event.other].add(stream)
                break
            if isinstance(event, Section):
                self._section = self._time_of(event)
            elif isinstance(event, PassPoint):
                self._section.points[event] = self._section.seconds
            queue.popleft()
            self._finished[stream] += 1

    def _unblock(self, stream: int) -> list[int]:
        """Returns the streams whose wait for `stream` is over, and takes them off its list."""
        heads = {waiting: self._queues[waiting][0] for waiting in self._blocked[stream]}
        free = [waiting for waiting, wait in heads.items() if isinstance(wait, Wait) and self._has_passed(wait)]
        self._blocked[stream].difference_update(free)
        return free

    def _finish(self, stream: int) -> None:
        entry = self._running.pop(stream)
        entry.section.spans.append(Span(entry.began, self._now, entry.task))
        if isinstance(entry.task, Collective) and entry.task.between_stages and entry.task.sent:
            self._senders.popleft().sends.append(self._now - entry.began)
        self._queues[stream].popleft()
        self._finished[stream] += 1
        self._start(stream)

    def _needs(self, task: Task) -> dict[Hashable, float]:
        """Returns the seconds that a task needs of each resource."""
        if task not in self._known_needs:
            needs: dict[Hashable, float] = {}
            if isinstance(task, Kernel):
                needs[_CORES] = pricing.kernel_seconds(task.work, self._rates)
            elif isinstance(task, HostCopy):
                needs["pcie", task.to_host] = task.bytes / self._rates.host
            else:
                time = pricing.collective_seconds(task, self._rank, self._hardware, self._rates)
                needs.update(time.by_link.items())
                needs[task.stream] = time.alone  # No other task shares its stream.
            self._known_needs[task] = needs
        return self._known_needs[task]

    def _advance(self) -> list[int]:
        """Moves on to when a task is done with a resource. Returns the streams whose tasks have finished by then."""
        running = self._running.values()
        slowness: dict[Hashable, float] = {}
        for entry in running:
            for resource in entry.needs:
                slowness[resource] = slowness.get(resource, 0) + 1
        if _CORES in slowness and any(isinstance(entry.task, Collective) for entry in running):
            slowness[_CORES] /= self._rates.speed_beside_collective
        seconds = min(left * slowness[resource] for entry in running for resource, left in entry.needs.items())
        self._account(seconds, slowness.get(_CORES))
        self._now += seconds
        for entry in running:
            for resource in list(entry.needs):
                entry.needs[resource] -= seconds / slowness[resource]
                if entry.needs[resource] < _FINISHED:
                    del entry.needs[resource]
        return [stream for stream, entry in self._running.items() if not entry.needs]

    def _account(self, seconds: float, kernel_slowness: float | None) -> None:
        section = self._section
        section.seconds += seconds
        if kernel_slowness is None:
            awaited = self._awaited()
            section.waits[awaited] += seconds
            section.spans.append(Span(self._now, self._now + seconds, awaited, stall=True))
            return
        section.slowdown += seconds
        for entry in self._running.values():
            if isinstance(entry.task, Kernel):
                section.kernels[entry.task] += seconds / kernel_slowness
                section.slowdown -= seconds / kernel_slowness

    def _awaited(self) -> HostCopy | Collective:
        """Returns the task that holds up the compute stream, while no kernel runs."""
        stream = COMPUTE_STREAM
        while stream not in self._running:
            queue = self._queues[stream] or self._unissued
            # With nothing left to wait for, the step still ends only when all streams have.
            wait = queue[0] if queue else None
            stream = wait.other if isinstance(wait, Wait | HostWait) else next(iter(self._running))
        task = self._running[stream].task
        assert not isinstance(task, Kernel)
        return task
