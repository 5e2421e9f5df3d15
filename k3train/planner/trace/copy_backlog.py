"""Lengthens the slots whose copies to or from the host outlast them, time after time.

A trace has only a few slots in a row, and the offload window can hide a backlog of copies for that long. In the whole
step the backlog grows until the window is full, and the slots then go at the pace of the copies.
"""

from __future__ import annotations

from collections.abc import Mapping

from k3train.planner.trace.events import HostCopy, RankTrace
from k3train.planner.trace.playback import SectionTime
from k3train.planner.trace.slots import SlotKind


def add_copy_backlog(
    times: Mapping[SlotKind | str, SectionTime], trace: RankTrace, previous: Mapping[SlotKind, SlotKind], rate: float
) -> None:
    """Adds stalls to `times`, until a slot and the one before it last as long as their copies in either direction.

    `previous` has the kind of slot that usually precedes each recurring kind, and `rate` is PCIe's.
    """
    sections = trace.sections()
    for to_host in (True, False):
        copies = {
            label: [event for event in events if isinstance(event, HostCopy) and event.to_host == to_host]
            for label, events in sections.items()
        }
        load = {label: sum(copy.bytes for copy in own) / rate for label, own in copies.items()}
        stalls = {}
        for kind, before in previous.items():
            both = load[kind] + load[before]
            excess = both - times[kind].seconds - times[before].seconds
            if excess > 0 and load[kind]:
                stalls[kind] = excess * load[kind] / both
        for kind, stall in stalls.items():
            time = times[kind]
            time.points = {point: offset * (1 + stall / time.seconds) for point, offset in time.points.items()}
            time.seconds += stall
            time.waits[copies[kind][0]] += stall
