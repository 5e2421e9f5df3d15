"""Runs the whole schedule of all pipeline ranks, given the time of each kind of slot.

A rank's batches of sends and receives share one communicator, so they run one after another. A message travels once
its batch is the first in line on both ranks, and a pass waits for the batch that has its input.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence

from k3train.parallel.pipeline.actions import PipelineAction
from k3train.planner.trace.playback import SectionTime
from k3train.planner.trace.slots import Batch, Slot, SlotKind, kind_of


def finishing_time(
    slots: Sequence[Sequence[Slot]],
    times: Sequence[Mapping[SlotKind | str, SectionTime]],
    micro_batches: int,
    *,
    instant_sends: bool = False,
) -> float:
    """Returns when the last rank is done. `slots` and `times` are by rank. With `instant_sends`, no send takes time."""
    messages = _Messages(instant_sends)
    ranks = [_Rank(own, time, micro_batches, messages) for own, time in zip(slots, times, strict=True)]
    while sum(rank.advance() for rank in ranks):
        pass
    if stuck := [index for index, rank in enumerate(ranks) if rank.slots or rank.posted]:
        raise ValueError(f"the schedule deadlocks on pipeline ranks {stuck}")
    return max(max(rank.now, rank.communicator_free) for rank in ranks)


def _counterpart(transfer: PipelineAction) -> PipelineAction:
    """Returns the receive that matches a send, or the send that matches a receive."""
    side, direction = transfer.kind.split("_")
    step = 1 if (side == "send") == (direction == "forward") else -1
    other_side = "receive" if side == "send" else "send"
    return PipelineAction(f"{other_side}_{direction}", transfer.stage + step, transfer.micro)


class _Messages:
    """When each send and each receive became the first in line, and how long each send takes."""

    def __init__(self, instant: bool) -> None:
        self._instant = instant
        self.ready: dict[PipelineAction, float] = {}
        self.seconds: dict[PipelineAction, float] = {}

    def arrival(self, transfer: PipelineAction) -> float | None:
        """Returns when a transfer that is first in line finishes, or None if its counterpart is not yet."""
        other = _counterpart(transfer)
        if other not in self.ready:
            return None
        seconds = 0.0 if self._instant else self.seconds[transfer if transfer.kind.startswith("send") else other]
        return max(self.ready[transfer], self.ready[other]) + seconds


class _Rank:
    """One rank's progress through its slots and its transfers."""

    def __init__(
        self,
        slots: Sequence[Slot],
        times: Mapping[SlotKind | str, SectionTime],
        micro_batches: int,
        messages: _Messages,
    ) -> None:
        self.slots = deque(slots)
        self.posted: deque[tuple[Batch, float]] = deque()  # The unfinished batches, and when each was posted.
        self.now = 0.0
        self.communicator_free = 0.0
        self._times = times
        self._micro_batches = micro_batches
        self._messages = messages
        self._transfers = {transfer for slot in slots for _, batch in slot.batches for transfer in batch}
        self._finished: dict[PipelineAction, float] = {}

    def advance(self) -> bool:
        """Goes on as far as the other ranks allow. Returns whether anything has changed."""
        before = len(self.slots), len(self.posted), len(self._messages.ready)
        while self._finish_batch() or self._run_slot():
            pass
        return before != (len(self.slots), len(self.posted), len(self._messages.ready))

    def _finish_batch(self) -> bool:
        if not self.posted:
            return False
        batch, posted = self.posted[0]
        self._messages.ready.update(dict.fromkeys(batch, max(posted, self.communicator_free)))
        arrivals = [arrival for transfer in batch if (arrival := self._messages.arrival(transfer)) is not None]
        if len(arrivals) < len(batch):
            return False
        self.communicator_free = max(arrivals)
        self._finished.update(dict.fromkeys(batch, self.communicator_free))
        self.posted.popleft()
        return True

    def _run_slot(self) -> bool:
        if not self.slots:
            return False
        slot = self.slots[0]
        inputs = {action.kind: receive for action in slot.passes if (receive := _input_of(action)) in self._transfers}
        if not all(receive in self._finished for receive in inputs.values()):
            return False
        time = self._times[kind_of(slot, self._micro_batches)] if slot.passes else SectionTime()
        ends = {"": self.now}
        start = self.now  # A late input moves the rest of the slot, as if it had started later.
        for point, offset in time.points.items():
            if point.what == "ends":
                ends[point.kind] = start + offset
            else:
                start = max(start, self._finished[inputs[point.kind]] - offset)
        self.now = start + time.seconds
        sends = iter(time.sends)
        for after, batch in slot.batches:
            if leaving := [transfer for transfer in batch if transfer.kind.startswith("send")]:
                self._messages.seconds.update(dict.fromkeys(leaving, next(sends)))
            self.posted.append((batch, ends[after]))
        self.slots.popleft()
        return True


def _input_of(action: PipelineAction) -> PipelineAction:
    return action._replace(kind=f"receive_{action.kind.removesuffix('_inputs')}")
